"""What known servers and model families are sent, and how a declaration overrides it."""

import json

import httpx
import pytest

import spectre
from spectre import File, Image, Message, Model, Provider, Tool, ToolCall, ToolResult
from tests.support.explaining import explain, lab, lines
from tests.support.recordings import sse

AZURE = "https://mine.openai.azure.com/openai/v1"
TOOLS = [Tool("tide"), Tool("wind")]
ASK = Message("user", "Tide?")
LOOP = [ASK, Message("assistant", ToolCall("a", "tide")), Message("tool", ToolResult("a", "six"))]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


def served(requests, body):
    """A client that answers every request itself."""

    def handler(request):
        requests.append(request)
        return httpx.Response(200, content=body() if callable(body) else body)

    return httpx.AsyncClient(transport=httpx.MockTransport(handler))


@pytest.mark.parametrize(
    ("name", "effort", "moves"),
    [
        ("gpt-5.6-terra", None, True),
        ("gpt-5.6", "low", True),
        ("gpt-5.6", "none", False),
        ("gpt-6-astra", None, True),
        ("gpt-5.4-mini", "low", True),
        ("gpt-5.5", None, False),
        ("gpt-5.2", "low", False),
        ("gpt-4o", None, False),
    ],
)
async def test_tools_go_to_responses_where_chat_would_refuse_them(name, effort, moves):
    found = await explain(f"openai/{name}", tools=TOOLS, reasoning_effort=effort)
    assert (found.path == "/responses", "input" in found.body) == (moves, moves)
    assert (await explain(f"openai/{name}", reasoning_effort=effort)).path == "/chat/completions"


@pytest.mark.parametrize(
    ("provider", "name", "moves"),
    [
        (lab(), "gpt-5.6", False),
        (Provider("openai", base_url="https://x.invalid"), "gpt-5.6", False),
        (Provider("openai", models=[Model("gpt-5.6", family="none")]), "gpt-5.6", False),
        (Provider("azure", base_url=AZURE, models=[Model("prod", family="gpt-5.6")]), "prod", True),
        (lab(wire={"vendor": "openai"}), "gpt-5.6", True),
    ],
)
async def test_a_declaration_decides_whether_a_call_may_move(provider, name, moves):
    found = await explain(f"{provider.name}/{name}", "hi", provider, tools=TOOLS)
    assert (found.path == "/responses") == moves


@pytest.mark.parametrize("option", [{"stop": "x"}, {"json_set": {"background": True}}])
async def test_a_call_that_moves_keeps_to_the_rules_of_responses(option):
    found = await explain("openai/gpt-5.6", tools=TOOLS, **option)
    assert lines(found, "rejected") == list(option)


async def test_a_call_that_moved_is_decoded_as_responses():
    call = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": '{"n":1}'}
    done = {"id": "r", "status": "completed", "output": [call]}
    body = sse(
        {"type": "response.output_item.done", "output_index": 0, "item": call},
        {"type": "response.completed", "response": done},
    )
    requests, openai = [], Provider("openai", api_key="k")
    async with (
        served(requests, body) as client,
        spectre.open_runtime(providers=[openai], http_client=client) as runtime,
    ):
        result = await runtime.instance().generate("hi", model="openai/gpt-5.6", tools=TOOLS)
    assert result.tool_calls == (ToolCall("a", "tide", {"n": 1}),)
    assert str(requests[0].url) == "https://api.openai.com/v1/responses"
    assert json.loads(requests[0].content)["store"] is False


@pytest.mark.parametrize(
    ("key", "header"),
    [("the-key", {"api-key": "the-key"}), ("eyJ.a.b", {"authorization": "Bearer eyJ.a.b"})],
)
async def test_azures_responses_gets_a_key_or_an_entra_token_in_its_own_header(key, header):
    requests = []
    azure = Provider("azure", api="openai-responses", base_url=AZURE, api_key=key)
    async with (
        served(requests, sse({"type": "response.completed", "response": {"id": "r"}})) as client,
        spectre.open_runtime(providers=[azure], http_client=client) as runtime,
    ):
        await runtime.instance().generate("hi", model="azure/m")
    assert {name: value for name, value in requests[0].headers.items() if key in value} == header


@pytest.mark.parametrize("name", ["deepseek", "groq", "kimi", "mistral", "openrouter", "vllm"])
@pytest.mark.parametrize("api", ["openai-responses", "anthropic"])
async def test_a_preset_gives_another_api_no_setting_that_it_lacks(name, api):
    assert (await explain(f"{name}/m", "hi", Provider(name, api=api))).error is None


@pytest.mark.parametrize(
    ("model", "stand_in"), [("deepseek/m", ""), ("kimi/kimi-k2.6", " "), ("vllm/m", None)]
)
async def test_a_turn_in_a_tool_loop_has_reasoning_where_it_must(model, stand_in):
    turn = (await explain(model, LOOP)).body["messages"][1]
    assert turn.get("reasoning_content", turn.get("reasoning")) == stand_in
    plain = await explain(model, [ASK, Message("assistant", "Six."), ASK])
    assert plain.body["messages"][1] == {"role": "assistant", "content": "Six."}


@pytest.mark.parametrize(
    ("name", "by_budget"),
    [
        ("claude-3-7-sonnet-latest", True),
        ("claude-sonnet-4-20250514", True),
        ("claude-opus-4-1", True),
        ("claude-haiku-4-5-20251001", True),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", True),
        ("claude-opus-4@20250514", True),
        ("claude-sonnet-4-6", False),
        ("claude-opus-4-10", False),
        ("claude-opus-5", False),
        ("m", False),
    ],
)
async def test_a_level_is_a_budget_for_older_claudes(name, by_budget):
    body = (await explain(f"anthropic/{name}", reasoning_effort="low")).body
    if by_budget:
        assert body["thinking"] == {"type": "enabled", "budget_tokens": 2048}
    assert ("output_config" in body, body["thinking"]["type"] == "adaptive") == (not by_budget,) * 2


@pytest.mark.parametrize(
    ("effort", "cap", "budget", "sent_cap"),
    [
        ("high", None, 16_384, 64_000),
        ("high", 6000, 3000, 6000),
        ("high", 1500, 1024, 1500),
        ("20000", None, 20_000, 64_000),
    ],
)
async def test_a_budget_leaves_room_for_the_answer(effort, cap, budget, sent_cap):
    options = {"reasoning_effort": effort, "max_output_tokens": cap}
    body = (await explain("anthropic/claude-haiku-4-5", **options)).body
    assert (body["thinking"]["budget_tokens"], body["max_tokens"]) == (budget, sent_cap)


@pytest.mark.parametrize(
    ("name", "amount"),
    [("gemini-2.5-flash", {"thinkingBudget": 2048}), ("gemini-3-flash", {"thinkingLevel": "LOW"})],
)
async def test_a_level_is_a_budget_for_gemini_2_5(name, amount):
    body = (await explain(f"gemini/{name}", reasoning_effort="low")).body
    assert body["generationConfig"]["thinkingConfig"] == amount | {"includeThoughts": True}


@pytest.mark.parametrize(
    "model",
    [
        *("anthropic/claude-opus-5-5", "anthropic/claude-fable-5-1", "gemini/gemini-2.5-pro"),
        *("gemini/gemini-3.1-pro-preview", "kimi/kimi-k3", "deepseek/deepseek-reasoner"),
    ],
)
async def test_reasoning_that_cannot_be_turned_off_is_rejected_unless_declared(model):
    found = await explain(model, reasoning_effort="none")
    assert lines(found, "rejected") == ["reasoning_effort"]
    provider, name = model.split("/")
    declared = Provider(provider, models=[Model(name, reasoning="toggle")])
    assert (await explain(model, "hi", declared, reasoning_effort="none")).error is None


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("deepseek/deepseek-v4-pro", "disabled"),
        ("kimi/kimi-k2.6", "disabled"),
        ("anthropic/claude-opus-5", "disabled"),
        ("anthropic/claude-sonnet-5-5", "between_tools"),
    ],
)
async def test_reasoning_is_turned_off_in_each_vendors_words(model, kind):
    body = (await explain(model, reasoning_effort="none")).body
    assert (body["thinking"], "reasoning_effort" in body) == ({"type": kind}, False)


async def test_a_model_that_refuses_schemas_is_told_in_words_unless_declared():
    llama = "groq/llama-3.3-70b-versatile"
    found = await explain(llama, output_schema=SCHEMA)
    assert found.body["response_format"] == {"type": "json_object"}
    assert '"integer"' in found.body["messages"][0]["content"]
    assert lines(found) == ["output_schema.enforcement"]
    declared = Provider("groq", wire={"structured_output": "json_schema"})
    for model, *providers in (llama, declared), ("groq/meta-llama/llama-4-scout",):
        found = await explain(model, "hi", *providers, output_schema=SCHEMA)
        assert found.body["response_format"]["type"] == "json_schema"
    found = await explain("anthropic/claude-sonnet-4-20250514", output_schema=SCHEMA)
    assert ("output_config" in found.body, '"integer"' in found.body["system"]) == (False, True)


async def test_llamacpp_is_forced_to_call_a_tool_by_being_given_only_that_one():
    found = await explain("llamacpp/m", tools=TOOLS, tool_choice="wind")
    body = found.body
    assert lines(found) == ["tools[0]"]
    assert [tool["function"]["name"] for tool in body["tools"]] == ["wind"]
    assert body["tool_choice"] == "required"


async def test_claude_at_openrouter_gets_the_mark_that_makes_it_cache():
    options, mark = {"system": "Rules.", "cache_prefix": True}, {"type": "ephemeral"}
    claude = "openrouter/anthropic/claude-sonnet-4.5"
    assert (await explain(claude, **options)).body["messages"][0]["content"] == [
        {"type": "text", "text": "Rules.", "cache_control": mark}
    ]
    responses = Provider("openrouter", api="openai-responses")
    body = (await explain(claude, "hi", responses, **options)).body
    assert (body["cache_control"], body["instructions"]) == (mark, "Rules.")
    assert "cache_control" not in str((await explain("openrouter/openai/m", **options)).body)


async def test_mistral_hears_from_the_assistant_between_a_tool_and_a_user():
    picture = Image(url="https://x.invalid/a.png")
    shown = [*LOOP[:2], Message("tool", ToolResult("a", picture))]
    for history, place in ([*LOOP, ASK], "messages[3]"), (shown, "messages[2].content[0]"):
        found = await explain("mistral/m", history)
        assert lines(found) == [f"{place}.position"]
        roles = [turn["role"] for turn in found.body["messages"]]
        assert roles == ["user", "assistant", "tool", "assistant", "user"]


async def test_mistral_gets_documents_audio_and_dimensions_in_its_own_forms():
    files = [
        File(url="https://x.invalid/a.pdf", name="a.pdf"),
        File(data=b"pdf", media_type="application/pdf"),
        File(data=b"ogg", media_type="audio/ogg"),
    ]
    assert (await explain("mistral/m", [Message("user", files)])).body["messages"][0][
        "content"
    ] == [
        {"type": "document_url", "document_url": files[0].url, "document_name": "a.pdf"},
        {"type": "document_url", "document_url": "data:application/pdf;base64,cGRm"},
        {"type": "input_audio", "input_audio": "b2dn"},
    ]
    requests, mistral = [], Provider("mistral", api_key="k")
    async with (
        served(requests, b'{"data": [{"embedding": [1.0]}]}') as client,
        spectre.open_runtime(providers=[mistral], http_client=client) as runtime,
    ):
        await runtime.instance().embed("a", model="mistral/m", dimensions=1)
    body = json.loads(requests[0].content)
    assert (body["output_dimension"], "dimensions" in body) == (1, False)


async def test_a_declared_input_outranks_what_is_known_of_the_server():
    groq = Provider("groq", models=[Model("m", inputs=["text", "video"])])
    prompt = [Message("user", File(data=b"x", media_type="video/mp4"))]
    assert "video_url" in str((await explain("groq/m", prompt, groq)).body)


@pytest.mark.parametrize(
    ("name", "change", "kept"),
    [
        ("claude-fable-5-1", {}, True),
        ("claude-fable-5-1", {"cache_prefix": False, "max_output_tokens": 9}, True),
        ("claude-fable-5-1", {"system": "Other rules."}, False),
        ("claude-fable-5-1", {"tools": TOOLS[:1]}, False),
        ("claude-fable-5-1", {"first": Message("user", "Edited.")}, False),
        ("claude-fable-5-1", {"late": [Message("system", "Be brief.")]}, False),
        ("claude-opus-5", {"system": "Other rules."}, True),
    ],
)
async def test_a_bound_trace_is_replayed_only_after_an_unchanged_conversation(name, change, kept):
    requests, change = [], dict(change)

    def answer():
        thought = {"type": "thinking", "thinking": "Hm.", "signature": f"proof-{len(requests)}"}
        starts = [
            {"type": "content_block_start", "index": index, "content_block": block}
            for index, block in enumerate([thought, {"type": "text", "text": "Six."}])
        ]
        stop = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
        return sse(*starts, stop, {"type": "message_stop"})

    options = {"model": f"anthropic/{name}", "system": "Rules.", "cache_prefix": True}
    options["tools"] = TOOLS
    anthropic = Provider("anthropic", api_key="k")
    async with (
        served(requests, answer) as client,
        spectre.open_runtime(providers=[anthropic], http_client=client) as runtime,
    ):
        user = runtime.instance()
        first = await user.generate([ASK], **options)
        history = [change.pop("first", ASK), first.message, *change.pop("late", []), ASK]
        second = await user.generate(history, **options | change)
        await user.generate([*history, second.message, ASK], **options | change)
    assert [b"proof-1" in request.content for request in requests] == [False, kept, kept]
    assert b"proof-2" in requests[2].content
    assert ("messages[1].content[0]" in lines(second)) == (not kept)
