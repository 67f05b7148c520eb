"""What the SDK asks for reaches the provider, and what comes back fits the SDK's own types."""

import base64
import json
import struct
import sys
from decimal import Decimal

import openai
import pydantic
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import spectre
import spectre.sync
from spectre import Finish, Reasoning, ToolCall, Usage
from spectre.compat import openai_client
from spectre.testing import Refusal, ScriptedProvider
from tests.cli.test_ask import serving
from tests.compat.conftest import ASK, done, entered, on_every_face, read, text_of
from tests.support.chat import answer
from tests.support.recordings import sse

USED = Usage(input_tokens=9, output_tokens=4, cache_read_tokens=3, reasoning_tokens=1)
PRICED = [spectre.Model("m", prices=spectre.Prices(input="1", output="10"))]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CALLS = [ToolCall("c1", "weather", {"city": "Tromsø"}), ToolCall("c2", "weather", {"city": "Rome"})]


class Place(pydantic.BaseModel):
    city: str


def strictly(kind, reply):
    """The SDK builds its objects without checking them."""
    return kind.model_validate(reply.to_dict())


def sent_for(parameters, **options):
    """The request that reaches the provider."""
    script = ScriptedProvider('{"city": "Oslo"}')
    with spectre.sync.open_runtime(providers=[script]) as runtime:
        openai_client(runtime.instance(), **options).chat.completions.create(**ASK | parameters)
    return script.requests[0]


@on_every_face
async def test_a_completion_is_a_run_of_the_key_with_its_usage_and_cost(opened):
    async with opened(ScriptedProvider(["Hel", "lo", USED], models=PRICED)) as bridge:
        client = bridge.client()
        blocking = isinstance(bridge.user, spectre.sync.Instance)
        assert type(client) is (openai.OpenAI if blocking else openai.AsyncOpenAI)
        reply = await bridge.create(client)
        result = await done(bridge.user.run(reply.id).result())
    [choice], usage = strictly(ChatCompletion, reply).choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == ("Hello", "stop")
    assert (reply.model, reply._request_id) == ("test/m", result.run_id)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (9, 4, 13)
    assert usage.prompt_tokens_details.cached_tokens == 3
    assert usage.completion_tokens_details.reasoning_tokens == 1
    assert Decimal(reply.spectre["usage"]["cost"]) == result.usage.cost == Decimal("0.000049")


@pytest.mark.parametrize("include_usage", [True, False])
@on_every_face
async def test_a_stream_has_each_delta_then_the_finish_then_any_usage(opened, include_usage):
    script = ScriptedProvider([Reasoning(text="Hm."), 'Hel"', "lo\u2028ø", USED, Finish.LENGTH])
    async with opened(script) as bridge:
        options = {"include_usage": include_usage}
        stream = await bridge.create(stream=True, stream_options=options, max_tokens=4)
        chunks = [strictly(ChatCompletionChunk, chunk) for chunk in await read(stream)]
        assert await bridge.states() == ["completed"]
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.total_tokens) == ([], 13)
    assert [chunk.choices[0].delta.to_dict() for chunk in chunks] == [
        {"role": "assistant", "reasoning_content": "Hm."},
        {"content": 'Hel"'},
        {"content": "lo\u2028ø"},
        {},
    ]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "length"]
    assert len({(chunk.id, chunk.model, chunk.usage) for chunk in chunks}) == 1


async def final(bridge, stream, **parameters):
    """By the SDK's own helpers, which put the chunks together and parse."""
    completions = bridge.client().chat.completions
    if not stream:
        return (await done(completions.parse(**ASK | parameters))).choices[0]
    async with entered(completions.stream(**ASK | parameters)) as events:
        return (await done(events.get_final_completion())).choices[0]


@pytest.mark.parametrize("stream", [True, False])
@on_every_face
async def test_a_tool_turn_goes_back_as_the_sdk_gave_it(opened, stream):
    script, tools = ScriptedProvider(CALLS, "Cold."), [openai.pydantic_function_tool(Place)]
    tools[0]["function"]["name"] = "weather"
    async with opened(script) as bridge:
        choice = await final(bridge, stream, tools=tools)
        calls = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert [call.function.parsed_arguments.city for call in calls] == ["Tromsø", "Rome"]
        results = [{"role": "tool", "tool_call_id": one.id, "content": "3"} for one in calls]
        history = [*ASK["messages"], choice.message, *results]
        assert await bridge.whole(stream=stream, messages=history, tools=tools) == "Cold."
    _, asked, *answers = script.requests[1].messages
    assert list(asked.content) == CALLS
    assert [turn.content[0].call_id for turn in answers] == ["c1", "c2"]
    assert script.requests[0].tools[0].strict


@pytest.mark.parametrize("stream", [True, False])
@on_every_face
async def test_parse_gives_the_type_or_raises(opened, stream):
    script = ScriptedProvider(['{"city":', ' "Oslo"}'], '{"town": "Oslo"}')
    async with opened(script) as bridge:
        choice = await final(bridge, stream, response_format=Place)
        with pytest.raises(openai.APIError) as raised:
            await final(bridge, stream, response_format=Place)
    assert choice.message.parsed == Place(city="Oslo")
    assert script.requests[0].output_schema["required"] == ["city"]
    assert raised.value.code == "invalid_output"
    assert type(raised.value) is (openai.APIError if stream else openai.UnprocessableEntityError)


async def claude(request, reply):
    """Thinks, with a signature, and calls a tool."""
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "proof"}
    call = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    frames = [{"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 5}}}]
    for index, block in enumerate([thought, call]):
        frames.append({"type": "content_block_start", "index": index, "content_block": block})
        frames.append({"type": "content_block_stop", "index": index})
    stop = {"delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 7}}
    await reply.send(sse(*frames, {"type": "message_delta", **stop}, {"type": "message_stop"}))


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("stream", [True, False])
@on_every_face
async def test_signed_reasoning_returns_to_its_provider_unless_edited(opened, stream, edited):
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    with serving(claude) as server:
        async with opened(spectre.Provider("test", api="anthropic", base_url=server.url)) as bridge:
            message = (await final(bridge, stream, tools=tools)).message
            assert message.reasoning_content == "Hm."
            if edited:
                message.content = "Mine."
            result = {"role": "tool", "tool_call_id": "c1", "content": "3"}
            await bridge.create(messages=[*ASK["messages"], message, result], tools=tools)
    first, call = server.requests[1].json["messages"][1]["content"]
    assert call["input"] == {"city": "Oslo"}
    signed = {"type": "thinking", "thinking": "Hm.", "signature": "proof"}
    assert first == ({"type": "text", "text": "Mine."} if edited else signed)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        *(
            ({name: value}, {name: value})
            for name, value in {
                "temperature": 0,
                "top_p": 0.5,
                "seed": 7,
                "reasoning_effort": "low",
                "verbosity": "low",
                "service_tier": "flex",
                "safety_identifier": "u1",
                "metadata": {"a": "b"},
            }.items()
        ),
        ({"max_tokens": 5}, {"max_output_tokens": 5}),
        ({"max_completion_tokens": 6, "max_tokens": 5}, {"max_output_tokens": 6}),
        ({"user": "u1"}, {"safety_identifier": "u1"}),
        ({"stop": "x"}, {"stop": ("x",)}),
        ({"extra_body": {"top_k": 3}}, {"top_k": 3}),
        ({"tools": [WEATHER], "parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        ({"tools": [WEATHER], "tool_choice": "required"}, {"tool_choice": "required"}),
        ({"tools": [WEATHER], "tool_choice": WEATHER}, {"tool_choice": "weather"}),
        ({"tools": [], "tool_choice": "auto"}, {"tools": (), "tool_choice": None}),
        ({"response_format": {"type": "text"}}, {"output_schema": None}),
        ({"response_format": {"type": "json_object"}}, {"output_schema": {"type": "object"}}),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "description": "Where.", "schema": CITY},
                }
            },
            {"output_schema": CITY | {"description": "Where."}},
        ),
        ({"n": 1, "store": False, "presence_penalty": 0.0, "seed": None}, {"seed": None}),
    ],
)
def test_each_parameter_reaches_the_provider(parameters, expected):
    request = sent_for(parameters)
    assert {name: getattr(request, name) for name in expected} == expected


@pytest.mark.parametrize("stream", [True, False])
@on_every_face
async def test_images_reach_the_provider(opened, stream):
    urls = ["data:image/png;base64,AQID", "https://pictures.example/a.png"]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    script = ScriptedProvider("Two pictures.")
    async with opened(script) as bridge:
        await bridge.whole(stream=stream, messages=[{"role": "user", "content": parts}])
    [turn] = script.requests[0].messages
    assert turn.content == (
        spectre.Image(data=b"\1\2\3", media_type="image/png", detail="low"),
        spectre.Image(url=urls[1], detail="low"),
    )


def test_the_clients_options_are_defaults():
    options = {"model": "test/other", "temperature": 1, "top_p": 0.1}
    request = sent_for({"temperature": 0}, **options)
    assert (request.model, request.temperature, request.top_p) == ("m", 0, 0.1)
    assert sent_for({"model": "gpt-4o"}, **options).model == "other"


@pytest.mark.parametrize("name", sorted(CompletionCreateParamsStreaming.__annotations__))
def test_no_parameter_of_the_sdk_is_ignored(name):
    """No parameter takes this value, so each has to be refused: as unknown, or as wrong."""
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as raised:
        sent_for({"extra_body": {name: [[-1.5]]}})
    ours = {"user": "safety_identifier", "tools": "tool"}.get(name, name)
    assert ("max_output_tokens" if name.startswith("max_") else ours) in raised.value.message


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"top_logprobs": 0}, "top_logprobs"),
        ({"store": True}, "store"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"extra_body": {"run_id": "mine"}}, "run_id"),
        ({"extra_query": {"api-version": "1"}}, "api-version"),
        ({"tools": [WEATHER], "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        ({"response_format": {"type": "json_object", "schema": CITY}}, "response_format.schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}, "x": 1}},
            "response_format.x",
        ),
    ],
)
@on_every_face
async def test_what_is_not_supported_is_refused_by_name(opened, parameters, name):
    script = ScriptedProvider("Never")
    async with opened(script) as bridge:
        with pytest.raises(openai.BadRequestError) as raised:
            await bridge.create(**parameters)
    assert (raised.value.code, raised.value.param, script.requests) == ("invalid_request", name, [])


@on_every_face
async def test_a_refused_field_can_be_written_by_the_client_as_its_error_says(opened):
    with serving(answer("Hello")) as server:
        lab = spectre.Provider("test", api="openai-chat", base_url=server.url)
        async with opened(lab) as bridge:
            with pytest.raises(openai.BadRequestError, match="json_set="):
                await bridge.create(frequency_penalty=0.5)
            await bridge.create(bridge.client(json_set={"frequency_penalty": 0.5}))
    assert [request.json["frequency_penalty"] for request in server.requests] == [0.5]


@on_every_face
async def test_another_endpoint_is_refused_by_name(opened):
    async with opened() as bridge:
        client = bridge.client()
        for name, call in {
            "POST /responses": lambda: client.responses.create(model="test/m", input="Hi"),
            "GET /models": client.models.list,
            "GET /chat/completions": client.chat.completions.list,
            "POST /files": lambda: client.files.create(file=b"x", purpose="batch"),
        }.items():
            with pytest.raises(openai.NotFoundError, match=name) as raised:
                await done(call())
            assert raised.value.code == "operation_unsupported"


@on_every_face
async def test_a_key_that_was_not_sent_is_reported(opened):
    async with opened(ScriptedProvider("Hello")) as bridge:
        reply = await bridge.create(messages=[{"role": "user", "content": "Hi", "mood": "glad"}])
    assert list(reply.spectre["dropped"]) == ["messages[0].mood"]


@on_every_face
async def test_a_route_chooses_the_model_and_the_reply_names_it(opened):
    down = ScriptedProvider(Refusal(503), Refusal(503), name="down")
    tiers = [spectre.Tier("all", ["down/m", "test/m"])]
    route = spectre.Route("chat", tiers, retry=spectre.Retry(max_attempts=1))
    async with opened(down, ScriptedProvider("One", "Two"), routes=[route]) as bridge:
        client = bridge.client(route="chat")
        reply = await bridge.create(client, model="gpt-4o")
        chunks = await read(await bridge.create(client, model="gpt-4o", stream=True))
    assert (reply.model, reply.choices[0].message.content) == ("test/m", "One")
    assert (chunks[-1].model, text_of(chunks)) == ("test/m", "Two")


@pytest.mark.parametrize("stream", [True, False])
@on_every_face
async def test_the_clients_own_tools_run_within_the_call(opened, stream):
    def clock() -> str:
        """The time."""
        return "noon"

    script = ScriptedProvider(ToolCall("c1", "clock"), "It is noon.")
    async with opened(script, tools=[clock]) as bridge:
        client = bridge.client(tools=[clock])
        assert await bridge.whole(client, stream=stream, tools=[WEATHER]) == "It is noon."
    assert [tool.name for tool in script.requests[0].tools] == ["clock", "weather"]


async def embedder(request, reply):
    texts = request.json["input"]
    data = [{"index": n, "embedding": [len(text), 0.1]} for n, text in enumerate(texts)]
    await reply.whole(200, {"data": data, "usage": {"prompt_tokens": 5}})


@on_every_face
async def test_embeddings_come_in_each_encoding(opened):
    with serving(embedder) as server:
        lab = spectre.Provider("test", api="openai-chat", base_url=server.url)
        async with opened(lab) as bridge:
            embeddings = bridge.client(temperature=0).embeddings
            ask = {"model": "test/e", "input": ["a", "bcd"]}
            usual = await done(embeddings.create(**ask, dimensions=2))
            exact = await done(embeddings.create(**ask, encoding_format="float"))
            packed = await done(embeddings.create(**ask, encoding_format="base64"))
            for name, value in {"input": [[1, 2]], "user": "u", "encoding_format": "int8"}.items():
                with pytest.raises(openai.BadRequestError) as raised:
                    await done(embeddings.create(**ask | {name: value}))
                assert raised.value.param == name
    assert [one.embedding for one in exact.data] == [[1, 0.1], [3, 0.1]]
    assert strictly(CreateEmbeddingResponse, usual).data[1].embedding == pytest.approx([3, 0.1])
    assert base64.b64decode(packed.data[1].embedding) == struct.pack("2f", 3, 0.1)
    assert (usual.model, usual.usage.total_tokens) == ("test/e", 5)
    assert [json.loads(one.body).get("dimensions") for one in server.requests] == [2, None, None]


def test_a_wrong_argument_is_refused_when_the_client_is_made(monkeypatch):
    with spectre.sync.open_runtime() as runtime:
        for user, options, words in [
            (runtime, {}, "an Instance"),
            (runtime.instance(), {"rout": "chat"}, "route"),
            (runtime.instance(), {"run_id": "one"}, "Idempotency-Key"),
        ]:
            with pytest.raises(spectre.SpectreError, match=words):
                openai_client(user, **options)
        monkeypatch.delitem(sys.modules, "spectre._compat.transport", raising=False)
        monkeypatch.setitem(sys.modules, "openai", None)
        with pytest.raises(spectre.SpectreError, match=r"\[openai\]"):
            openai_client(runtime.instance())
