"""Turns through three frameworks. Each gets its model from its row of docs/migrating.md."""

import contextlib
import re
from decimal import Decimal
from pathlib import Path

import agents
import httpx
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import spectre
import spectre.aio
import spectre.sync
from spectre import Budget, ToolCall, ToolResult, Usage
from spectre.compat import openai_client
from spectre.testing import Cut, ScriptedProvider

PAGE = (Path(__file__).parents[3] / "docs" / "migrating.md").read_text(encoding="utf-8")
CLASSES = (
    OpenAIChatModel,
    OpenAIProvider,
    agents.OpenAIChatCompletionsModel,
    ChatOpenAI,
    OpenAIEmbeddings,
)
QUESTION = "Do I need a coat in Oslo?"
CALL = ToolCall("c1", "weather", {"city": "Oslo"})
USED = Usage(input_tokens=100, output_tokens=10)
PRICED = [spectre.Model("m", prices=spectre.Prices(input="1", output="10"))]


def documented(row, client, name="test/m"):
    [code] = re.findall(rf"^\| {re.escape(row)} \| `(.+)` \|$", PAGE, re.MULTILINE)
    return eval(code, {"client": client, "name": name} | {kind.__name__: kind for kind in CLASSES})


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}."


async def through_pydantic_ai(client, stream):
    agent = pydantic_ai.Agent(documented("pydantic-ai", client), tools=[weather])
    if not stream:
        run = await agent.run(QUESTION)
        return run.output, run.usage.total_tokens
    async with agent.run_stream(QUESTION) as run:
        return await run.get_output(), run.usage.total_tokens


async def through_the_agents_sdk(client, stream):
    model = documented("OpenAI Agents SDK", client)
    settings = agents.ModelSettings(include_usage=True)
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("Guide", model=model, model_settings=settings, tools=tools)
    if stream:
        run = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in run.stream_events():
            pass
    else:
        run = await agents.Runner.run(agent, QUESTION)
    return run.final_output, run.context_wrapper.usage.total_tokens


async def through_langchain(client, stream):
    forecast, history, tokens = tool(weather), [HumanMessage(QUESTION)], 0
    model = documented("LangChain, async", client).bind_tools([forecast])
    while True:
        if stream:
            first, *rest = [chunk async for chunk in model.astream(history, stream_usage=True)]
            reply = sum(rest, first)
        else:
            reply = await model.ainvoke(history)
        tokens += reply.usage_metadata["total_tokens"]
        if not reply.tool_calls:
            return reply.text, tokens
        history += [reply, *map(forecast.invoke, reply.tool_calls)]


every_framework = pytest.mark.parametrize(
    "turn", [through_pydantic_ai, through_the_agents_sdk, through_langchain]
)
both_ways = pytest.mark.parametrize("stream", [False, True])


@contextlib.asynccontextmanager
async def user_of(script):
    async with spectre.aio.open_runtime(providers=[script]) as runtime:
        yield runtime.instance("ada")


def code_of(error):
    """A framework may wrap the SDK's error in one of its own."""
    while not isinstance(error, openai.APIError):
        error = error.__cause__
    return error.code


@every_framework
@both_ways
async def test_a_tool_turn_is_two_billed_runs_of_the_key(turn, stream):
    script = ScriptedProvider([CALL, USED], ["Take ", "a coat.", USED], models=PRICED)
    async with user_of(script) as user:
        assert await turn(openai_client(user), stream) == ("Take a coat.", 220)
        runs = await user.runs()
    assert [(run.state, run.usage.cost) for run in runs] == [("completed", Decimal("0.0002"))] * 2
    [declared] = script.requests[0].tools
    assert (declared.name, declared.parameters["required"]) == ("weather", ["city"])
    asked, called, answered = script.requests[1].messages
    assert (asked.text, called.content) == (QUESTION, (CALL,))
    assert answered.content == (ToolResult("c1", "Rain in Oslo."),)


@every_framework
@both_ways
async def test_a_cut_answer_raises_and_is_not_sent_again(turn, stream):
    script = ScriptedProvider([CALL, USED], ["Take ", Cut()], "Too late")
    async with user_of(script) as user:
        with pytest.raises((openai.APIError, pydantic_ai.ModelAPIError)) as raised:
            await turn(openai_client(user), stream)
    assert (code_of(raised.value), len(script.requests)) == ("provider_truncated", 2)


@every_framework
@both_ways
async def test_a_budget_refuses_the_call_before_it_is_sent(turn, stream):
    script = ScriptedProvider("Never")
    async with user_of(script) as user:
        with pytest.raises((openai.APIError, pydantic_ai.ModelAPIError)) as raised:
            await turn(openai_client(user, budget=Budget(total_tokens=1)), stream)
    assert (code_of(raised.value), script.requests) == ("budget_exhausted", [])


class Advice(pydantic.BaseModel):
    coat: bool


async def test_each_framework_gets_its_typed_output():
    script = ScriptedProvider(*['{"coat": true}'] * 3)
    async with user_of(script) as user:
        client = openai_client(user)
        native = pydantic_ai.NativeOutput(Advice)
        first = pydantic_ai.Agent(documented("pydantic-ai", client), output_type=native)
        second = agents.Agent(
            "A", model=documented("OpenAI Agents SDK", client), output_type=Advice
        )
        third = documented("LangChain, async", client).with_structured_output(Advice)
        assert (await first.run(QUESTION)).output == Advice(coat=True)
        assert (await agents.Runner.run(second, QUESTION)).final_output == Advice(coat=True)
        assert await third.ainvoke(QUESTION) == Advice(coat=True)
    assert [request.output_schema["required"] for request in script.requests] == [["coat"]] * 3


def test_a_blocking_tool_turn_through_langchain():
    script, forecast = ScriptedProvider(CALL, "Take a coat."), tool(weather)
    with spectre.sync.open_runtime(providers=[script]) as runtime:
        client = openai_client(runtime.instance())
        model = documented("LangChain, blocking", client).bind_tools([forecast])
        assert model.root_async_client.base_url.host == "spectre.invalid"
        called = model.invoke(QUESTION)
        history = [HumanMessage(QUESTION), called, *map(forecast.invoke, called.tool_calls)]
        assert model.invoke(history).text == "Take a coat."
    assert script.requests[1].messages[-1].content == (ToolResult("c1", "Rain in Oslo."),)


def test_langchain_embeds_text_once_it_is_told_not_to_send_token_ids():
    def embedder(request):
        return httpx.Response(200, json={"data": [{"index": 0, "embedding": [0.5, 2]}]})

    lab = spectre.Provider("test", api="openai-chat", base_url="https://lab.example/v1")
    http = httpx.AsyncClient(transport=httpx.MockTransport(embedder))
    with spectre.sync.open_runtime(providers=[lab], http_client=http) as runtime:
        model = documented("LangChain, blocking embeddings", openai_client(runtime.instance()))
        assert model.embed_query("Oslo") == [0.5, 2]


async def test_the_agents_sdk_is_refused_the_responses_api_by_name():
    async with user_of(ScriptedProvider("Never")) as user:
        model = agents.OpenAIResponsesModel("test/m", openai_client=openai_client(user))
        with pytest.raises(openai.NotFoundError, match="POST /responses is not supported"):
            await agents.Runner.run(agents.Agent("A", model=model), QUESTION)
