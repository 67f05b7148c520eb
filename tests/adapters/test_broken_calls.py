"""A call that the model writes badly costs one step, in every dialect, and never runs."""

import contextlib
import json

import httpx
import pytest

import spectre
from spectre.compat import openai_client
from spectre.testing import ScriptedProvider
from tests.adapters.anthropic import test_decoding as anthropic
from tests.adapters.bedrock import test_decoding as bedrock
from tests.adapters.gemini import test_decoding as gemini
from tests.adapters.ollama import test_decoding as ollama
from tests.adapters.openai_chat.test_decoding import DONE, chunk
from tests.adapters.openai_responses import test_decoding as responses
from tests.support.clouds import offline  # noqa: F401
from tests.support.recordings import sse
from tests.support.responses import ending

GOOD, BROKEN = '{"berth": "B4"}', '{"berth" "B4"}'


def in_chat(*texts, name="f", finish="tool_calls"):
    calls = [
        {"index": n, "id": f"c{n}", "function": {"name": name, "arguments": text}}
        for n, text in enumerate(texts)
    ]
    return sse(chunk(finish, tool_calls=calls), DONE)


def in_anthropic(text):
    opening = anthropic.block(0, "tool_use", id="c", name="f")
    piece = anthropic.delta(0, "input_json", partial_json=text)
    return sse(anthropic.start(), opening, piece, anthropic.ending("tool_use"), anthropic.STOP)


def in_bedrock(text, reason="tool_use"):
    start = {"contentBlockIndex": 0, "start": {"toolUse": {"toolUseId": "c", "name": "f"}}}
    piece = {"contentBlockIndex": 0, "delta": {"toolUse": {"input": text}}}
    call = [("contentBlockStart", start), ("contentBlockDelta", piece)] if text else []
    return bedrock.stream([*call, ("messageStop", {"stopReason": reason}), bedrock.FULL[-1]])


CALLING = {
    "openai-chat": in_chat,
    "openai-responses": lambda text: sse(responses.CREATED, ending(responses.call("c", text))),
    "anthropic": in_anthropic,
    "bedrock": in_bedrock,
    "gemini": lambda text: sse(
        gemini.chunk({"functionCall": {"name": "f", "args": text}}, finish="STOP")
    ),
    "ollama": lambda text: ollama.ndjson(
        ollama.line(tool_calls=[ollama.call("f", text)]), ollama.done()
    ),
}
ANSWERS = {
    "openai-chat": sse(chunk("stop", content="Done."), DONE),
    "openai-responses": sse(responses.CREATED, responses.text("Done."), ending()),
    "anthropic": sse(
        anthropic.start(), anthropic.text("Done."), anthropic.ending(), anthropic.STOP
    ),
    "bedrock": bedrock.stream([("contentBlockDelta", {"delta": {"text": "Done."}})])
    + in_bedrock("", "end_turn"),
    "gemini": sse(gemini.chunk("Done.", finish="STOP")),
    "ollama": ollama.ndjson(ollama.line("Done."), ollama.done()),
}
GROQ = {"error": {"message": "it lacks berth", "code": "tool_use_failed", "status_code": 400}}


class Lab:
    """A provider that gives these replies in turn, and then a plain answer."""

    def __init__(self, api, *replies):
        self.api, self.replies, self.sent, self.booked = api, list(replies), [], []

        def f(berth: str) -> str:
            self.booked.append(berth)
            return "Booked."

        self.tool = f

    def reply(self, request):
        self.sent.append(request.content.decode())
        reply = self.replies.pop(0) if self.replies else ANSWERS[self.api]
        if isinstance(reply, dict):
            return httpx.Response(400, json=reply)
        return httpx.Response(200, content=reply)

    @contextlib.asynccontextmanager
    async def user(self, **options):
        wire = {"region": "us-east-1"} if self.api == "bedrock" else {}
        url = "http://127.0.0.1:9"
        lab = spectre.Provider("lab", api=self.api, base_url=url, api_key="key-1", wire=wire)
        async with (
            httpx.AsyncClient(transport=httpx.MockTransport(self.reply)) as client,
            spectre.open_runtime(
                providers=[lab], http_client=client, tools=[self.tool], **options
            ) as runtime,
        ):
            yield runtime.instance()

    async def outcome(self, prompt="Go.", **options):
        async with self.user() as user:
            try:
                return await user.generate(prompt, model="lab/m", **{"tools": ["f"], **options})
            except spectre.SpectreError as error:
                return error


@pytest.mark.parametrize("api", CALLING)
async def test_broken_arguments_go_back_to_the_model_in_a_history_that_any_dialect_takes(api):
    lab = Lab(api, CALLING[api](BROKEN), CALLING[api](GOOD))
    result = await lab.outcome()
    (call,), (told,) = result.messages[0].content, result.messages[1].content
    assert (result.text, lab.booked, len(result.attempts)) == ("Done.", ["B4"], 3)
    assert (call.name, call.arguments, call.broken) == ("f", {}, BROKEN)
    assert (told.call_id, told.is_error, BROKEN in told.content[0].text) == (call.id, True, True)

    saved = json.loads(json.dumps([turn.to_dict() for turn in result.messages]))
    history = [{"role": "user", "content": "Go."}, *saved, {"role": "user", "content": "More."}]
    for other in map(Lab, CALLING):
        assert (await other.outcome(history)).text == "Done."
        # It is only quoted in the result, and is never sent as arguments.
        assert other.sent[0].count(json.dumps(BROKEN)[1:-1]) == 1


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("openai-chat", sse(chunk(reasoning="Hm."), GROQ)),
        ("openai-chat", GROQ),
        ("openai-chat", in_chat(GOOD, name="")),
        ("openai-chat", sse(chunk("malformed_function_call"), DONE)),
        ("gemini", sse(gemini.chunk(finish="MALFORMED_FUNCTION_CALL"))),
        ("gemini", sse(gemini.chunk(finish="UNEXPECTED_TOOL_CALL"))),
        ("bedrock", in_bedrock("", "malformed_tool_use")),
        ("bedrock", in_bedrock('{"berth": "A1"}', "malformed_tool_use")),
        ("bedrock", {"message": "Model produced invalid sequence as part of ToolUse."}),
        ("ollama", ollama.ndjson({"error": "error parsing tool call: raw='{a}', err=invalid"})),
    ],
    ids=range(10),
)
async def test_a_call_that_the_provider_finds_malformed_goes_back_to_the_model(api, reply):
    lab = Lab(api, reply, CALLING[api](GOOD))
    result = await lab.outcome()
    assert (result.text, lab.booked) == ("Done.", ["B4"])
    assert "This call was malformed" in lab.sent[1]
    assert ("it lacks berth" in lab.sent[1]) == ("it lacks berth" in str(reply))
    assert isinstance(await Lab(api, reply).outcome(tools=[]), spectre.SpectreError)


async def test_a_model_that_never_gets_it_right_ends_at_max_steps():
    lab = Lab("openai-chat", *[in_chat(BROKEN)] * 9)
    assert ((await lab.outcome(max_steps=3)).code, len(lab.sent)) == ("too_many_steps", 3)


async def test_a_whole_call_beside_a_broken_one_runs_unless_the_answer_was_cut():
    whole = Lab("openai-chat", in_chat(GOOD, '{"berth": "A'))
    assert ((await whole.outcome()).text, whole.booked) == ("Done.", ["B4"])
    cut = Lab("openai-chat", in_chat(GOOD, '{"berth": "A', finish="length"))
    assert ((await cut.outcome()).code, cut.booked, len(cut.sent)) == ("invalid_tool_call", [], 1)


async def test_a_caller_is_never_handed_a_broken_call():
    theirs = spectre.Tool("purge")
    alone = await Lab("openai-chat", in_chat(BROKEN, name="purge")).outcome(tools=[theirs])
    assert alone.code == "invalid_tool_call"
    lab = Lab("openai-chat", in_chat(BROKEN, name="purge"), in_chat(GOOD, name="purge"))
    result = await lab.outcome(tools=[theirs, "f"])
    assert [(call.name, call.arguments) for call in result.tool_calls] == [
        ("purge", {"berth": "B4"})
    ]

    script = ScriptedProvider(spectre.ToolCall("1", "purge", broken=BROKEN))
    async with spectre.open_runtime(providers=[script]) as runtime:
        with pytest.raises(spectre.SpectreError) as caught:
            await runtime.instance().generate("Go.", model="test/m", tools=[theirs])
    assert caught.value.code == "invalid_tool_call"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_openai_client_passes_broken_arguments_on_and_takes_them_back(stream, tmp_path):
    lab = Lab("openai-chat", in_chat(BROKEN))
    asked = {"model": "lab/m", "tools": [{"type": "function", "function": {"name": "f"}}]}
    turns = [{"role": "user", "content": "Go."}]
    async with lab.user(store=tmp_path / "runs.db") as user:
        create = openai_client(user).chat.completions.create
        for _ in range(2):  # The second answer is the stored one.
            headers = {"idempotency-key": "first"}
            reply = await create(messages=turns, stream=stream, extra_headers=headers, **asked)
            if stream:
                (call,) = [c async for one in reply for c in one.choices[0].delta.tool_calls or ()]
            else:
                (call,) = reply.choices[0].message.tool_calls
            assert call.function.arguments == BROKEN
        turns.append({"role": "assistant", "tool_calls": [call.to_dict()]})
        turns.append({"role": "tool", "tool_call_id": call.id, "content": "That is not JSON."})
        assert (await create(messages=turns, **asked)).choices[0].message.content == "Done."
    assert json.loads(lab.sent[1])["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize(
    ("options", "booked", "told"),
    [
        ({"tool_choice": "none"}, [], "No tool may be called"),
        ({"tool_choice": "other"}, [], "Only other may be called"),
        ({"parallel_tool_calls": False}, ["B4", "B4"], "one call at a time"),
    ],
)
async def test_a_call_that_the_request_forbids_is_not_run_at_any_step(options, booked, told):
    lab = Lab("openai-chat", *[in_chat(GOOD, '{"berth": "A1"}')] * 2)
    result = await lab.outcome(tools=["f", spectre.Tool("other")], **options)
    assert (result.text, lab.booked, told in lab.sent[1]) == ("Done.", booked, True)


async def test_a_forced_tool_stays_forced_until_it_is_called_properly():
    lab = Lab("openai-chat", in_chat(BROKEN), in_chat(GOOD))
    await lab.outcome(tool_choice="required")
    choices = [json.loads(body)["tool_choice"] for body in lab.sent]
    assert choices == ["required", "required", "auto"]
