"""Tool calls come out once and whole, in every dialect, or the reply fails."""

import itertools
import json

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre import Tool
from spectre.adapter import Bounds
from tests.adapters.anthropic import test_decoding as anthropic
from tests.adapters.gemini import test_decoding as gemini
from tests.adapters.ollama import test_decoding as ollama
from tests.adapters.openai_chat.test_decoding import CHAT, DONE, chunk
from tests.adapters.openai_responses import test_decoding as responses
from tests.support.recordings import REQUEST, Outcome, decode, sse
from tests.support.responses import ending, event

FAILS = "invalid_tool_call"
NAMES = ("get", "get_get", "get_tide", "tide")
MANY = settings(max_examples=3 * settings().max_examples)

KEYS = st.sampled_from("ab")
VALUES = st.recursive(
    st.integers(0, 120) | st.booleans() | st.text('a{}" é🐢', max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=2)
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), OBJECTS), min_size=1, max_size=3)


def calls_of(outcome):
    if not outcome.completed:
        return outcome.code
    calls = outcome.completed.tool_calls
    assert len({call.id for call in calls}) == len(calls)
    return [(call.name, call.arguments) for call in calls]


def pieces(data, text):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=4)) | {0, len(text)})
    return [text[start:end] for start, end in itertools.pairwise(cuts)]


def written(value):
    return json.dumps(value, ensure_ascii=False)


def part(arguments=None, name=None, id=None, index=0, **more):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": id, "function": function, **more}])


def chat_outcome(*frames, tools=(), finish="tool_calls"):
    request = attrs.evolve(REQUEST, tools=tuple(map(Tool, tools)))
    decoder = CHAT.decoder(CHAT.compile(request), Bounds())
    return Outcome(list(decoder.feed(sse(*frames, chunk(finish), DONE))))


def chat(*frames, **options):
    return calls_of(chat_outcome(*frames, **options))


@MANY
@given(CALLS, st.data())
def test_chat_calls_survive_any_mix_of_a_gateways_habits(calls, data):
    habits = data.draw(
        st.sets(st.sampled_from(["split name", "labels", "placeholder", "resent", "restated"]))
    )
    one_index = data.draw(st.booleans())
    streams = []
    for number, (name, arguments) in enumerate(calls):
        id, index, text = f"c{number}", 0 if one_index else number, written(arguments)
        first, *rest = pieces(data, name) if "split name" in habits else [name]
        # With these tools on offer, "get" twice is a repeated name as well as a split one.
        if rest and name.startswith("get_get") and rest[0].startswith(first):
            first, rest = name, []
        labels = (name, id) if "labels" in habits else (None, None)
        frames = [part("{}" if "placeholder" in habits else "", first, id, index)]
        frames += [part("", piece, None, index) for piece in rest]
        frames += [part(piece, *labels, index) for piece in pieces(data, text)]
        if "resent" in habits:
            frames += [part(piece, *labels, index) for piece in pieces(data, text)]
        if "restated" in habits:
            frames.append(part(json.dumps(arguments, sort_keys=True, indent=1), name, id, index))
        streams.append(frames)
    if one_index:
        frames = [frame for stream in streams for frame in stream]
    else:
        frames = [stream.pop(0) for stream in streams]
        turns = [stream for stream in streams for _ in stream]
        frames += [stream.pop(0) for stream in data.draw(st.permutations(turns))]
    assert chat(*frames, tools=NAMES) == calls


@MANY
@given(OBJECTS, st.booleans(), st.data())
def test_arguments_that_are_cut_never_pass_for_a_call(arguments, labelled, data):
    text = written({"a": arguments, "b": arguments})
    cut = text[: data.draw(st.integers(1, len(text) - 1))]
    labels = ("f", "a") if labelled else ()
    assert chat(part("", "f", "a"), *(part(p, *labels) for p in pieces(data, cut))) == FAILS


@given(OBJECTS, OBJECTS, st.data())
def test_two_versions_with_nothing_to_choose_between_them_fail(first, second, data):
    first, second = first | {"n": 1}, second | {"n": True}
    texts = [*pieces(data, written(first)), *pieces(data, written(second))]
    assert chat(part("", "f", "a"), *map(part, texts)) == FAILS


TEXTS = [None, "", "{", "}", "{}", '{"n":1}', '{"n":', "1", "null", '"', " ", "\ud83d"]
FRAGMENTS = st.tuples(*map(st.sampled_from, (TEXTS, [None, *"fg"], [None, *"ab"], [None, 0, 1])))


@given(st.lists(FRAGMENTS, max_size=8))
@MANY
def test_any_fragments_give_calls_that_were_sent_or_a_typed_failure(fragments):
    found = chat(*(part(*fragment) for fragment in fragments))
    if found != FAILS:
        assert len(found) <= sum(bool(name) for _, name, _, _ in fragments)


ONE, TWO = '{"n":1}', '{"n":2}'
F1, F2 = ("f", {"n": 1}), ("f", {"n": 2})
OPEN = part("", "f", "a")


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        pytest.param([OPEN, part(ONE), part(TWO, "f", "a")], [F2], id="final differs"),
        pytest.param([OPEN, part('{"n":'), part(TWO, "f", "a")], [F2], id="final after a loss"),
        pytest.param([OPEN, part(ONE), part(ONE, "f", "a", 1)], [F1], id="again at a new index"),
        pytest.param([OPEN, part(ONE), part(ONE, "f")], [F1], id="again without its id"),
        pytest.param([part("", "f"), part(ONE), part(ONE, "f", "a")], [F1], id="id comes last"),
        pytest.param([part(ONE, "f", "a")] * 2, [F1], id="whole twice"),
        pytest.param([OPEN, part(ONE), part("{}", "f", "a")], [F1], id="placeholder last"),
        pytest.param([OPEN, part("null"), part(ONE)], [F1], id="null first"),
        pytest.param([OPEN, *map(part, ['{"', '{"n":', '{"n":1', ONE])], [F1], id="all so far"),
        pytest.param([OPEN, part(json.dumps(ONE))], [F1], id="encoded twice"),
        pytest.param([OPEN, *map(part, ['{"n":', 1, "}"])], [F1], id="a number for a fragment"),
        pytest.param([OPEN, part(ONE), chunk("tool_calls"), part("}")], [F1], id="late stray"),
        pytest.param([OPEN, part('{"n":1'), chunk("tool_calls"), part("}")], [F1], id="late end"),
        pytest.param([OPEN, part(ONE), chunk("tool_calls"), part(TWO)], FAILS, id="late rival"),
        pytest.param([OPEN, part(ONE), part("}")], FAILS, id="broken before the end"),
        pytest.param([part(ONE, "f", "a"), part(ONE, "f", "b")], [F1, F1], id="equal, two ids"),
        pytest.param([part(ONE, "f", "a", n) for n in (0, 1)], [F1], id="equal, two indexes"),
        pytest.param(
            [part(text, "f", "a", n) for n, text in enumerate([ONE, TWO, ONE])],
            [F1, F2],
            id="one id for all, and the first again",
        ),
        pytest.param(
            [part(ONE, name, "a", n) for n, name in enumerate("fg")],
            [F1, ("g", {"n": 1})],
            id="one id for two tools",
        ),
        pytest.param([part(ONE, "f")] * 2, [F1, F1], id="equal, no ids"),
        pytest.param([part(ONE, "f", "a"), part(TWO, "f", "a")], [F1, F2], id="one id for all"),
        pytest.param([part(ONE, "f", "a"), part('{"n":12}', "f", "a")], FAILS, id="grown or new"),
        pytest.param([part("{}", "f"), part(ONE, "f")], FAILS, id="placeholder or call, no ids"),
        pytest.param([part(ONE, "f"), part("{}", "f")], FAILS, id="call or placeholder, no ids"),
        pytest.param([part("{}", "f")] * 2, [("f", {})] * 2, id="equal and empty, no ids"),
        pytest.param([part(ONE, "f", "a"), part(TWO, "f")], FAILS, id="differs without its id"),
        pytest.param([OPEN, part(ONE), part(TWO, "f")], FAILS, id="corrected without its id"),
        pytest.param([part("", "f"), part(ONE), part(TWO, "f")], FAILS, id="corrected, no ids"),
        pytest.param([OPEN, part(ONE), part(TWO, "f", "a", 1)], FAILS, id="corrected elsewhere"),
        pytest.param([OPEN, part(ONE, "f", "a", 1)], FAILS, id="placeholder elsewhere"),
        pytest.param(
            [part(ONE, "f", id, n) for n, id in enumerate("abab")], [F1, F1], id="all sent again"
        ),
        pytest.param([OPEN, *map(part, ['{"n":', [], "}"])], [("f", {"n": []})], id="[] inside"),
        pytest.param([part([], "f", "a")], [("f", {})], id="[] for no arguments"),
        pytest.param([part("", "f" * 513, "a")], FAILS, id="endless name"),
    ],
)
def test_chat_fragments_are_settled(frames, expected):
    assert chat(*frames) == expected


def test_offered_tools_tell_a_second_call_from_the_rest_of_a_name():
    frames = [part("", "get"), part(ONE, "tide")]
    assert chat(*frames, tools=["get", "tide"]) == [("get", {}), ("tide", {"n": 1})]
    assert chat(*frames, tools=["gettide"]) == [("gettide", {"n": 1})]
    assert chat(part("", "get", "a"), part(ONE, "get_tide")) == [("get_tide", {"n": 1})]


def test_placeholder_is_no_call_when_the_token_limit_follows_it():
    assert chat(part("{}", "f", "a"), finish="length") == FAILS


def test_signature_stays_with_its_own_call():
    signed = part(ONE, "f", extra_content={"google": {"thought_signature": "s"}})
    calls = chat_outcome(signed, part(TWO, "f")).completed.tool_calls
    assert [call.signature for call in calls] == ["s", None]


@pytest.mark.parametrize("streamed", [[], [OPEN, part(ONE)]])
def test_chat_message_beside_the_last_delta_is_final(streamed):
    last = chunk("tool_calls")
    call = {"id": "a", "function": {"name": "f", "arguments": TWO}}
    last["choices"][0]["message"] = {"content": "Not safe.", "tool_calls": [call]}
    outcome = chat_outcome(chunk(content="Safe."), *streamed, last)
    assert (outcome.text, calls_of(outcome)) == ("Not safe.", [F2])


def test_chat_message_that_copies_the_last_delta_is_not_the_whole_text():
    last = chunk("stop", content="b")
    last["choices"][0]["message"] = {"content": "b"}
    assert chat_outcome(chunk(content="a"), last).text == "ab"


@given(CALLS, st.data())
def test_anthropic_calls_survive_repeats_placeholders_and_strays(calls, data):
    habits = data.draw(st.sets(st.sampled_from(["{}", "resent", "stray", "replayed", "whole"])))
    frames = []
    for index, (name, arguments) in enumerate(calls):
        text = written(arguments)
        texts = ["{}"] * ("{}" in habits) + pieces(data, text) + [text] * ("resent" in habits)
        opening = {"id": f"c{index}", "name": name}
        block = [
            anthropic.block(index, "tool_use", input={}, **opening),
            *(anthropic.delta(index, "input_json", partial_json=piece) for piece in texts),
            anthropic.close(index),
        ]
        if "stray" in habits and arguments:
            block.append(anthropic.delta(index, "input_json", partial_json="}"))
        frames += block * (1 + ("replayed" in habits))
        if "whole" in habits and arguments:
            frames.append(anthropic.block(index + 9, "tool_use", input=arguments, **opening))
    outcome = anthropic.read(anthropic.start(), *frames, anthropic.ending("tool_use"))
    assert calls_of(outcome) == calls


@given(CALLS, st.data())
def test_responses_final_arguments_win_whatever_became_of_the_deltas(calls, data):
    finals = data.draw(st.sets(st.sampled_from(["arguments", "item", "list"]), min_size=1))
    frames, items = [], []
    for index, (name, arguments) in enumerate(calls):
        text = written(arguments | {"n": 150})
        items.append(item := responses.call(f"c{index}", text) | {"name": name})
        opening = data.draw(st.sampled_from(["", "{}", text]))
        frames.append(responses.added(index, item | {"arguments": opening}))
        deltas = data.draw(st.lists(st.sampled_from(pieces(data, text)), max_size=5))
        frames += [responses.arguments(index, delta) for delta in deltas]
        if "arguments" in finals:
            frames.append(event("function_call_arguments.done", output_index=index, arguments=text))
        if "item" in finals:
            frames.append(responses.done(index, item))
        frames += [responses.arguments(index, "}")] * data.draw(st.integers(0, 1))
    listed = data.draw(st.permutations(items)) if "list" in finals else []
    expected = [(name, arguments | {"n": 150}) for name, arguments in calls]
    assert calls_of(responses.read(*frames, ending(*listed))) == expected


A1, A2, B1, B2 = (responses.call(id, text) for id in "ab" for text in (ONE, TWO))
WHOLE = [responses.added(0, A1 | {"arguments": ""}), responses.done(0, A1)]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        pytest.param([*WHOLE, ending(A2)], [F2], id="list differs"),
        pytest.param([*WHOLE, ending(A1 | {"arguments": "{}"})], [F1], id="list has a placeholder"),
        pytest.param([*WHOLE, ending(A1, A1)], [F1], id="listed twice"),
        pytest.param([*WHOLE, *WHOLE, ending(A1)], [F1], id="streamed twice"),
        pytest.param([*WHOLE, ending(B1)], [F1], id="renamed"),
        pytest.param([*WHOLE, ending(B1 | {"arguments": '{ "n": 1 }'})], [F1], id="rewritten"),
        pytest.param([*WHOLE, ending(B2, A1)], [F1, F2], id="one more, listed first"),
        pytest.param([*WHOLE, ending(A1, B1)], [F1, F1], id="an equal one more"),
        pytest.param([*WHOLE, ending(B2)], FAILS, id="corrected or another"),
        pytest.param([responses.added(0, A1), ending()], [F1], id="only as it opens"),
        pytest.param([responses.added(0, A1 | {"name": "x"}), ending(A1)], [F1], id="final name"),
        pytest.param(
            [responses.arguments(0, ONE), responses.done(0, A1 | {"arguments": ""}), ending()],
            [F1],
            id="name comes last",
        ),
    ],
)
def test_responses_items_are_settled(frames, expected):
    assert calls_of(responses.read(*frames)) == expected


@pytest.mark.parametrize(("ids", "count"), [("aa", 1), ("ab", 2), ([None, None], 2)])
def test_whole_call_is_sent_again_only_if_its_id_is(ids, count):
    parts = [{"functionCall": {"id": id, "name": "f", "args": {"n": 1}}} for id in ids]
    frames = [*map(gemini.chunk, parts), gemini.chunk(finish="STOP")]
    assert calls_of(gemini.read(*frames)) == [F1] * count
    lines = [ollama.line(tool_calls=[ollama.call("f", {"n": 1}, id=id)]) for id in ids]
    assert calls_of(decode(ollama.ADAPTER, ollama.ndjson(*lines, ollama.done()))) == [F1] * count


def test_call_that_is_sent_again_at_another_index_is_one_call():
    calls = [ollama.call("f", {"n": 1}, id="a") for _ in range(2)]
    for index, call in enumerate(calls):
        call["function"]["index"] = index
    lines = ollama.ndjson(ollama.line(tool_calls=calls), ollama.done())
    assert calls_of(decode(ollama.ADAPTER, lines)) == [F1]
    blocks = [anthropic.block(n, "tool_use", id="a", name="f", input={"n": 1}) for n in (0, 1)]
    assert calls_of(anthropic.read(anthropic.start(), *blocks, anthropic.ending())) == [F1]
    assert calls_of(responses.read(responses.done(0, A1), responses.done(1, A1), ending())) == [F1]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [([{}, {"n": 1}], [F1]), ([{"n": 1}, {}], [F1]), ([{"n": 1}, {"n": 12}], FAILS)],
)
def test_placeholder_under_a_calls_id_is_no_second_call(sent, expected):
    parts = [{"functionCall": {"id": "a", "name": "f", "args": each}} for each in sent]
    frames = [*map(gemini.chunk, parts), gemini.chunk(finish="STOP")]
    assert calls_of(gemini.read(*frames)) == expected
    lines = [ollama.line(tool_calls=[ollama.call("f", each, id="a")]) for each in sent]
    assert calls_of(decode(ollama.ADAPTER, ollama.ndjson(*lines, ollama.done()))) == expected
    blocks = [anthropic.block(0, "tool_use", id="a", name="f", input=each) for each in sent]
    assert calls_of(anthropic.read(anthropic.start(), *blocks, anthropic.ending())) == expected


@pytest.mark.parametrize(
    ("texts", "expected"), [(["{}"], [F1]), (["{", " }"], [F1]), ([TWO], [F2]), (["{"], FAILS)]
)
def test_anthropic_opening_input_stands_unless_the_deltas_say_more(texts, expected):
    frames = [anthropic.block(0, "tool_use", id="a", name="f", input={"n": 1})]
    frames += [anthropic.delta(0, "input_json", partial_json=text) for text in texts]
    assert calls_of(anthropic.read(anthropic.start(), *frames, anthropic.ending())) == expected


@pytest.mark.parametrize(
    ("first", "listed", "expected"),
    [
        (WHOLE[:1], [A1], [F1]),
        (WHOLE, [A1], [F1]),
        (WHOLE, [A1, A1], [F1]),
        (WHOLE, [A2], FAILS),
    ],
)
def test_responses_list_tells_whether_an_item_at_a_new_index_is_new(first, listed, expected):
    again = [responses.added(1, A1 | {"arguments": ""}), responses.done(1, A1)]
    assert calls_of(responses.read(*first, *again, ending(*listed))) == expected


@pytest.mark.parametrize(
    ("streamed", "listed", "expected"),
    [
        pytest.param([("a", ONE)], [("a", TWO)], [F2], id="corrected"),
        pytest.param([("a", ONE)], [("b", TWO)], [F2], id="corrected and renamed"),
        pytest.param([(None, ONE)], [(None, TWO)], [F2], id="corrected, no ids"),
        pytest.param([("a", ONE)], [("a", ONE), ("b", TWO)], [F1, F2], id="one more"),
        pytest.param([("a", ONE)], [("b", ONE), ("a", ONE)], [F1, F1], id="an equal one more"),
        pytest.param([("a", ONE)], [("a", "{}")], [F1], id="placeholder"),
        pytest.param([("a", ONE)] * 2, [("a", ONE)], [F1], id="streamed twice"),
        pytest.param([("a", ONE), ("b", TWO)], [("b", TWO)], [F1, F2], id="only the last"),
        pytest.param([("a", ONE), ("b", ONE)], [("c", TWO)], FAILS, id="which one"),
    ],
)
def test_chat_final_list_of_calls_wins(streamed, listed, expected):
    last = chunk("tool_calls")
    calls = [{"id": id, "function": {"name": "f", "arguments": text}} for id, text in listed]
    last["choices"][0]["message"] = {"tool_calls": calls}
    frames = [part(text, "f", id, index) for index, (id, text) in enumerate(streamed)]
    assert chat(*frames, last) == expected


def test_chat_call_in_the_older_form_is_read():
    functions = [{"name": "f", "arguments": ""}, {"arguments": '{"n":'}, {"arguments": "1}"}]
    frames = [chunk(function_call=function) for function in functions]
    assert chat(*frames, finish="function_call") == [F1]


@pytest.mark.parametrize("closing_usage", [False, True])
@pytest.mark.parametrize(("text", "expected"), [("", "provider_truncated"), ("{}", [("f", {})])])
def test_chat_heading_with_no_reason_after_it_is_cut(closing_usage, text, expected):
    frames = [part(text, "f", "a")]
    if closing_usage:
        frames.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 4}})
    else:
        del frames[0]["choices"][0]["finish_reason"]
    assert calls_of(decode(CHAT, sse(*frames, DONE))) == expected
