"""Whatever history is given, what is sent is one that providers take, with its words unchanged."""

import json
import re

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spectre
from spectre import Image, Message, Reasoning, Text, Tool, ToolCall, ToolResult
from spectre._request.mending import Placed, mended
from tests.support.explaining import APIS, explain, lab, lines
from tests.support.recordings import sse

EVERY_API = pytest.mark.parametrize("api", [*APIS, "bedrock", "sglang"])
PICTURE = Image(data=b"x", media_type="image/png")
ASK = Message("user", "Tide?")


async def sent(api, history):
    wire = {"region": "us-east-1"} if api == "bedrock" else {}
    found = await explain("lab/m", history, lab(api, wire=wire))
    assert found.error is None
    return found


def calling(*ids):
    return Message("assistant", [ToolCall(id, "tide") for id in ids])


def answering(*ids):
    return Message("tool", [ToolResult(id, f"At {id}.") for id in ids])


def outline(found):
    return [(turn["role"], turn["content"]) for turn in found.body["messages"]]


@EVERY_API
async def test_text_parts_never_run_together(api):
    history = [
        Message("system", ["s1", "", "s2"]),
        Message("user", ["u1", "u2", PICTURE, "u3"]),
        Message("assistant", ["a1", "a2", ToolCall("c", "tide"), "a3"]),
        Message("tool", ToolResult("c", ["t1", "t2", PICTURE, "t3"])),
    ]
    body = json.dumps((await sent(api, history)).body)
    for first, second in ("s1", "s2"), ("u1", "u2"), ("u2", "u3"), ("a1", "a2"), ("a2", "a3"):
        assert second in body
        assert first + second not in body
    assert "t1\\nt2\\nt3" in body or all(f'"{text}"' in body for text in ("t1", "\\nt2", "\\nt3"))


async def test_texts_that_are_already_apart_are_left_alone():
    found = await sent("openai-chat", [Message("user", ["Add ", "12", "\n34"])])
    assert outline(found) == [("user", "Add 12\n34")]


async def test_an_answer_that_came_in_parts_goes_back_as_it_came():
    answer = Message("assistant", ["One", ToolCall("c", "tide"), "Two"])
    found = await sent("anthropic", [ASK, answer, answering("c")])
    assert [block.get("text") for block in outline(found)[1][1]] == ["One", None, "Two"]
    phased = Message("assistant", [Text("One", phase="commentary"), Text("Two", phase="final")])
    found = await sent("openai-responses", [ASK, phased, ASK])
    assert [item["content"] for item in found.body["input"][1:3]] == ["One", "Two"]


@EVERY_API
@pytest.mark.parametrize("content", [[], " ", Reasoning(text="Hm.", source="*")])
async def test_an_empty_answer_is_left_out(api, content):
    found = await sent(api, [ASK, Message("assistant", content), Message("user", "Well?")])
    assert lines(found) == ["messages[1]"]
    assert found.body == (await sent(api, [Message("user", ["Tide?", "Well?"])])).body


@EVERY_API
async def test_a_result_without_its_call_is_sent_as_text(api):
    found = await sent(api, [answering("a"), Message("assistant", "Yes."), ASK])
    assert lines(found) == ["messages[0].content[0].call_id"]
    as_text = Message("user", ["Returned by tool call a:\n", "At a."])
    assert found.body == (await sent(api, [as_text, Message("assistant", "Yes."), ASK])).body


async def test_a_call_without_a_result_gets_one_that_says_so():
    found = await sent("openai-chat", [ASK, calling("a", "b"), answering("b"), ASK])
    assert lines(found) == ["messages[1].content[0].result"]
    assert outline(found)[2:] == [
        ("tool", "At b."),
        ("tool", "Error: No result was recorded for this call."),
        ("user", "Tide?"),
    ]


async def test_a_late_result_is_moved_and_the_report_keeps_the_callers_paths():
    late = [ASK, calling("a"), Message("user", "Hurry.", name="a b"), answering("a")]
    found = await sent("openai-chat", late)
    assert outline(found)[2:] == [("tool", "At a."), ("user", "Hurry.")]
    assert lines(found) == ["messages[2].name", "messages[3].content[0].position"]


IDS = st.lists(st.sampled_from("abc"), max_size=3)
TURNS = st.just(ASK) | st.just(Message("assistant", "Yes.")) | IDS.map(lambda ids: calling(*ids))
TURNS |= IDS.filter(bool).map(lambda ids: answering(*ids))


def mend(history):
    decisions = []
    placed = [Placed(turn, f"messages[{n}]") for n, turn in enumerate(history)]
    return [one.message for one in mended(placed, decisions, prefill=False)], decisions


@given(st.lists(TURNS, max_size=8))
def test_any_history_comes_out_paired_and_then_needs_no_mending(turns):
    history, _ = mend([ASK, *turns])
    awaited = []
    for turn in history:
        if turn.role == "tool":
            for result in turn.content:
                awaited.remove(result.call_id)
        else:
            assert turn.content
            assert not awaited
            awaited = [part.id for part in turn.content if isinstance(part, ToolCall)]
    assert not awaited
    assert mend(history) == (history, [])
    given_results = sum(len(turn.content) for turn in turns if turn.role == "tool")
    assert json.dumps([turn.to_dict() for turn in history]).count("At ") == given_results


@pytest.mark.parametrize("api", [*APIS, "bedrock"])
async def test_names_that_providers_refuse_are_replaced_in_tools_and_in_the_history(api):
    names = ["diary.list", "diary/list", "diary_list", "7up", "n" * 65]
    history = [ASK, Message("assistant", ToolCall("a", "made up!")), answering("a")]
    provider = lab(api, wire={"region": "us-east-1"} if api == "bedrock" else {})
    found = await explain("lab/m", history, provider, tools=list(map(Tool, names)))
    written = re.findall(r'"name": "([^"]*)"', json.dumps(found.body))
    assert len(set(written)) == len(names) + 1
    assert "diary_list" in written
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name) for name in written)


async def test_a_renamed_tool_is_chosen_and_called_under_its_own_name():
    def answer(request):
        name = json.loads(request.content)["tool_choice"]["function"]["name"]
        assert name == "diary_list"
        call = {"index": 0, "id": "a", "function": {"name": name, "arguments": "{}"}}
        choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
        return httpx.Response(200, content=sse({"choices": [choice]}, b"[DONE]"))

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client,
        spectre.open_runtime(providers=[lab()], http_client=client) as runtime,
    ):
        result = await runtime.instance().generate(
            "Today?", model="lab/m", tools=[Tool("diary.list")], tool_choice="diary.list"
        )
    assert [call.name for call in result.tool_calls] == ["diary.list"]


async def test_a_renamed_tools_sound_call_keeps_its_name_beside_a_broken_call():
    def tide() -> str:
        return "six"

    def answer(request):
        functions = [
            {"name": "diary_list", "arguments": "{}"},
            {"name": "tide", "arguments": "{,}"},
        ]
        calls = [{"index": n, "id": f"c{n}", "function": one} for n, one in enumerate(functions)]
        choice = {"delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}
        return httpx.Response(200, content=sse({"choices": [choice]}, b"[DONE]"))

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client,
        spectre.open_runtime(providers=[lab()], http_client=client, tools=[tide]) as runtime,
    ):
        tools = [Tool("diary.list"), tide]
        result = await runtime.instance().generate("Today?", model="lab/m", tools=tools)
    assert [call.name for call in result.tool_calls] == ["diary.list"]
