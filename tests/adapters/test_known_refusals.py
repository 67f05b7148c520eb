"""What Claude, Gemini and Bedrock's models would refuse is adapted, or rejected unsent."""

import json

import httpx
import pytest

import spectre
from spectre import File, Image, Message, Tool, ToolCall, ToolResult
from tests.support.explaining import explain, lines
from tests.support.vendors import answering, call, converse, gemini, preset, text

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = [Tool("tide", parameters=SCHEMA)]
FORCED = {"tools": TOOLS, "tool_choice": "required"}
PNG = Image(data=b"png", media_type="image/png")
NOVA = "bedrock/us.amazon.nova-pro-v1:0"


async def explained(model, prompt="Hi", **options):
    return await explain(model, prompt, preset(model), **options)


@pytest.mark.parametrize("api", ["anthropic/", "vertex-anthropic/", "bedrock/us.anthropic."])
@pytest.mark.parametrize(
    ("name", "options", "rejected"),
    [
        ("opus-5-5", {"temperature": 0.2, "top_p": 0.9, "top_k": 4}, "temperature top_p top_k"),
        ("opus-5-5", {"temperature": 1, "top_p": 0.99}, ""),
        ("opus-5-5", FORCED, "tool_choice"),
        ("opus-5", FORCED | {"reasoning_effort": "low"}, ""),
        ("opus-4-7", {"reasoning_effort": "8192"}, "reasoning_effort"),
        ("sonnet-4-6", {"reasoning_effort": "8192"}, ""),
        ("sonnet-4-6", {"reasoning_effort": "xhigh"}, "reasoning_effort"),
        ("sonnet-4-6", {"temperature": 0.2, "top_k": 4}, ""),
        ("sonnet-4-6", {"temperature": 0.2, "top_p": 0.9}, "top_p"),
        ("sonnet-4-6", {"temperature": 0.2, "reasoning_effort": "low"}, "temperature"),
        ("sonnet-4-6", {"temperature": 0.2, "reasoning_effort": "none"}, ""),
        ("sonnet-4-5", FORCED | {"reasoning_effort": "low"}, "tool_choice"),
        ("sonnet-4-20250514", {"temperature": 0.2, "top_p": 0.9}, ""),
    ],
)
async def test_options_that_a_claude_refuses_are_rejected(api, name, options, rejected):
    found = await explained(f"{api}claude-{name}", **options)
    assert lines(found, "rejected") == rejected.split()


@pytest.mark.parametrize(
    ("model", "options", "rejected"),
    [
        ("bedrock/qwen.qwen3-32b-v1:0", {"stop": "END", "temperature": 0}, "stop"),
        ("bedrock/us.openai.gpt-6-sol", {"temperature": 0}, "temperature"),
        ("bedrock/openai.gpt-oss-20b-1:0", {"reasoning_effort": "none"}, "reasoning_effort"),
        ("bedrock/meta.llama3-3-70b-instruct-v1:0", FORCED, "tool_choice"),
        (NOVA, FORCED | {"stop": "END"}, ""),
        ("gemini/gemini-3.5-flash", {"reasoning_effort": "xhigh"}, "reasoning_effort"),
        ("minimax/MiniMax-M3", FORCED | {"temperature": 0.2, "reasoning_effort": "2048"}, ""),
    ],
)
async def test_options_that_other_models_refuse_are_rejected(model, options, rejected):
    assert lines(await explained(model, **options), "rejected") == rejected.split()


@pytest.mark.parametrize(
    ("model", "effort", "sent", "is_changed"),
    [
        ("anthropic/claude-sonnet-4-6", "minimal", '"effort": "low"', True),
        ("anthropic/claude-sonnet-4-5", "minimal", '"budget_tokens": 1024', False),
        ("gemini/gemini-3.8-flash", "minimal", '"thinkingLevel": "LOW"', True),
        ("gemini/gemini-3.5-flash", "minimal", '"thinkingLevel": "MINIMAL"', False),
        ("vertex/gemini-3.5-flash-lite", "none", '"thinkingBudget": 128', True),
        ("gemini/gemini-2.5-flash", "none", '"thinkingBudget": 128', True),
        ("vertex/gemini-2.5-flash", "none", '"thinkingBudget": 0', False),
    ],
)
async def test_the_least_effort_is_the_least_that_the_model_takes(model, effort, sent, is_changed):
    found = await explained(model, reasoning_effort=effort)
    assert sent in json.dumps(found.body)
    assert lines(found) == ["reasoning_effort.level"] * is_changed


@pytest.mark.parametrize(
    ("model", "field", "is_told"),
    [
        ("gemini/gemini-2.5-pro", "responseJsonSchema", True),
        ("vertex/gemini-2.0-flash", "responseJsonSchema", True),
        ("gemini/gemini-3.5-flash", "responseJsonSchema", False),
        ("bedrock/qwen.qwen3-32b-v1:0", "outputConfig", True),
        ("bedrock/us.anthropic.claude-sonnet-4-6", "outputConfig", False),
        ("anthropic/qwen3", "output_config", True),
        ("anthropic/claude-sonnet-4-6", "output_config", False),
    ],
)
async def test_a_schema_that_would_rule_out_calls_is_an_instruction(model, field, is_told):
    assert field in json.dumps((await explained(model, output_schema=SCHEMA)).body)
    found = await explained(model, output_schema=SCHEMA, tools=TOOLS)
    body = json.dumps(found.body)
    assert (field not in body, "satisfies this schema" in body) == (is_told, is_told)
    assert lines(found) == ["output_schema.enforcement"] * is_told


async def test_a_schema_that_gemini_is_only_told_is_still_checked():
    model = "gemini/gemini-2.5-pro"
    async with answering(preset(model), gemini({"text": '{"n": "six"}'})) as (user, _):
        with pytest.raises(spectre.SpectreError) as caught:
            await user.generate("Hi", model=model, output_schema=SCHEMA, tools=TOOLS)
    assert caught.value.code == "invalid_output"


@pytest.mark.parametrize(
    ("model", "is_ignored"),
    [
        ("gemini/gemini-3.1-pro-preview", False),
        ("gemini/gemini-3.5-flash-lite", True),
        ("vertex/gemini-3.5-flash", False),
        ("vertex/gemini-3.8-flash", True),
        ("gemini/gemini-4-argon", True),
    ],
)
async def test_sampling_options_that_a_gemini_ignores_are_reported_as_dropped(model, is_ignored):
    found = await explained(model, temperature=0, top_k=4)
    assert lines(found) == ["temperature", "top_k"] * is_ignored
    sent = found.body.get("generationConfig", {})
    assert sent == ({} if is_ignored else {"temperature": 0, "topK": 4})


def by(kind, **properties):
    properties = {"kind": {"const": kind}, **properties}
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize("model", ["anthropic/claude-opus-5", NOVA])
@pytest.mark.parametrize(
    ("schema", "properties", "required"),
    [
        (SCHEMA | {"anyOf": [{"required": ["n"]}, {"required": []}]}, SCHEMA["properties"], []),
        ({"allOf": [SCHEMA, {"required": ["n"]}, {"$ref": "#"}, 7]}, SCHEMA["properties"], ["n"]),
        (
            {
                "$defs": {"port": by("port", name={"type": "string"})},
                "oneOf": [{"$ref": "#/$defs/port"}, by("buoy", n={"type": "integer"})],
            },
            {
                "kind": {"anyOf": [{"const": "port"}, {"const": "buoy"}]},
                "name": {"type": "string"},
                "n": {"type": "integer"},
            },
            ["kind"],
        ),
    ],
)
async def test_a_choice_at_the_top_of_a_tools_schema_becomes_one_object(
    model, schema, properties, required
):
    found = await explained(model, tools=[Tool("find", parameters=schema)])
    if model == NOVA:
        sent = found.body["toolConfig"]["tools"][0]["toolSpec"]["inputSchema"]["json"]
    else:
        sent = found.body["tools"][0]["input_schema"]
    [keyword] = schema.keys() & {"anyOf", "oneOf", "allOf"}
    assert (keyword in sent, keyword in sent["description"]) == (False, True)
    assert (sent["type"], sent["properties"], sent["required"]) == ("object", properties, required)
    assert lines(found) == ["tools[0].parameters"]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("model", "is_refused"),
    [
        ("openai/gpt-4o", True),
        ("openai/gpt-5.6-sol", True),
        ("openrouter/openai/gpt-4o", True),
        ("openrouter/anthropic/claude-sonnet-4.6", True),
        ("vllm/m", False),
    ],
)
async def test_the_openai_dialects_keep_a_choice_at_the_top_only_where_it_is_taken(
    model, is_refused, strict
):
    schema = {"oneOf": [by("port", name={"type": "string"}), by("buoy", n={"type": "integer"})]}
    found = await explained(model, tools=[Tool("find", parameters=schema, strict=strict)])
    [tool] = found.body["tools"]
    sent = tool.get("function", tool)["parameters"]
    assert sent.keys().isdisjoint({"anyOf", "oneOf"}) == is_refused
    assert ("tools[0].parameters" in lines(found)) == is_refused
    if is_refused:
        assert [*sent["properties"]] == ["kind", "name", "n"]


def outline(body):
    """The kinds of block in each turn, with those of a result in brackets."""

    def kind(block):
        [(name, value)] = block.items()
        return f"[{' '.join(map(kind, value['content']))}]" if name == "toolResult" else name

    return [" ".join(map(kind, message["content"])) for message in body["messages"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("us.anthropic.claude-sonnet-4-6", ["[text image]"]),
        ("us.amazon.nova-pro-v1:0", ["[text image]"]),
        ("us.openai.gpt-6-sol", ["[text text] text image"]),
        ("qwen.qwen3-vl-235b-a22b", ["[text text] text image"]),
        ("us.mistral.pixtral-large-2502-v1:0", ["[text text]", "text", "text image"]),
    ],
)
async def test_a_tools_image_follows_its_result_where_bedrock_takes_none_inside(name, expected):
    history = [
        Message("user", "The chart?"),
        Message("assistant", ToolCall("a", "tide")),
        Message("tool", ToolResult("a", ["Here.", PNG])),
    ]
    found = await explained(f"bedrock/{name}", history, tools=TOOLS)
    assert (outline(found.body)[2:], lines(found)) == (expected, [])


@pytest.mark.parametrize(
    ("model", "first"), [(NOVA, "user"), ("bedrock/us.anthropic.claude-opus-5", "assistant")]
)
async def test_a_history_begins_with_the_user_where_bedrock_demands_it(model, first):
    found = await explained(model, [Message("assistant", "Hello!"), Message("user", "Tide?")])
    roles = [message["role"] for message in found.body["messages"]]
    assert (roles[0], roles[-2:]) == (first, ["assistant", "user"])


@pytest.mark.parametrize(
    ("kind", "last"), [("application/pdf", "cachePoint"), ("text/csv", "document")]
)
async def test_no_cache_point_follows_a_document_that_bedrock_reads_as_text(kind, last):
    prompt = [Message("user", ["Read it.", File(data=b"x", media_type=kind)])]
    found = await explained("bedrock/us.anthropic.claude-opus-5", prompt, cache_prefix=True)
    assert outline(found.body)[0].split()[-1] == last


@pytest.mark.parametrize("options", [{}, {"sanitizer": False}])
async def test_nova_is_shown_its_thinking_text_again_and_only_once(options):
    async def tide() -> str:
        return "06:10"

    said = "<thinking>Look it up.</thinking>"
    replies = converse(text(said[:4]), text(said[4:]), call("a")), converse(text("At six."))
    async with answering(preset(NOVA), *replies, tools=[tide]) as (user, sent):
        result = await user.generate("Tide?", model=NOVA, tools=[tide], **options)
    assert (outline(sent[1])[1], result.text) == ("text toolUse", "At six.")
    assert sent[1]["messages"][1]["content"][0] == {"text": said}


def amazons(kind, words):
    return httpx.Response(400, headers={"x-amzn-errortype": kind}, json={"message": words})


async def failure(model, reply):
    retry = spectre.Retry(max_attempts=1)
    async with answering(preset(model), reply, retry=retry) as (user, _):
        with pytest.raises(spectre.SpectreError) as caught:
            await user.generate("Hi", model=model, max_output_tokens=9000)
    return caught.value


async def test_a_spent_service_quota_may_pass():
    error = await failure(NOVA, amazons("ServiceQuotaExceededException", "Over the quota."))
    assert (error.code, error.status, error.retryable) == ("provider_rate_limited", 400, True)


@pytest.mark.parametrize(
    ("name", "field"), [("sonnet-4-20250514-v1:0", "max_output_tokens"), ("sonnet-4-6", None)]
)
async def test_a_long_input_may_pass_with_a_lower_cap_on_an_old_claude(name, field):
    reply = amazons("ValidationException", "Input is too long for requested model.")
    error = await failure(f"bedrock/us.anthropic.claude-{name}", reply)
    assert (error.reason, error.field) == ("context_length_exceeded", field)
