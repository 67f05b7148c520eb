import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre.adapter import Endpoint
from spectre_adapters.ollama import OllamaAdapter
from tests.support.recordings import chunkings, damaged, decode, recordings

ADAPTER = OllamaAdapter(Endpoint(name="p", base_url="http://127.0.0.1"))


def line(content="", **fields):
    return {"message": {"role": "assistant", "content": content, **fields}, "done": False}


def done(reason="stop", **fields):
    counts = {"prompt_eval_count": 5, "eval_count": 2}
    return line() | {"done": True, "done_reason": reason} | counts | fields


def call(name="f", arguments=None, **fields):
    return {"function": {"index": 0, "name": name, "arguments": arguments}, **fields}


def ndjson(*frames):
    return b"".join((f if isinstance(f, bytes) else json.dumps(f).encode()) + b"\n" for f in frames)


def read(body):
    outcome = decode(ADAPTER, body)
    for chunks in chunkings(body):
        assert decode(ADAPTER, chunks).comparable() == outcome.comparable()
    return outcome


def calls(outcome):
    return [(made.name, made.arguments) for made in outcome.completed.tool_calls]


@pytest.mark.parametrize("recording", recordings("ollama"))
def test_stream_gives_its_expected_outcome(recording):
    recording.check(ADAPTER)


PLAIN = ndjson(line("a"), line("b"), done())


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(PLAIN.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(PLAIN.replace(b"\n", b"\n\n \n"), id="blank lines"),
        pytest.param(b"\xef\xbb\xbf" + PLAIN, id="byte order mark"),
        pytest.param(PLAIN.rstrip(), id="no last newline"),
        pytest.param(ndjson({"status": "pulling"}, line(logprobs=[1])) + PLAIN, id="unknown"),
        pytest.param(ndjson(line(None, thinking=None, tool_calls=None)) + PLAIN, id="nulls"),
        pytest.param(ndjson(line() | {"error": None}) + PLAIN, id="null error"),
        pytest.param(ndjson(line("a"), done(message={"content": "b"})), id="text on done"),
        pytest.param(ndjson(done(message={"content": "ab"})), id="one line"),
        pytest.param(ndjson(line("ab"), done(message=None)), id="done without a message"),
        pytest.param(ndjson(line("ab"), done(None)), id="done without a reason"),
        pytest.param(PLAIN + ndjson(line("c"), b"junk"), id="more after done"),
    ],
)
def test_harmless_variation_reads_as_the_plain_stream(body):
    outcome = read(body)
    assert (outcome.code, outcome.text, outcome.completed.finish) == (None, "ab", "stop")
    assert outcome.usage == {"input_tokens": 5, "output_tokens": 2}


def test_text_survives_line_separators_and_a_split_surrogate_pair():
    separators = json.dumps(line("a\u2028\x85\n"), ensure_ascii=False).encode()
    outcome = read(ndjson(separators, line("\ud83d"), line("\ude00"), done()))
    assert outcome.text == "a\u2028\x85\n\U0001f600"


def test_counts_that_are_left_out_stay_unknown():
    assert read(ndjson(line("a"), done(prompt_eval_count=None))).usage == {"output_tokens": 2}
    assert read(ndjson(line("a"), done(prompt_eval_count=0, eval_count=0))).usage == {}


def test_cached_tokens_are_part_of_the_input():
    usage = read(ndjson(line("a"), done(prompt_eval_cached_count=4))).usage
    assert usage == {"input_tokens": 5, "output_tokens": 2, "cache_read_tokens": 4}


def test_empty_answer_is_a_success():
    outcome = read(ndjson(done()))
    assert (outcome.code, outcome.text) == (None, "")


@pytest.mark.parametrize("id", [None, "same"])
def test_calls_that_share_an_index_and_an_id_stay_apart_unless_equal(id):
    first, second = call(arguments={"n": 1}, id=id), call(arguments={"n": 2}, id=id)
    outcome = read(ndjson(line(tool_calls=[first, second]), line(tool_calls=[first]), done()))
    numbers = [1, 2] if id else [1, 2, 1]
    assert calls(outcome) == [("f", {"n": n}) for n in numbers]
    assert len({made.id for made in outcome.completed.tool_calls}) == len(numbers)
    assert outcome.completed.finish == "tool_calls"


@pytest.mark.parametrize(
    ("arguments", "parsed"), [(None, {}), ({}, {}), ("", {}), ('{"n": 1}', {"n": 1})]
)
def test_call_on_the_done_line_keeps_its_id_and_arguments(arguments, parsed):
    outcome = read(ndjson(done(message={"tool_calls": [call(arguments=arguments, id="c1")]})))
    assert calls(outcome) == [("f", parsed)]
    assert outcome.completed.tool_calls[0].id == "c1"


WHOLE = done(message={"role": "assistant", "content": "ab"})


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "provider_truncated"),
        (ndjson(line("a") | {"done_reason": "stop"}), "provider_truncated"),
        (ndjson(line("a"), {"error": "the runner crashed"}), "provider_error"),
        (ndjson(line("a"), done(error="the runner crashed")), "provider_error"),
        (ndjson({"error": {"message": "overloaded"}}), "provider_unavailable"),
        (b'{"error": "no such model"}', "provider_error"),
        (ndjson(done("load")), "provider_error"),
        (ndjson(line("a"), done("abort")), "provider_error"),
        (json.dumps(WHOLE).encode(), "streaming_unsupported"),
        (json.dumps(WHOLE, indent=2).encode(), "streaming_unsupported"),
        (b"<html>\n<h1>Sign in</h1>\n</html>\n", "provider_protocol_error"),
        (ndjson(line("a"), b'{"message": {"cont', done()), "provider_protocol_error"),
        (ndjson(line("a"), b"junk", done()), "provider_protocol_error"),
        (ndjson(line([7]), done()), "provider_protocol_error"),
        (ndjson(line(tool_calls=[call(arguments="{")]), done()), "invalid_tool_call"),
        (ndjson(line(tool_calls=[{}]), done()), "invalid_tool_call"),
        (ndjson(line(tool_calls=[call(), call(None)]), done()), "invalid_tool_call"),
    ],
)
def test_fault_gives_a_typed_error(body, code):
    assert read(body).code == code


def test_error_after_text_keeps_the_text_and_the_servers_words():
    outcome = read(ndjson(line("a"), {"error": "the runner crashed"}))
    assert outcome.text == "a"
    assert "the runner crashed" in outcome.error.message


def test_body_cut_anywhere_is_truncated():
    assert {decode(ADAPTER, PLAIN[:end]).code for end in range(len(PLAIN) - 1)} == {
        "provider_truncated"
    }


def test_line_is_accepted_up_to_the_limit():
    size = max(map(len, PLAIN.splitlines()))
    assert decode(ADAPTER, PLAIN, max_parser_residual_bytes=size).code is None
    refused = decode(ADAPTER, PLAIN, max_parser_residual_bytes=size - 1)
    assert refused.code == "provider_stream_overflow"


@given(damaged([line(thinking="t"), line("a", tool_calls=[call("f", {"n": 1}, id="c")]), done()]))
def test_damaged_frames_never_raise(frames):
    outcome = decode(ADAPTER, ndjson(*frames))
    others = (None, "invalid_tool_call", "streaming_unsupported")
    assert outcome.code in others or outcome.code.startswith("provider_")


@given(st.binary(max_size=60), st.integers(0, len(PLAIN)))
def test_stray_bytes_never_raise_and_chunking_changes_nothing(noise, place):
    body = PLAIN[:place] + noise + PLAIN[place:]
    halves = decode(ADAPTER, [body[:place], body[place:]])
    assert halves.comparable() == decode(ADAPTER, body).comparable()
