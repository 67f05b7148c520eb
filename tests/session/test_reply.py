import itertools

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import spectre
from spectre.adapter import (
    Capability,
    ProviderCompleted,
    ProviderDelta,
    ProviderFailed,
    ProviderReasoning,
    ProviderStarted,
)
from tests.support.fake import DONE, open_lab, raised, refusal, text_of, usage


def play(script, **options):
    async def main():
        async with open_lab(script) as lab:
            return await lab.events(**options)

    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


def divide(sequence, sizes):
    sizes, start = itertools.cycle(sizes), 0
    while start < len(sequence):
        yield sequence[start : (start := start + next(sizes))]


SIZES = st.lists(st.integers(1, 7), min_size=1, max_size=5)


@given(st.text(), SIZES)
def test_bytes_that_split_code_points_are_joined(text, sizes):
    events = play([*divide(text.encode(), sizes), DONE], sanitizer=False)
    assert text_of(events) == events[-1].result.text == text
    assert all(event.text for event in events if event.kind == "delta")


@pytest.mark.parametrize(
    ("deltas", "text"),
    [
        (["a\ud83d", "\udc22b"], "a🐢b"),
        ([["a\ud83d", "\udc22b"]], "a🐢b"),
        (["a\ud83d", "b"], "a\ufffdb"),
        (["\udc22"], "\ufffd"),
        (["a\ud83d"], "a\ufffd"),
        ([b"a\xf0\x9f"], "a\ufffd"),
        ([b"a\xff", b"b"], "a\ufffdb"),
        ([b"\xc3", "b"], "\ufffdb"),
    ],
)
def test_every_delta_is_valid_text(deltas, text):
    events = play([*deltas, DONE])
    assert text_of(events) == events[-1].result.text == text


def numbered(*numbers):
    *deltas, last = numbers
    return [*(ProviderDelta("x", n) for n in deltas), ProviderCompleted("stop", sequence=last)]


@pytest.mark.parametrize("numbers", [(0, 1, 2), (7, 8, 9), (None, None, None)])
def test_numbering_may_start_anywhere_or_be_absent(numbers):
    assert play(numbered(*numbers))[-1].result.text == "xx"


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("numbers", [(0, 2, 3), (1, 1, 2), (1, 0, 1), (0, None, 1), (None, 1, 2)])
def test_a_break_in_the_numbering_fails_after_the_text_before_it(numbers, batched):
    script = numbered(*numbers)
    failed = play([script] if batched else script)[-1]
    assert (failed.error.code, failed.partial_text) == ("provider_protocol_error", "x")


def test_something_that_is_no_event_is_a_protocol_error():
    assert play([["a", {"text": "b"}]])[-1].error.code == "provider_protocol_error"


EVENTS = st.lists(
    st.sampled_from(
        ["a", "long words ", "<think>", "</think>", "<", "é".encode()[:1], "\ud83d", ""]
    )
    | st.builds(ProviderReasoning, st.just("hmm"))
    | st.builds(usage, st.integers(0, 30), st.integers(0, 12))
    | st.sampled_from([DONE, ProviderFailed(refusal(500, retryable=False))]),
    max_size=14,
)


def outcome(script, most_bytes, cap):
    limits = spectre.Limits(max_reply_bytes=most_bytes)
    seen = play(script, limits=limits, budget=spectre.Budget(output_tokens=cap))
    last = seen[-1]
    if last.kind == "result":
        return text_of(seen), last.result.text, last.result.usage
    return text_of(seen), last.error.code, last.partial_text, last.usage


@given(EVENTS, SIZES, st.integers(1, 60), st.integers(1, 12))
def test_the_outcome_does_not_depend_on_batching(events, sizes, most_bytes, cap):
    batched = list(divide(events, sizes))
    assert outcome(batched, most_bytes, cap) == outcome(events, most_bytes, cap)


@given(
    st.lists(st.tuples(st.text("aé", max_size=7), st.integers(0, 3)), min_size=4, max_size=12),
    st.sampled_from([[], [DONE], ["a"]]),
    st.integers(5, 60),
    st.integers(5, 40),
)
def test_a_count_after_every_delta_gives_one_outcome_in_a_burst_or_singly(
    steps, end, most_bytes, cap
):
    events, count = [], 1
    for text, more in steps:
        events += [text, usage(9, count := count + more)]
    singly = events + end
    assert outcome([singly], most_bytes, cap) == outcome(singly, most_bytes, cap)


def test_a_burst_with_a_count_after_every_delta_is_not_read_delta_by_delta():
    burst = [event for count in range(1, 21) for event in ("ab", usage(9, count))]
    deltas = [event.text for event in play([burst, DONE]) if event.kind == "delta"]
    assert deltas == ["ab", "ab" * 19]


def test_a_providers_error_keeps_its_facts_and_its_request_id():
    error = play([ProviderStarted("req-9"), "a", ProviderFailed(refusal(500))])[-1].error
    assert (error.status, error.request_id, error.dispatch) == (500, "req-9", "answered")


@pytest.mark.parametrize(
    "capabilities",
    [
        {Capability.PULL_TRANSPORT},
        {Capability.STREAM},
        {Capability.STREAM, Capability.PUSH_TRANSPORT},
        set(Capability),
    ],
)
async def test_an_adapter_that_cannot_stream_is_refused(capabilities):
    async with open_lab([DONE], capabilities=capabilities) as lab:
        assert (await raised(lab.stream())).code == "streaming_unsupported"
