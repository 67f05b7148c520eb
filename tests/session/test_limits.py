import attrs
import pytest
import trio

import spectre
from spectre import Limits
from spectre.adapter import (
    Bounds,
    Capability,
    ProviderArguments,
    ProviderReasoning,
    PushTransport,
)
from tests.support.fake import DONE, HANG, STARTED, collect, open_lab, raised, text_of, usage

pytestmark = pytest.mark.mock_clock

PUSH = {Capability.STREAM, Capability.PUSH_TRANSPORT, Capability.BOUNDED_PUSH_TRANSPORT}
NO_PROGRESS = [step for _ in range(200) for step in (10, ["", usage(5, 0)], [])]


@pytest.mark.parametrize("field", attrs.fields_dict(Limits))
@pytest.mark.parametrize("value", [0, -1, float("inf"), float("nan"), None, "1", True])
def test_every_limit_is_finite_and_positive(field, value):
    with pytest.raises(spectre.SpectreError, match=field):
        Limits(**{field: value})


async def test_a_calls_limits_replace_only_what_they_name():
    async with open_lab([HANG], limits=Limits(open_timeout=7)) as lab:
        for limits, seconds in ((Limits(stall_timeout=1), 7), (Limits(open_timeout=300), 300)):
            began = trio.current_time()
            await lab.failure(limits=limits)
            assert trio.current_time() - began == seconds


@pytest.mark.parametrize(
    ("script", "code", "dispatch"),
    [
        ([STARTED, *NO_PROGRESS], "provider_open_timeout", "unknown"),
        (["a", *NO_PROGRESS], "provider_stall_timeout", "answered"),
    ],
)
async def test_only_output_is_progress(script, code, dispatch):
    async with open_lab(script) as lab:
        error = await lab.failure()
    assert (error.code, error.dispatch, trio.current_time()) == (code, dispatch, 300)
    assert len(lab.fake.calls) == 1


@pytest.mark.parametrize("kind", [ProviderReasoning, ProviderArguments])
async def test_reasoning_and_tool_arguments_are_progress_and_count_as_reply(kind):
    async with open_lab([*[200, kind("abc")] * 4, DONE]) as lab:
        assert (await lab.generate()).finish == "stop"
        error = await lab.failure(limits=Limits(max_reply_bytes=11))
    assert error.code == "provider_response_too_large"


@pytest.mark.parametrize(
    "options", [{"limits": Limits(max_duration=50)}, {"budget": spectre.Budget(duration=50)}]
)
async def test_progress_never_extends_the_deadline(options):
    async with open_lab([20, "a"] * 9) as lab:
        error = await lab.failure(**options)
    assert (error.code, error.partial_text, trio.current_time()) == ("deadline_exceeded", "aa", 50)


@pytest.mark.parametrize("limits", [Limits(max_buffer_events=4), Limits(max_buffer_bytes=40)])
async def test_a_reader_without_credit_stops_the_reads(limits):
    async with open_lab([*["0123456789"] * 100, DONE]) as lab:
        reader = aiter(await lab.stream(limits=limits))
        await anext(reader)
        await trio.sleep(60)
        assert lab.fake.calls[0].reads == 5
        assert (await collect(reader))[-1].result.text == "0123456789" * 100


async def test_waiting_on_the_reader_is_not_a_stall():
    limits = Limits(max_buffer_events=1, stall_timeout=5)
    async with open_lab([*[4, "x"] * 5, DONE]) as lab:
        async for event in await lab.stream(limits=limits):
            last = event
            await trio.sleep(100)
    assert last.result.text == "xxxxx"


async def test_an_idle_reader_gets_its_queued_deltas_and_then_the_failure():
    async with open_lab([*"abcdef", DONE]) as lab:
        reader = aiter(await lab.stream(limits=Limits(max_buffer_events=2)))
        head = await anext(reader)
        await trio.sleep(121)
        assert lab.slots == 0
        events = [head, *await collect(reader)]
    assert events[-1].error.code == "consumer_too_slow"
    assert text_of(events) == events[-1].partial_text == "abc"


async def test_a_push_provider_that_outruns_its_reader_fails_without_losing_text():
    async with open_lab([*[1, "x"] * 9, DONE], capabilities=PUSH) as lab:
        assert text_of(await lab.events(limits=Limits(max_buffer_events=2))) == "x" * 9
        reader = aiter(await lab.stream(limits=Limits(max_buffer_events=2)))
        head = await anext(reader)
        await trio.sleep(5)
        events = [head, *await collect(reader)]
    assert events[-1].error.code == "consumer_too_slow"
    assert text_of(events) == events[-1].partial_text == "xxx"


async def test_a_push_transport_is_bounded_and_delivers_what_it_took():
    transport = PushTransport(Bounds(max_events_per_item=2))
    assert [transport.push(value) for value in "abcd"] == [True, True, False, False]
    assert await transport.receive() == ["a", "b"]
    assert (await raised(transport.receive())).code == "provider_stream_overflow"


@pytest.mark.parametrize(
    ("limit", "fits", "too_much", "code"),
    [
        ("max_delta_bytes", ["éé", "éé"], ["éé", "ééx"], "provider_stream_overflow"),
        ("max_events_per_item", [list("abcd")], [list("abcde")], "provider_stream_overflow"),
        ("max_reply_bytes", ["é", "é"], ["é", "éx"], "provider_response_too_large"),
    ],
)
async def test_a_size_limit_admits_exactly_its_value(limit, fits, too_much, code):
    async with open_lab([*fits, DONE], [*too_much, DONE], limits=Limits(**{limit: 4})) as lab:
        assert (await lab.generate()).finish == "stop"
        assert (await lab.failure()).code == code


async def test_merged_deltas_keep_to_the_delta_size():
    async with open_lab([["éé"] * 5, DONE], limits=Limits(max_delta_bytes=5)) as lab:
        events = await lab.events()
    assert [event.text for event in events if event.kind == "delta"] == ["éé"] * 5


async def test_a_call_cannot_change_a_limit_of_the_whole_runtime():
    limits = spectre.Limits(max_streams=5)
    async with open_lab(["a", DONE], limits=limits) as lab:
        assert (await lab.generate(limits=limits)).text == "a"
        error = await lab.failure(limits=spectre.Limits(max_streams=1))
    assert "max_streams is a limit of the whole Runtime" in error.message
