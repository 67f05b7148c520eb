import json

import attrs
import pytest
from hypothesis import given

from spectre import Reasoning, ToolCall
from spectre.adapter import Bounds, Endpoint, ProviderArguments, ProviderDelta, ProviderStarted
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from tests.support.recordings import (
    RECORDED,
    REQUEST,
    Outcome,
    damaged,
    decode,
    load,
    recordings,
    sse,
)
from tests.support.responses import ending, event, message, numbered, wire

ENDPOINT = Endpoint(name="p", base_url="http://127.0.0.1/v1")
ADAPTER = OpenAIResponsesAdapter(ENDPOINT)
BACKGROUND = OpenAIResponsesAdapter(attrs.evolve(ENDPOINT, background=True))

CREATED = event("created", response={"id": "resp", "status": "in_progress"})
THOUGHT = {
    "type": "reasoning",
    "id": "rs",
    "summary": [{"type": "summary_text", "text": "Hm."}],
    "encrypted_content": "sealed",
}


def call(id, arguments):
    return {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "f"} | {
        "arguments": arguments
    }


def text(delta, index=0, **fields):
    return event("output_text.delta", output_index=index, delta=delta, **fields)


def added(index, item):
    return event("output_item.added", output_index=index, item=item)


def done(index, item):
    return event("output_item.done", output_index=index, item=item)


def arguments(index, delta):
    return event("function_call_arguments.delta", output_index=index, delta=delta)


ENDINGS = {
    None,
    "invalid_tool_call",
    "provider_error",
    "provider_protocol_error",
    "provider_truncated",
}
ITEMS = [THOUGHT, message("Hi 😀!"), call("a", '{"n":"😀"}'), call("b", '{"n":2}')]
RICH = numbered(
    [
        CREATED,
        added(0, THOUGHT | {"summary": [], "encrypted_content": "sea"}),
        event("reasoning_summary_text.delta", output_index=0, delta="Hm."),
        done(0, THOUGHT),
        added(1, message("")),
        text("Hi \ud83d", 1),
        {"type": "keepalive"},
        text("\ude00", 1),
        event("output_text.done", output_index=1, content_index=0, text="Hi 😀!"),
        done(1, ITEMS[1]),
        added(2, call("a", "")),
        added(3, call("b", "")),
        arguments(2, '{"n":"\ud83d'),
        arguments(3, '{"n":'),
        arguments(2, '\ude00"}'),
        done(2, ITEMS[2]),
        done(3, ITEMS[3]),
        ending(*ITEMS),
    ]
)


def read(*frames, **request):
    descriptor = ADAPTER.compile(attrs.evolve(REQUEST, **request))
    decoder = ADAPTER.decoder(descriptor, Bounds())
    return Outcome([*decoder.feed(sse(CREATED, *frames)), *decoder.finish()])


@pytest.mark.parametrize("recording", recordings("openai-responses"))
def test_stream_gives_its_expected_outcome(recording):
    outcome = recording.check(ADAPTER)
    background = decode(BACKGROUND, recording.body)
    # These have a gap in their numbers, which a stream that can be resumed may not have.
    if recording.name in ("final-arguments-differ", "final-text-differs"):
        assert background.code == "provider_protocol_error"
    else:
        assert background.comparable() == outcome.comparable()


def test_overlapping_items_are_kept_apart():
    outcome = decode(BACKGROUND, wire(RICH))
    assert (outcome.events[0].request_id, outcome.text) == ("resp", "Hi 😀!")
    assert outcome.completed.finish == "tool_calls"
    assert outcome.completed.tool_calls == (
        ToolCall("a", "f", {"n": "😀"}),
        ToolCall("b", "f", {"n": 2}),
    )
    assert outcome.completed.traces == (Reasoning(text="Hm.", id="rs", encrypted="sealed"),)


@pytest.mark.parametrize(
    "left_out",
    [
        (".delta",),
        (".added",),
        (".done",),
        (".delta", ".added"),
        (".delta", ".done"),
        (".delta", ".added", ".done"),
    ],
)
def test_whatever_the_server_leaves_out_the_answer_comes_once(left_out):
    whole = read(*RICH)
    sparse = read(*(frame for frame in RICH if not frame["type"].endswith(left_out)))
    assert (sparse.text, sparse.reasoning) == (whole.text, whole.reasoning)
    assert sparse.completed == whole.completed


@pytest.mark.parametrize(
    "frames",
    [
        [event("output_text.done", text="Hello"), ending()],
        [event("content_part.done", part={"type": "output_text", "text": "Hello"}), ending()],
        [done(0, message("Hello")), ending()],
        [text("Hel"), ending(message("Hello"))],
        [text("Hello", 1, item_id="x"), ending(message("Hello", id="renamed"))],
        [text("Hel", item_id="x"), text("lo", item_id="y"), done(0, message("Hello")), ending()],
        [text("Hello", None, item_id="msg"), done(None, message("Hello")), ending()],
        [text("Hel"), done(0, message("Hel")), ending(message("Hel"), message("lo", id="two"))],
        [text("Hello"), event("novelty.delta", delta={"a": 1}, item=7), ending({"type": "new"})],
    ],
)
def test_text_is_neither_lost_nor_doubled(frames):
    outcome = read(*frames)
    assert (outcome.text, outcome.code) == ("Hello", None)


def test_calls_without_indexes_are_routed_by_id():
    first, second = ({**call(id, ""), "id": None} for id in "ab")
    outcome = read(
        added(None, first),
        added(None, second),
        event("function_call_arguments.delta", item_id="a", delta='{"n":1}'),
        event("function_call_arguments.delta", item_id="b", delta='{"n":2}'),
        done(None, first | {"arguments": '{"n":1}'}),
        ending(),
    )
    assert [c.arguments for c in outcome.completed.tool_calls] == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("last", "finish"),
    [
        (ending(tokens=15), "stop"),
        (ending(tokens=16), "length"),
        (ending(message("Hi", status="incomplete")), "length"),
        (ending(status="incomplete"), "length"),
        (ending(status="incomplete") | {"type": "response.completed"}, "length"),
        (
            ending(status="incomplete", incomplete_details={"reason": "content_filter"}),
            "content_filter",
        ),
    ],
)
def test_cut_answer_is_never_a_plain_stop(last, finish):
    assert read(text("Hi"), last, max_output_tokens=16).completed.finish == finish


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        ([b"[DONE]"], "provider_truncated"),
        ([done(0, message("Hi"))], "provider_truncated"),
        ([ending(status="cancelled")], "provider_error"),
        ([ending(status="failed")], "provider_error"),
        ([ending(status="incomplete", incomplete_details={"reason": "odd"})], "provider_error"),
        ([ending(error={"code": "rate_limit_exceeded"})], "provider_rate_limited"),
        ([{"type": "error", "code": "rate_limit_exceeded"}, ending()], "provider_rate_limited"),
        ([{"error": {"code": "insufficient_quota"}}], "provider_quota_exhausted"),
        ([{"code": 503, "message": "busy"}], "provider_unavailable"),
        ([event("completed")], "provider_protocol_error"),
        ([text([7]), ending()], "provider_protocol_error"),
        ([ending(call("a", '{"n":'))], "invalid_tool_call"),
        ([arguments(1, "{}"), ending()], "invalid_tool_call"),
        ([added(n, message("", id=str(n))) for n in range(1100)], "provider_response_too_large"),
    ],
)
def test_failure_is_typed_and_keeps_the_text_before_it(frames, code):
    outcome = read(text("Hi"), *frames)
    assert (outcome.text, outcome.code) == ("Hi", code)


def test_failed_response_still_reports_its_usage():
    assert read(ending(status="failed", tokens=9)).usage["output_tokens"] == 9


def test_whole_reply_does_not_pass_for_a_stream():
    whole = ending(message("Hi"))["response"] | {"object": "response"}
    for body in (json.dumps(whole).encode(), sse(whole)):
        assert decode(ADAPTER, body).code == "streaming_unsupported"


def test_refusal_is_text_that_was_filtered():
    refusal = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    for frames in ([event("refusal.delta", delta="No."), ending()], [ending(refusal)]):
        outcome = read(*frames)
        assert (outcome.text, outcome.completed.finish) == ("No.", "content_filter")


def test_commentary_stays_out_of_structured_output():
    frames = [
        added(0, message("", id="aside", phase="commentary")),
        text("Let me see."),
        added(1, message("", phase="final_answer")),
        text("{}", 1),
        ending(),
    ]
    outcome = read(*frames, output_schema={"type": "object"})
    assert (outcome.text, outcome.reasoning) == ("{}", "Let me see.")
    assert read(*frames).text == "Let me see.\n\n{}"


ASIDE = message("Hm 😀.", id="aside", phase="commentary")
ANSWER = message("Yes.", phase="final_answer")
TWO_PHASES = [
    CREATED,
    added(0, ASIDE | {"content": []}),
    text("Hm 😀."),
    done(0, ASIDE),
    added(1, ANSWER | {"content": []}),
    text("Yes", 1),
    text(".", 1),
]


@pytest.mark.parametrize("at", range(1, len(TWO_PHASES) + 1))
def test_a_resumed_stream_sets_commentary_apart_once(at):
    frames = numbered([*TWO_PHASES, ending(ASIDE, ANSWER)])
    events, cursor = read_up_to(sse(*frames[:at]))
    outcome = Outcome(events + decode(BACKGROUND, sse(*frames[at:]), cursor=cursor).events)
    assert outcome.text == "Hm 😀.\n\nYes."
    assert outcome.completed.layout == (("commentary", 8), ("final_answer", 4))


def test_a_corrected_final_text_sets_commentary_apart():
    outcome = read(*TWO_PHASES, ending(ASIDE, message("No.", phase="final_answer")))
    assert outcome.text == "Hm 😀.\n\nNo."
    assert outcome.completed.layout == (("commentary", 8), ("final_answer", 3))


@given(damaged(RICH))
def test_damaged_frames_give_a_typed_ending_and_a_usable_cursor(frames):
    for adapter in (ADAPTER, BACKGROUND):
        assert decode(adapter, sse(*frames), max_delta_bytes=4).code in ENDINGS
    _, cursor = read_up_to(sse(*frames[:-1]))
    assert decode(BACKGROUND, sse(*frames[-1:]), cursor=cursor).code in ENDINGS


def read_up_to(body, **limits):
    decoder = BACKGROUND.decoder(BACKGROUND.compile(REQUEST), Bounds(**limits))
    return list(decoder.feed(body)), decoder.cursor()


def check_every_cut(first, later, places):
    """`later(n)` is what a server sends for `starting_after=n`."""
    whole = decode(BACKGROUND, first)
    for place in places:
        before, cursor = read_up_to(first[:place])
        if cursor is None:
            assert not before
            continue
        after = decode(BACKGROUND, later(json.loads(cursor)["sequence"]), cursor=cursor)
        assert before + after.events == whole.events


def test_recorded_pair_resumes_at_every_cut():
    folder = RECORDED / "openai-responses"
    if not folder.is_dir():
        pytest.skip(f"no recordings in {RECORDED}")
    first, second = (load(folder / f"openai-{n}.sse").body for n in ("0368d3e425", "8ce20da852"))
    # The second recording starts after event 0.
    frames = [frame + b"\n\n" for frame in second.split(b"\n\n")]
    ends = [n for n in range(len(first.rstrip())) if first[n : n + 1] == b"\n"]
    places = sorted({*range(0, ends[-1], 97), *ends, *(end + 1 for end in ends)})
    check_every_cut(first, lambda after: b"".join(frames[after:]), places)
    check_every_cut(first, lambda after: second, places)


@pytest.mark.parametrize("replayed", [0, 3])
def test_calls_traces_and_split_characters_resume_at_every_cut(replayed):
    places = [len(wire(RICH[:count])) + extra for count in range(len(RICH)) for extra in (0, 40)]
    check_every_cut(wire(RICH), lambda n: wire(RICH[max(0, n + 1 - replayed) :]), places)


def test_calls_survive_two_resumes_and_an_empty_snapshot():
    _, cursor = read_up_to(wire(RICH[:13]))
    second = BACKGROUND.decoder(BACKGROUND.compile(REQUEST), Bounds(), cursor)
    assert second.cursor() == cursor
    assert second.feed(wire(RICH[13:14])) == [ProviderArguments('{"n":')]
    rest = [*RICH[14:-1], RICH[-1] | ending()]
    outcome = decode(BACKGROUND, wire(rest), cursor=second.cursor())
    assert outcome.completed.tool_calls == read(*RICH).completed.tool_calls


@pytest.mark.parametrize("rest", [RICH[6:], [text("unnumbered"), *RICH[5:]]])
def test_gap_is_a_protocol_error_only_in_the_background(rest):
    _, cursor = read_up_to(wire(RICH[:5]))
    outcome = decode(BACKGROUND, wire(rest), cursor=cursor)
    assert (outcome.text, outcome.code) == ("", "provider_protocol_error")
    assert decode(ADAPTER, wire([*RICH[:5], *rest])).code is None


def test_there_is_no_cursor_without_numbers_or_while_events_wait():
    assert read_up_to(wire([CREATED, text("Hi")]))[1] is None
    assert read_up_to(wire(RICH[:6]), max_events_per_item=1) == ([ProviderStarted("resp")], None)


@pytest.mark.parametrize(
    ("frames", "streamed", "final"),
    [
        ([text("ac"), event("output_text.done", text="abc"), ending()], "ac", "abc"),
        ([text("abbc"), done(0, message("abc")), ending()], "abbc", "abc"),
        ([text("x"), ending(message("abc", id="renamed"))], "x", "abc"),
        ([text("a"), text("c", 1), ending(message("ab"), message("c", id="two"))], "ac", "abc"),
        ([text("c", item_id="two"), ending(message("ab"), message("c", id="two"))], "cab", "abc"),
        ([text("abc"), done(0, message("abc")), text("c"), ending()], "abc", None),
        ([text("abc"), done(0, message("")), ending(message(""))], "abc", None),
        ([text("a", item_id="msg"), text("bc", 1), ending(message("abc"))], "abc", None),
        ([text("abc"), ending(message("a"), message("bc", id="two"))], "abc", None),
        (
            [
                text("a"),
                event("output_text.done", text="a"),
                text("bc"),
                event("output_text.done", text="bc"),
                ending(),
            ],
            "abc",
            None,
        ),
    ],
)
def test_final_text_is_stated_only_where_the_deltas_are_not_it(frames, streamed, final):
    outcome = read(*frames)
    assert (outcome.joined(ProviderDelta), outcome.completed.final_text) == (streamed, final)


@pytest.mark.parametrize(
    "frames",
    [
        [text("x"), done(0, message("a")), text("b", 1), ending()],
        [text("x"), text("y", 1), ending(message("z", id="new"))],
    ],
)
def test_text_that_is_contradicted_but_not_replaced_fails_with_its_bill(frames):
    outcome = read(*frames)
    assert (outcome.code, outcome.usage["output_tokens"]) == ("provider_protocol_error", 3)


def test_final_values_win_across_a_resume():
    items = [message("abc"), call("a", '{"n":150}')]
    frames = [CREATED, text("ac"), done(0, items[0]), added(1, call("a", ""))]
    frames += [arguments(1, '{"n":10}'), done(1, items[1]), arguments(1, "}"), ending(*items)]
    frames = numbered(frames)
    places = [len(wire(frames[:count])) for count in range(len(frames))]
    check_every_cut(wire(frames), lambda n: wire(frames[n + 1 :]), places)
    completed = decode(BACKGROUND, wire(frames)).completed
    assert (completed.final_text, completed.tool_calls[0].arguments) == ("abc", {"n": 150})


def test_cursor_of_the_first_release_still_resumes():
    item = ["function_call", 0, 0, "fc_a", 0, 0, False, False, "a", "f", []]
    cursor = json.dumps({"response_id": "resp", "sequence": 1, "refused": False, "items": [item]})
    rest = numbered([{}, {}, arguments(0, '{"n":1}'), ending()])[2:]
    outcome = decode(BACKGROUND, wire(rest), cursor=cursor)
    assert outcome.completed.tool_calls == (ToolCall("a", "f", {"n": 1}),)
