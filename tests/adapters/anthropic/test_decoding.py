import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import Reasoning, ToolCall
from spectre.adapter import Endpoint, ProviderUsage
from spectre_adapters.anthropic import AnthropicAdapter
from tests.support.recordings import cut, damaged, decode, recordings, sse

ADAPTER = AnthropicAdapter(Endpoint(name="p", base_url="http://127.0.0.1"))
STOP = {"type": "message_stop"}


def start(**usage):
    return {"type": "message_start", "message": {"id": "m1", "content": [], "usage": usage}}


def block(index, kind, **fields):
    return {"type": "content_block_start", "index": index, "content_block": {"type": kind} | fields}


def delta(index, kind, **fields):
    fields["type"] = f"{kind}_delta"
    return {"type": "content_block_delta", "index": index, "delta": fields}


def text(words):
    return delta(0, "text", text=words)


def close(index):
    return {"type": "content_block_stop", "index": index}


def ending(reason="end_turn", **usage):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}


def read(*frames):
    return decode(ADAPTER, sse(*frames))


FULL = [
    start(input_tokens=5, cache_read_input_tokens=7, cache_creation_input_tokens=2),
    block(0, "thinking", thinking="", signature=""),
    delta(0, "thinking", thinking="Hm."),
    delta(0, "signature", signature="sig"),
    close(0),
    block(1, "redacted_thinking", data="secret"),
    block(2, "text", text="Tide "),
    delta(2, "text", text="🌊"),
    block(3, "server_tool_use", id="s", name="web_search", input={}),
    block(4, "tool_use", id="a", name="f", input={}),
    delta(4, "input_json", partial_json='{"n"'),
    delta(3, "input_json", partial_json='{"query":"q"}'),
    delta(4, "input_json", partial_json=":1}"),
    block(5, "tool_use", id="b", name="g", input={"k": 2}),
    ending("tool_use", output_tokens=9, output_tokens_details={"thinking_tokens": 3}),
    STOP,
]


@pytest.mark.parametrize("recording", recordings("anthropic"))
def test_stream_gives_its_expected_outcome(recording):
    undercounted = "usage-iterations" in recording.label.get("tags", ())
    figures = {"input_tokens", "output_tokens", "cache_read_tokens"}
    recording.check(ADAPTER, ignore=figures if undercounted else ())


def test_blocks_become_text_calls_and_traces():
    outcome = read(*FULL)
    assert (outcome.events[0].request_id, outcome.text) == ("m1", "Tide 🌊")
    assert outcome.completed.tool_calls == (
        ToolCall("a", "f", {"n": 1}),
        ToolCall("b", "g", {"k": 2}),
    )
    assert outcome.completed.traces == (
        Reasoning(text="Hm.", signature="sig"),
        Reasoning(encrypted="secret"),
        Reasoning(
            id="hosted",
            encrypted='{"type":"server_tool_use","id":"s","name":"web_search",'
            '"input":{"query":"q"}}',
        ),
    )
    assert outcome.usage == {
        "input_tokens": 14,
        "output_tokens": 9,
        "cache_read_tokens": 7,
        "cache_write_tokens": 2,
        "reasoning_tokens": 3,
    }


@pytest.mark.parametrize(
    ("later", "total"),
    [
        ({}, 12),
        ({"input_tokens": None, "cache_read_input_tokens": None}, 12),
        ({"input_tokens": 0, "cache_read_input_tokens": 0}, 12),
        ({"input_tokens": 6}, 13),
        ({"input_tokens": 0, "cache_read_input_tokens": 9}, 9),
        ({"input_tokens": 5, "iterations": [{"input_tokens": 5}, {"input_tokens": 100}]}, 112),
    ],
)
def test_later_input_counts_replace_only_what_they_state(later, total):
    first = start(input_tokens=5, cache_read_input_tokens=7)
    assert read(first, text("a"), ending(output_tokens=1, **later)).usage["input_tokens"] == total


def test_opening_output_count_is_not_repeated_as_the_bill():
    events = read(start(input_tokens=5, output_tokens=1), text("a"), ending(), STOP).events
    assert [e.usage.output_tokens for e in events if isinstance(e, ProviderUsage)] == [1, None]


@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        ("stop_sequence", "stop"),
        ("tool_use", "stop"),
        (None, "stop"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("pause_turn", "pause"),
    ],
)
def test_stop_reason_gives_the_finish(reason, finish):
    assert read(start(), text("a"), ending(reason), STOP).completed.finish == finish


@pytest.mark.parametrize("reason", ["schema_enforcement_failed", "server_timeout", "abort"])
def test_other_reason_is_a_failure(reason):
    assert reason in read(start(), text("a"), ending(reason), STOP).error.message


@pytest.mark.parametrize("tail", [[], [b"[DONE]"], [ending(None, output_tokens=4), STOP]])
def test_answer_is_whole_once_it_has_a_reason(tail):
    assert read(start(), text("a"), ending(), *tail).completed.finish == "stop"


def test_every_cut_before_the_reason_is_truncation():
    body = sse(*FULL[:-1]).rstrip()
    codes = {decode(ADAPTER, body[:size]).code for size in range(len(b"data:"), len(body))}
    assert codes == {"provider_truncated"}


def test_error_outranks_the_reason():
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
    assert read(start(), ending(), error, STOP).code == "provider_unavailable"


def test_noise_is_skipped_and_a_split_pair_is_joined():
    noise = [{"type": "ping"}, {"type": "new", "delta": 1}, delta(0, "citations", citation={}), b""]
    noise += [block(1, "new", data=[1]), close(1)]
    frames = [start(), text("\ud83c"), *noise, text("\udf0a"), STOP]
    outcome = decode(ADAPTER, b"\xef\xbb\xbf: hello\n\n" + sse(*frames))
    assert (outcome.text, outcome.code) == ("🌊", None)


def test_reused_index_and_id_still_give_two_calls_that_differ():
    opening = block(0, "tool_use", id="a", name="f")
    first, second = (delta(0, "input_json", partial_json=f'{{"n":{n}}}') for n in (1, 2))
    completed = read(start(), opening, first, opening, second, ending("end_turn"), STOP).completed
    assert (len({c.id for c in completed.tool_calls}), completed.finish) == (2, "tool_calls")


def test_fragments_replace_the_opening_input():
    frames = [
        block(0, "tool_use", id="a", name="f", input={"n": 0}),
        delta(0, "input_json", partial_json='{"n":1}'),
    ]
    assert read(start(), *frames, STOP).completed.tool_calls[0].arguments == {"n": 1}


@pytest.mark.parametrize("fragment", ["", '{"n":'])
def test_call_cut_by_the_token_limit_fails(fragment):
    frames = [block(0, "tool_use", id="a", name="f"), delta(0, "input_json", partial_json=fragment)]
    assert read(start(), *frames, ending("max_tokens"), STOP).code == "invalid_tool_call"


@pytest.mark.parametrize(
    "frames",
    [
        [delta(0, "input_json", partial_json="{}")],
        [block(0, "tool_use", id="a")],
        [block(0, "tool_use", id="a", name="f", input=[1])],
        [block(0, "redacted_thinking")],
        [block(0, "text", text="a"), start()],
        [block(index, "text") for index in range(1025)],
        [text([7])],
    ],
)
def test_malformed_stream_is_a_protocol_error(frames):
    assert read(start(), *frames, STOP).code == "provider_protocol_error"


@pytest.mark.parametrize("frame", [sse, lambda payload: payload])
def test_whole_message_is_not_passed_off_as_a_stream(frame):
    whole = {"type": "message", "content": [{"type": "text", "text": "private"}]}
    error = decode(ADAPTER, frame(json.dumps(whole).encode())).error
    assert error.code == "streaming_unsupported"
    assert "private" not in error.message


@given(damaged(FULL), st.lists(st.integers(1, 200), max_size=12))
def test_damaged_frames_give_one_typed_outcome_however_they_are_cut(frames, sizes):
    body = sse(*frames)
    outcome = decode(ADAPTER, body)
    assert outcome.completed or outcome.code.startswith(("provider_", "invalid_tool_call"))
    assert decode(ADAPTER, cut(body, sizes)).comparable() == outcome.comparable()
