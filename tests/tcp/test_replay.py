"""What a provider wants back of its own turn, between the steps of a Run and after it."""

import contextlib
import json

import attrs
import pytest

import spectre
from spectre import Markup, Message, Reasoning, Text, ToolCall
from tests.support.fake import collect, text_of
from tests.support.recordings import sse
from tests.support.responses import ending, event, message
from tests.support.server import serve


async def tide(port: str) -> str:
    """The tide at a port."""
    return f"high at {port}"


class Redact:
    def sanitize(self, text):
        return text.replace("secret ", "")


@contextlib.asynccontextmanager
async def open_user(name, *bodies, api=None, store=None):
    """The server sends these bodies in turn, and then the last one again and again."""
    sent = []

    async def handler(request, reply):
        sent.append(request.json)
        await reply.send(bodies[min(len(sent), len(bodies)) - 1])

    async with serve(handler) as server:
        provider = spectre.Provider(name, api=api, base_url=server.url, api_key="key")
        other = spectre.Provider("other", api="openai-chat", base_url=server.url)
        async with spectre.open_runtime(
            providers=[provider, other], tools=[tide], extensions={"redact": Redact()}, store=store
        ) as runtime:
            yield runtime.instance("user"), sent


def thinking(n):
    return {"type": "thinking", "thinking": f"Thought {n}.", "signature": f"sig{n}"}


def words(text):
    return {"type": "text", "text": text}


def use(id, name="tide"):
    return {"type": "tool_use", "id": id, "name": name, "input": {"port": id}}


def claude(*blocks, reason="end_turn"):
    """Text comes in UTF-16 code units, so that each surrogate pair is split."""
    frames = [{"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 5}}}]
    for index, block in enumerate(blocks):
        units = block.get("text", "").encode("utf-16-le")
        start = words("") if units else block
        frames.append({"type": "content_block_start", "index": index, "content_block": start})
        for at in range(0, len(units), 2):
            delta = {"type": "text_delta", "text": chr(units[at] | units[at + 1] << 8)}
            frames.append({"type": "content_block_delta", "index": index, "delta": delta})
        frames.append({"type": "content_block_stop", "index": index})
    last = {"type": "message_delta", "delta": {"stop_reason": reason}}
    return sse(*frames, last, {"type": "message_stop"})


def sealed(n):
    return {"type": "reasoning", "id": f"rs{n}", "summary": [], "encrypted_content": f"sealed{n}"}


def said(text, phase):
    return {"type": "message", "role": "assistant", "content": text, "phase": phase}


def function_call(id):
    arguments = f'{{"port":"{id}"}}'
    return {"type": "function_call", "call_id": id, "name": "tide", "arguments": arguments}


def response(*items, streamed=True):
    """`items` are as a request holds them."""
    frames, output = [event("created", response={"id": "resp"})], []
    for index, item in enumerate(items):
        if text := item.get("content"):
            item = message(text, id=f"msg{index}", phase=item["phase"])
        output.append(item)
        if streamed:
            opening = item | {"content": []} if text else item
            frames.append(event("output_item.added", output_index=index, item=opening))
            frames += [event("output_text.delta", output_index=index, delta=c) for c in text or ""]
            frames.append(event("output_item.done", output_index=index, item=item))
    return sse(*frames, ending(*output))


def gemini(*parts):
    return sse({"candidates": [{"content": {"parts": list(parts)}, "finishReason": "STOP"}]})


def chat(*deltas):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    return sse(*({"id": "c", "choices": [choice]} for choice in choices), b"[DONE]")


BLOCKS = [
    thinking(1),
    words("First 🌊."),
    use("a"),
    {"type": "redacted_thinking", "data": "hidden"},
    thinking(2),
    words("Then é."),
    use("b"),
]
ITEMS = [
    sealed(1),
    said("First 🌊.", "commentary"),
    function_call("a"),
    sealed(2),
    said("Then é.", "commentary"),
    function_call("b"),
]
PARTS = [
    {"text": "Thought.", "thought": True},
    {"functionCall": {"id": "a", "name": "tide", "args": {"port": "a"}}, "thoughtSignature": "sig"},
    {"functionCall": {"id": "b", "name": "tide", "args": {"port": "b"}}},
]
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port":"a"}'}}
DETAILS = [
    {"type": "reasoning.text", "format": "f", "index": 0, "text": "Thought.", "signature": "sig"},
    {"type": "reasoning.encrypted", "format": "f", "index": 1, "id": "a", "data": "sealed"},
]
CHAT_TURN = {"role": "assistant", "content": None, "tool_calls": [CALL]}
CALLING = {"tool_calls": [CALL | {"index": 0}]}


@attrs.frozen
class Case:
    """`turn` is what must follow the prompt in the body's `field`, once `asking` has been sent."""

    provider: str
    asking: bytes
    answering: bytes
    field: str
    turn: list
    api: str | None = None


CASES = {
    "anthropic": Case(
        "anthropic",
        claude(*BLOCKS, reason="tool_use"),
        claude(words("High.")),
        "messages",
        [{"role": "assistant", "content": BLOCKS}],
    ),
    **{
        f"responses, {how}": Case(
            "lab",
            response(*ITEMS, streamed=how == "streamed"),
            response(said("High.", "final_answer")),
            "input",
            ITEMS,
            api="openai-responses",
        )
        for how in ("streamed", "listed only")
    },
    "gemini": Case(
        "gemini",
        gemini(*PARTS),
        gemini({"text": "High."}),
        "contents",
        [{"role": "model", "parts": PARTS}],
    ),
    "deepseek": Case(
        "deepseek",
        chat({"reasoning_content": "Thou"}, {"reasoning_content": "ght."}, CALLING),
        chat({"content": "High."}),
        "messages",
        [CHAT_TURN | {"reasoning_content": "Thought."}],
    ),
    "openrouter": Case(
        "openrouter",
        chat(*({"reasoning_details": [detail]} for detail in DETAILS), CALLING),
        chat({"content": "High."}),
        "messages",
        [CHAT_TURN | {"reasoning_details": DETAILS}],
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def saved(turns):
    return json.loads(json.dumps([turn.to_dict() for turn in turns]))


@every_case
async def test_a_turn_is_replayed_between_steps_and_from_the_store(case, tmp_path):
    store, options = tmp_path / "runs.db", {"model": f"{case.provider}/m"}
    options["tools"] = [tide]
    bodies = case.asking, case.answering
    async with open_user(case.provider, *bodies, api=case.api, store=store) as (user, sent):
        result = await user.generate("Tide?", run_id="r", **options)
    assert result.text == "High."
    step = sent[1][case.field]
    assert step[1 : 1 + len(case.turn)] == case.turn

    async with open_user(case.provider, case.answering, api=case.api, store=store) as (user, sent):
        stored = await user.run("r").result()
        history = [Message("user", "Tide?"), *stored.messages, Message("user", "Sure?")]
        await user.generate(saved(history), **options)
    assert stored.messages == result.messages
    assert sent[0][case.field][: len(step)] == step


@every_case
async def test_a_turn_whose_calls_the_caller_runs_is_replayed(case, tmp_path):
    store = tmp_path / "runs.db"
    options = {"model": f"{case.provider}/m", "tools": [spectre.Tool("tide")]}
    async with open_user(case.provider, case.asking, api=case.api, store=store) as (user, _):
        result = await user.generate("Tide?", run_id="r", **options)
    async with open_user(case.provider, case.answering, api=case.api, store=store) as (user, sent):
        stored = await user.run("r").result()
        answers = Message("tool", [spectre.ToolResult(c.id, "high") for c in stored.tool_calls])
        await user.generate(saved([Message("user", "Tide?"), stored.message, answers]), **options)
    assert (stored.messages, stored.message.text) == ((result.message,), result.text)
    assert sent[0][case.field][1 : 1 + len(case.turn)] == case.turn


async def test_calls_keep_their_places_when_their_ids_are_replaced():
    asking = claude(*BLOCKS, reason="tool_use")
    async with open_user("anthropic", asking, asking, claude(words("High."))) as (user, sent):
        await user.generate("Tide?", model="anthropic/m", tools=[tide])
    first, second = (turn["content"] for turn in sent[2]["messages"][1::2])
    assert [block | {"id": 0} for block in second] == [block | {"id": 0} for block in first]
    assert len({block["id"] for block in first + second if "id" in block}) == 4


async def test_a_turn_that_is_handed_back_keeps_the_calls_that_were_run():
    asking = claude(thinking(1), use("a"), thinking(2), use("b", "ask"), reason="tool_use")
    async with open_user("anthropic", asking) as (user, _):
        tools = [tide, spectre.Tool("ask")]
        result = await user.generate("Tide?", model="anthropic/m", tools=tools)
    assert [call.id for call in result.tool_calls] == ["b"]
    assert list(map(type, result.message.content)) == [Reasoning, ToolCall] * 2


@pytest.mark.parametrize(
    ("sanitizer", "texts", "kept"),
    [
        (None, [" <think>Two.</think>One. ", "Two secret ends.\n"], [" One. ", "Two ends.\n"]),
        (None, ["A secret one.", "Two."], ["A one.", "Two."]),
        (None, ["<think>Hm.</think>", "Two."], [None, "Two."]),
        (None, ["One.\n", "<think>Hm.</think>"], ["One.\n", None]),
        (Markup(), [" <think>Two.</think>One. ", "Two <al>x</al>ends.\n"], ["One. ", "Two ends."]),
        (Markup(), ["One <al>private", " too</al>two."], [None, "One two."]),
    ],
)
async def test_a_message_holds_just_the_sanitized_text(sanitizer, texts, kept):
    body = claude(words(texts[0]), thinking(1), words(texts[1]), use("a"), reason="tool_use")
    async with open_user("anthropic", body) as (user, _):
        result = await user.generate(
            "Tide?", model="anthropic/m", extensions="redact", sanitizer=sanitizer
        )
    before, after = ([Text(text)] if text else [] for text in kept)
    assert result.message.content == (*before, *result.traces, *after, *result.tool_calls)
    assert result.message.text == result.text


async def test_thinking_that_ends_a_cut_answer_is_not_replayed():
    body = claude(thinking(1), words("So"), thinking(2), reason="max_tokens")
    async with open_user("anthropic", body) as (user, sent):
        cut = await user.generate("Tide?", model="anthropic/m", max_output_tokens=9)
        history = [Message("user", "Tide?"), cut.message, Message("user", "Go on")]
        result = await user.generate(history, model="anthropic/m", max_output_tokens=9)
    assert sent[1]["messages"][1]["content"] == [thinking(1), words("So")]
    assert dropped(result.report) == ["messages[1].content[2]"]


def dropped(report):
    inner = [field for decision in report for field in dropped(decision.components)]
    return inner or [decision.field for decision in report if decision.disposition == "dropped"]


@pytest.mark.parametrize("streamed", [True, False])
async def test_commentary_is_kept_apart_from_the_answer(streamed):
    items = [sealed(1), said("Looking.", "commentary"), said("High.", "final_answer")]
    bodies = [response(*items, streamed=streamed)] * 3
    async with open_user("lab", *bodies, chat(), api="openai-responses") as (user, sent):
        events = await collect(await user.stream("Tide?", model="lab/m"))
        result = events[-1].result
        history = saved([Message("user", "Tide?"), result.message, Message("user", "Sure?")])
        again = await user.generate(history, model="lab/m")
        await user.generate([history[0], *items[1:], history[2]], model="lab/m")
        moved = await user.generate(history, model="other/m")
    assert text_of(events) == result.text == "Looking.\n\nHigh."
    assert result.message.content[1:] == (
        Text("Looking.\n\n", phase="commentary"),
        Text("High.", phase="final_answer"),
    )
    assert (sent[1]["input"][1:-1], dropped(again.report)) == (items, [])
    assert sent[2]["input"][1:-1] == items[1:]
    assert sent[3]["messages"][1] == {"role": "assistant", "content": result.text}
    assert dropped(moved.report) == [
        f"messages[1].content[{place}" for place in ("0]", "1].phase", "2].phase")
    ]


async def test_commentary_is_replayed_though_structured_output_leaves_it_out():
    bodies = response(*ITEMS), response(said("Done.", "commentary"), said("{}", "final_answer"))
    async with open_user("lab", *bodies, api="openai-responses") as (user, sent):
        options = {"tools": [tide], "output_schema": {"type": "object"}}
        result = await user.generate("Tide?", model="lab/m", **options)
    assert (result.text, sent[1]["input"][1:-2]) == ("{}", ITEMS)
