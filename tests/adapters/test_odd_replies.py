"""In every dialect, a cut answer fails and a whole one survives what is odd about it."""

import json

import pytest

from spectre import Quality
from spectre.adapter import ProviderUsage
from tests.adapters.anthropic import test_decoding as anthropic
from tests.adapters.gemini import test_decoding as gemini
from tests.adapters.ollama import test_decoding as ollama
from tests.adapters.openai_chat.test_decoding import CHAT, DONE, chunk
from tests.adapters.openai_responses import test_decoding as responses
from tests.adapters.test_endings import generate
from tests.support.recordings import chunkings, decode, sse
from tests.support.responses import ending

USAGE = {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}


def chat_body(token, word, count):
    usage = {"usage": {"prompt_tokens": 9, "completion_tokens": count}}
    return sse(chunk(content="a"), chunk(content=token), chunk(word) | usage, DONE)


def anthropic_body(token, word, count):
    texts = anthropic.text("a"), anthropic.text(token)
    last = anthropic.ending(word, output_tokens=count)
    return sse(anthropic.start(input_tokens=9, output_tokens=1), *texts, last, anthropic.STOP)


def gemini_body(token, word, count):
    last = gemini.chunk({"text": token}, finish=word, prompt=9, candidates=count, thoughts=0)
    return sse(gemini.chunk("a"), last)


def ollama_body(token, word, count):
    last = ollama.done(word, prompt_eval_count=9, eval_count=count)
    return ollama.ndjson(ollama.line("a"), ollama.line(token), last)


def responses_body(token, word, count):
    usage = {"input_tokens": 9, "output_tokens": count}
    last = ending(usage=usage, incomplete_details={"reason": word})
    return sse(responses.CREATED, responses.text("a"), responses.text(token), last)


@pytest.fixture(
    params=[
        pytest.param((CHAT, chat_body), id="openai-chat"),
        pytest.param((anthropic.ADAPTER, anthropic_body), id="anthropic"),
        pytest.param((gemini.ADAPTER, gemini_body), id="gemini"),
        pytest.param((ollama.ADAPTER, ollama_body), id="ollama"),
        pytest.param((responses.ADAPTER, responses_body), id="openai-responses"),
    ]
)
def answer(request):
    """Decodes an answer whose second token is the JSON text `token`."""
    adapter, body = request.param

    def read(token='"b"', word="stop", count=2):
        return decode(adapter, body("TOKEN", word, count).replace(b'"TOKEN"', token.encode()))

    return read


def last_usage(outcome):
    return [event.usage for event in outcome.events if isinstance(event, ProviderUsage)][-1]


@pytest.mark.parametrize("token", ["7", "0", "-0", "-3", "1.50", "1e5", "true", "false"])
def test_token_that_lost_its_quotes_is_read_as_it_was_written(answer, token):
    outcome = answer(token)
    assert (outcome.text, outcome.code) == (f"a{token}", None)


@pytest.mark.parametrize("token", ['{"a":1}', "{}", "[7]", '{"type":"thinking","text":"Hm"}'])
def test_token_with_no_certain_meaning_fails(answer, token):
    assert answer(token).code == "provider_protocol_error"


@pytest.mark.parametrize(
    ("word", "finish"),
    [
        *[(word, "stop") for word in ("STOP", "end_turn", "endTurn", "COMPLETE", "tool-calls")],
        *[(word, "length") for word in ("length", "MAX_TOKENS", "max-output-tokens")],
        *[(word, "content_filter") for word in ("content-filter", "SAFETY", "refusal")],
    ],
)
def test_any_vendors_finish_word_is_understood(answer, word, finish):
    assert answer(word=word).completed.finish == finish


@pytest.mark.parametrize("word", ["abort", "error", "other", "unknown", 3])
def test_unknown_finish_word_is_never_a_success(answer, word):
    assert answer(word=word).code == "provider_error"


@pytest.mark.parametrize("count", [-8, 10**12, 10**30, 2.5, "many", True, [2], float("nan")])
def test_impossible_count_is_left_out_and_the_rest_are_estimated(answer, count):
    outcome = answer(count=count)
    usage = last_usage(outcome)
    assert (outcome.text, outcome.completed.finish) == ("ab", "stop")
    assert (usage.input_tokens, usage.output_tokens, usage.quality) == (9, None, "estimated")


@pytest.mark.parametrize("count", ["2", 2.0])
def test_count_of_an_odd_type_is_still_the_providers(answer, count):
    usage = last_usage(answer(count=count))
    assert (usage.output_tokens, usage.quality) == (2, Quality.PROVIDER)


@pytest.mark.parametrize(
    "usage",
    [
        "none",
        [],
        {"prompt_tokens": 120, "completion_tokens": -8},
        {"prompt_tokens": -1, "completion_tokens": 2, "total_tokens": 5000},
        {"prompt_tokens": 9, "completion_tokens": 2, "cached_tokens": -1},
        {"prompt_tokens": 9, "completion_tokens": 2, "cached_tokens": 50},
    ],
)
async def test_answer_with_impossible_usage_is_billed_by_estimate(usage):
    result, spending = await generate("openai-chat", chunk("stop", content="Hi") | {"usage": usage})
    assert (result.text, result.usage.quality) == ("Hi", "estimated")
    assert 0 < result.usage.output_tokens < 10
    assert spending.spent.cost == result.usage.cost > 0


@pytest.mark.parametrize(
    "frame",
    [
        {"id": 5, "choices": {"delta": {"content": "a"}}},
        {"choices": [None, {"delta": {"content": "a", "tool_calls": {}}, "usage": 0}]},
        {"choices": [{"delta": {"content": {"type": "text", "text": "a"}}}], "x_groq": []},
        {"choices": [{"delta": {"content": "a"}, "logprobs": float("-inf")}]},
        chunk("null", content="a"),
        chunk(False, content="a", refusal=False),
    ],
)
def test_chat_frame_of_an_odd_shape_is_read(frame):
    outcome = decode(CHAT, sse(frame, chunk("stop")))
    assert (outcome.text, outcome.code) == ("a", None)


@pytest.mark.parametrize(
    ("sent", "read"),
    [({"text": "Hm"}, "Hm"), ([{"text": "H"}, "m"], "Hm"), ({"signature": "s"}, ""), (7, "7")],
)
def test_reasoning_of_an_odd_shape_is_read(sent, read):
    outcome = decode(CHAT, sse(chunk(reasoning_content=sent), chunk("stop", content="a")))
    assert (outcome.reasoning, outcome.text, outcome.code) == (read, "a", None)


A = chunk(content="a")
KEYLESS = {"choices": [{"delta": {"content": "a"}}]}


@pytest.mark.parametrize(
    ("frames", "whole"),
    [
        pytest.param([], False, id="nothing"),
        pytest.param([A], False, id="no reason"),
        pytest.param([chunk("", content="a")], False, id="empty reason"),
        pytest.param([A, KEYLESS], False, id="key on some"),
        pytest.param([A | USAGE, A | USAGE], False, id="running usage"),
        pytest.param([A, USAGE, A], False, id="text after usage"),
        pytest.param([A, {"usage": {"prompt_tokens": 9, "completion_tokens": 0}}], False, id="0"),
        pytest.param([KEYLESS], True, id="never a key"),
        pytest.param([A, USAGE], True, id="closing usage"),
        pytest.param([A, chunk() | USAGE], True, id="closing usage on a choice"),
        pytest.param([A | USAGE, A | USAGE, USAGE], True, id="running, then closing"),
    ],
)
def test_chat_end_marker_needs_another_sign_that_the_answer_is_whole(frames, whole):
    assert decode(CHAT, sse(*frames, DONE)).code == (None if whole else "provider_truncated")


@pytest.mark.parametrize(
    ("adapter", "frames"),
    [
        (CHAT, [A | USAGE]),
        (anthropic.ADAPTER, [anthropic.start(input_tokens=9, output_tokens=1)]),
        (gemini.ADAPTER, [gemini.chunk("a", prompt=9, candidates=1)]),
    ],
)
def test_stream_that_a_gateway_closed_may_have_been_billed_past_its_last_count(adapter, frames):
    outcome = decode(adapter, sse(*frames, DONE))
    error = outcome.error
    assert (error.code, error.dispatch, error.retryable) == ("provider_truncated", "unknown", True)
    assert last_usage(outcome).quality == "estimated"


def test_message_that_stops_with_no_reason_before_a_calls_arguments_is_cut():
    call = anthropic.block(0, "tool_use", id="a", name="purge", input={})
    assert anthropic.read(anthropic.start(), call, anthropic.STOP).code == "provider_truncated"


@pytest.mark.parametrize(
    ("frames", "id"),
    [
        ([{"id": "", "choices": []}, A], "c1"),
        ([{"id": "", "choices": []}, KEYLESS, A], None),
    ],
)
def test_request_id_is_the_first_that_comes_before_any_output(frames, id):
    for chunks in chunkings(sse(*frames)):
        assert decode(CHAT, chunks).events[0].request_id == id


def test_responses_request_id_may_follow_another_event():
    body = sse({"type": "rate_limits"}, responses.CREATED)
    assert decode(responses.ADAPTER, body).events[0].request_id == "resp"


def test_fault_in_a_frame_that_cannot_be_mended_names_its_place():
    error = decode(CHAT, b"data: " + json.dumps(chunk(content={"a": 1})).encode() + b"\n\n").error
    assert "$.choices[0].delta.content" in error.message


@pytest.mark.parametrize("kind", ["text", "thinking"])
@pytest.mark.parametrize(
    ("last", "code"),
    [([], "provider_truncated"), ([anthropic.close(0)], None), ([anthropic.ending()], None)],
)
def test_message_that_stops_with_no_reason_inside_a_block_is_cut(kind, last, code):
    frames = anthropic.block(0, kind), anthropic.delta(0, kind, **{kind: "The dose is 1"})
    assert anthropic.read(anthropic.start(), *frames, *last, anthropic.STOP).code == code
