"""What the servers and models that speak OpenAI's dialects refuse, ignore or want back."""

import json

import httpx
import pytest

import spectre
from spectre import Message, Model, Provider, Reasoning, Tool, ToolCall, ToolResult
from tests.support.explaining import explain, lab, lines
from tests.support.recordings import sse

TOOLS = [Tool("tide")]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
OFF = {"reasoning_effort": "none"}
EPHEMERAL = {"type": "ephemeral"}


def tide() -> str:
    return "six"


def marked_turns(body):
    return [n for n, turn in enumerate(body["messages"]) if "cache_control" in str(turn)]


async def bodies_of_a_turn(model, provider, first=({},), **options):
    """The requests of three steps. The deltas in `first` come before each step's call."""
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        call = {"index": 0, "id": f"call0000{len(bodies)}", "function": {"name": "tide"}}
        deltas = [*first, {"tool_calls": [call]}] if len(bodies) < 3 else [{"content": "{}"}]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        last = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
        return httpx.Response(200, content=sse(*chunks, last, b"[DONE]"))

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client,
        spectre.open_runtime(providers=[provider], http_client=client, tools=[tide]) as runtime,
    ):
        await runtime.instance().generate("Tide?", model=model, tools=[tide], **options)
    return bodies


@pytest.mark.parametrize(
    ("model", "options", "rejected"),
    [
        ("openai/gpt-5.6-sol", {"temperature": 0.2}, ["temperature"]),
        ("openai/gpt-5.6-sol", {"top_p": 0.5, "tools": TOOLS}, ["top_p"]),
        ("openai/gpt-5.6-sol", {"temperature": 0.2, **OFF}, []),
        ("openai/gpt-5.4", {"temperature": 0.2}, []),
        ("openai/gpt-5.4", {"temperature": 0.2, "reasoning_effort": "low"}, ["temperature"]),
        ("openai/o3", {"temperature": 0}, ["temperature"]),
        ("openai/gpt-5-mini", OFF, ["reasoning_effort"]),
        ("openai/gpt-5-chat-latest", {"temperature": 0}, []),
        ("openai/gpt-4o", {"temperature": 0}, []),
        ("openai/gpt-6.2-sol", {"tools": TOOLS, **OFF}, ["reasoning_effort"]),
        ("openai/gpt-6-sol", {"tools": TOOLS, **OFF}, []),
        ("openai/gpt-5.4-pro", OFF, ["reasoning_effort"]),
        ("openai/gpt-5.4-pro", {"reasoning_effort": "minimal"}, ["reasoning_effort"]),
        ("openai/gpt-5.4-pro", {"reasoning_effort": "xhigh"}, []),
        ("openai/o3", {"reasoning_effort": "xhigh"}, ["reasoning_effort"]),
        ("openai/gpt-4o-healthcare", {"stop": ["."]}, []),
        ("kimi/kimi-k3", {"tools": TOOLS, "tool_choice": "tide"}, ["tool_choice"]),
        ("kimi/kimi-k3", {"tools": TOOLS, "tool_choice": "required"}, []),
        ("kimi/kimi-k3", {"temperature": 0.2}, ["temperature"]),
        ("kimi/kimi-k2.6", {"temperature": 1, **OFF}, ["temperature"]),
        ("kimi/kimi-k2.6", {"tools": TOOLS, "tool_choice": "tide"}, ["tool_choice"]),
        (
            "deepseek/deepseek-v4-flash",
            {"tools": TOOLS, "tool_choice": "required"},
            ["tool_choice"],
        ),
        ("deepseek/deepseek-v4-pro", {"tools": TOOLS, "tool_choice": "tide", **OFF}, []),
        ("deepseek/deepseek-chat", {"tools": TOOLS, "tool_choice": "required"}, []),
    ],
)
async def test_an_option_that_the_model_refuses_is_rejected_unsent(model, options, rejected):
    found = await explain(model, **options)
    assert lines(found, "rejected") == rejected
    if not rejected:
        assert found.body.get("temperature") == options.get("temperature")


async def test_the_value_that_a_model_is_fixed_at_holds_without_being_sent():
    found = await explain("kimi/kimi-k3", temperature=1, top_p=0.95)
    assert (found.error, lines(found), found.body.keys() & {"temperature", "top_p"}) == (
        None,
        [],
        set(),
    )


async def test_a_model_without_the_minimal_effort_gets_its_lowest():
    found = await explain("openai/gpt-5.6", reasoning_effort="minimal")
    assert (found.body["reasoning_effort"], lines(found)) == ("low", ["reasoning_effort.level"])
    assert lines(await explain("openai/gpt-5-mini", reasoning_effort="minimal")) == []


@pytest.mark.parametrize(
    "name", ["gpt-5.4-pro", "o3-pro-2025-06-10", "gpt-5.3-codex", "o3-deep-research", "gpt-6-cyber"]
)
async def test_a_model_that_only_responses_serves_is_called_there(name):
    assert (await explain(f"openai/{name}")).path == "/responses"
    assert (await explain(f"lab/{name}", "hi", lab())).path == "/chat/completions"


@pytest.mark.parametrize(
    ("name", "leads"), [("6.2-sol", True), ("6.3-astra", True), ("6-sol", False)]
)
async def test_the_system_prompt_leads_the_input_where_instructions_are_uncached(name, leads):
    body = (await explain(f"openai/gpt-{name}", system="Be brief.", tools=TOOLS)).body
    assert ("Be brief." in str(body["input"][0]), "instructions" not in body) == (leads, leads)


@pytest.mark.parametrize(
    ("model", "api"),
    [
        *((f"{name}/m", None) for name in ("vllm", "ollama", "groq", "llamacpp", "sglang")),
        ("openrouter/qwen/qwen3", None),
        ("lab/m", "openai-chat"),
        ("lab/m", "openai-responses"),
    ],
)
async def test_a_schema_beside_tools_is_an_instruction_so_that_tools_can_be_called(model, api):
    providers, enforcing = [lab(api)] if api else [], {"response_format", "format", "text"}
    found = await explain(model, "hi", *providers, tools=TOOLS, output_schema=SCHEMA)
    assert (found.body.keys() & enforcing, lines(found)) == (set(), ["output_schema.enforcement"])
    assert "final reply must be only JSON" in str(found.body)
    assert (await explain(model, "hi", *providers, output_schema=SCHEMA)).body.keys() & enforcing


@pytest.mark.parametrize("model", ["openai/gpt-4o", "openrouter/openai/gpt-4o"])
async def test_a_schema_beside_tools_is_enforced_where_both_work(model):
    found = await explain(model, tools=TOOLS, output_schema=SCHEMA)
    assert (found.body["response_format"]["type"], lines(found)) == ("json_schema", [])


@pytest.mark.parametrize("model", ["vllm/m", "ollama/m"])
async def test_the_instruction_joins_a_system_turn_that_opens_the_history(model):
    history = [Message("system", "Be brief."), Message("user", "Tide?")]
    system, user = (await explain(model, history, tools=TOOLS, output_schema=SCHEMA)).body[
        "messages"
    ]
    assert system["content"].startswith("Be brief.\n\nCall tools")
    assert user["content"] == "Tide?"


@pytest.mark.parametrize(
    ("name", "options", "marks"),
    [
        ("anthropic/claude-sonnet-4.6", {}, [[], [0, 2], [2, 4]]),
        ("anthropic/claude-sonnet-4.6", {"cache_prefix": True}, [[0], [0, 2], [2, 4]]),
        ("anthropic/claude-sonnet-4.6", {"cache_prefix": False}, [[]] * 3),
        ("openai/gpt-4o", {}, [[]] * 3),
    ],
)
async def test_claudes_history_is_marked_at_openrouter(name, options, marks):
    provider = Provider("openrouter", api_key="k")
    bodies = await bodies_of_a_turn(f"openrouter/{name}", provider, **options)
    assert list(map(marked_turns, bodies)) == marks
    # A mark on the whole request would keep it from Claude at Bedrock and Vertex.
    assert not any("cache_control" in body for body in bodies)


async def test_a_callers_own_mark_at_openrouter_replaces_those_in_the_turns():
    model, provider = "openrouter/anthropic/claude-sonnet-4.6", Provider("openrouter", api_key="k")
    own = {"cache_control": EPHEMERAL | {"ttl": "1h"}}
    last = (await bodies_of_a_turn(model, provider, json_set=own))[-1]
    assert (marked_turns(last), last["cache_control"]) == ([], own["cache_control"])


async def test_an_empty_result_passes_its_mark_to_the_one_before():
    calls = Message("assistant", [ToolCall("a", "tide"), ToolCall("b", "tide")])
    results = Message("tool", [ToolResult("a", "six"), ToolResult("b", "")])
    history = [Message("user", "Tide?"), calls, results]
    found = await explain("openrouter/anthropic/claude-sonnet-4.6", history, cache_prefix=True)
    assert marked_turns(found.body) == [0, 2]


async def test_a_callers_own_fields_outrank_the_defaults_for_openrouter():
    model = "openrouter/anthropic/claude-sonnet-4.6"
    assert (await explain(model)).body["plugins"] == [
        {"id": "context-compression", "enabled": False}
    ]
    own = {"plugins": [{"id": "context-compression"}], "cache_control.ttl": "1h"}
    provider = Provider("openrouter", api="openai-responses", api_key="k")
    body = (await explain(model, "hi", provider, cache_prefix=True, json_set=own)).body
    assert (body["plugins"], body["cache_control"]) == (own["plugins"], EPHEMERAL | {"ttl": "1h"})


async def test_an_explicit_breakpoint_leaves_openais_own_in_place():
    provider = Provider("openai", models=[Model("gpt-5.6", explicit_cache=True)])
    found = await explain("openai/gpt-5.6", "hi", provider, system="Be brief.", cache_prefix=True)
    assert "prompt_cache_breakpoint" in found.body["messages"][0]["content"][0]
    assert "prompt_cache_options" not in found.body
    only = {"prompt_cache_options.mode": "explicit"}
    found = await explain("openai/gpt-5.6", "hi", provider, json_set=only)
    assert found.body["prompt_cache_options"] == {"mode": "explicit"}


async def test_mistral_gets_its_own_thinking_back():
    def thought(text, **more):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}

    pieces = [thought("Hull "), thought("first.", signature="s"), thought("Then.")]
    deltas = [*({"content": [piece]} for piece in pieces), {"content": "Wait."}]
    bodies = await bodies_of_a_turn("mistral/m", Provider("mistral", api_key="k"), deltas)
    assert bodies[1]["messages"][1]["content"] == [
        thought("Hull first.", signature="s"),
        thought("Then."),
        {"type": "text", "text": "Wait."},
    ]
    foreign = Message("assistant", [Reasoning(text="Hm.", source="*"), "Six."])
    found = await explain("mistral/m", [Message("user", "Tide?"), foreign, Message("user", "So?")])
    assert found.body["messages"][1]["content"] == "Six."


@pytest.mark.parametrize(
    ("name", "kept"), [("glm-4.7", "Hm."), ("glm-5", "Hm."), ("glm-4-9b", None)]
)
async def test_glm_gets_its_reasoning_back(name, kept):
    bodies = await bodies_of_a_turn(f"lab/{name}", lab(), [{"reasoning_content": "Hm."}])
    assert bodies[1]["messages"][1].get("reasoning_content") == kept
