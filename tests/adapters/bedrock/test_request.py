import attrs
import pytest

from spectre import File, Image, Message, Model, Reasoning, Text, Tool, ToolCall, ToolResult
from spectre.adapter import Bounds, Endpoint, Request
from spectre_adapters.bedrock import BedrockAdapter
from tests.support.clouds import BEGINNING, delta, ending

CLAUDE = "us.anthropic.claude-sonnet-4-6"
OLD_CLAUDE = "eu.anthropic.claude-haiku-4-5-20251001-v1:0"
NOVA = "amazon.nova-2-lite-v1:0"
LLAMA = "meta.llama3-3-70b-instruct-v1:0"
ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/x1"
OWN = "additionalModelRequestFields"
HELLO = Message("user", "Hello")
PDF = File(data=b"pdf", media_type="application/pdf", name="Q3 report.pdf")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = (Tool("f", parameters=SCHEMA),)
CALLED = (
    HELLO,
    Message("assistant", [ToolCall("a", "f", {"n": 1})]),
    Message("tool", [ToolResult("a", "two")]),
)


def adapter(*models, **wire):
    declared = {model.name: model for model in models}
    return BedrockAdapter(Endpoint(name="p", wire={"region": "us-east-1", **wire}, models=declared))


def lower(*messages, model=CLAUDE, using=None, **fields):
    request = Request(model=model, messages=messages or (HELLO,), **fields)
    return (using or adapter()).compile(request)


def fates(descriptor):
    return [(decision.field, decision.disposition) for decision in descriptor.decisions]


def contents(descriptor):
    return [message["content"] for message in descriptor.body["messages"]]


def test_plain_request_holds_only_the_conversation():
    body = lower(model=ARN).body
    assert body == {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]}


@pytest.mark.parametrize(
    ("model", "cap"),
    [
        ("us.anthropic.claude-opus-5-5", 128_000),
        (OLD_CLAUDE, 64_000),
        ("anthropic.claude-opus-4-1-20250805-v1:0", 32_000),
        ("us.amazon.nova-pro-v1:0", 10_000),
        (NOVA, 64_000),
        (LLAMA, 4096),
        ("meta.llama3-8b-instruct-v1:0", 2048),
        ("qwen.qwen3-32b-v1:0", None),
    ],
)
def test_a_call_with_no_cap_gets_the_models_maximum(model, cap):
    def caps(**options):
        descriptor = lower(model=model, **options)
        return descriptor.body.get("inferenceConfig", {}).get("maxTokens"), descriptor.default_cap

    assert caps() == (cap, cap)
    assert caps(using=adapter(Model(model, max_output_tokens=777))) == (777, 777)
    assert caps(max_output_tokens=50) == (50, None)


def test_nova_takes_no_cap_at_its_highest_effort():
    descriptor = lower(model=NOVA, reasoning_effort="high")
    assert ("inferenceConfig" in descriptor.body, descriptor.default_cap) == (False, None)
    capped = lower(model=NOVA, reasoning_effort="high", max_output_tokens=50)
    assert fates(capped) == [("max_output_tokens", "rejected")]


@pytest.mark.parametrize(
    ("model", "effort", "own"),
    [
        (
            CLAUDE,
            "low",
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "low"},
            },
        ),
        (CLAUDE, "none", {"thinking": {"type": "disabled"}}),
        (OLD_CLAUDE, "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        (NOVA, "low", {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "low"}}),
        (NOVA, "none", {"reasoningConfig": {"type": "disabled"}}),
        ("openai.gpt-oss-120b-1:0", "high", {"reasoning_effort": "high"}),
        ("us.openai.gpt-5.6-sol", "high", {"reasoning": {"effort": "high"}}),
        ("qwen.qwen3-32b-v1:0", "high", {"reasoning_config": "high"}),
    ],
)
def test_reasoning_is_asked_for_in_each_makers_words(model, effort, own):
    descriptor = lower(model=model, reasoning_effort=effort)
    assert (descriptor.body[OWN], fates(descriptor)) == (own, [])


def test_a_thinking_budget_gets_a_cap_above_it():
    body = lower(model=OLD_CLAUDE, reasoning_effort="20000").body
    assert body["inferenceConfig"] == {"maxTokens": 64_000}
    small = adapter(Model(OLD_CLAUDE, max_output_tokens=8192))
    body = lower(model=OLD_CLAUDE, using=small, reasoning_effort="2000").body
    assert body["inferenceConfig"] == {"maxTokens": 8192}


@pytest.mark.parametrize(
    ("model", "options", "field"),
    [
        (LLAMA, {"reasoning_effort": "low"}, "reasoning_effort"),
        (NOVA, {"reasoning_effort": "2048"}, "reasoning_effort"),
        (CLAUDE, {"reasoning_effort": "2048", "max_output_tokens": 100}, "reasoning_effort"),
        ("anthropic.claude-fable-5", {"reasoning_effort": "none"}, "reasoning_effort"),
        (LLAMA, {"top_k": 5}, "top_k"),
        (NOVA, {"parallel_tool_calls": False, "tools": TOOLS}, "parallel_tool_calls"),
        (CLAUDE, {"prefill": True}, "prefill"),
    ],
)
def test_what_a_model_cannot_take_is_rejected(model, options, field):
    assert fates(lower(model=model, **options)) == [(field, "rejected")]


def test_top_k_goes_where_the_model_wants_it():
    assert lower(top_k=5).body[OWN] == {"top_k": 5}
    assert lower(model=NOVA, top_k=5).body[OWN] == {"inferenceConfig": {"topK": 5}}


def test_an_arn_is_treated_as_its_declared_family():
    declared = adapter(Model(ARN, family="claude-haiku-4-5"))
    assert "thinking" in lower(model=ARN, using=declared, reasoning_effort="low").body[OWN]
    assert fates(lower(model=ARN, reasoning_effort="low")) == [("reasoning_effort", "rejected")]


def test_the_cache_point_follows_the_system_prompt_where_a_model_takes_one():
    more, options = Message("system", "Also."), {"system": "Be brief.", "cache_prefix": True}
    cached = [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}, {"text": "Also."}]
    assert lower(more, HELLO, **options).body["system"] == cached
    declared = adapter(Model(LLAMA, explicit_cache=True))
    assert lower(more, HELLO, model=LLAMA, using=declared, **options).body["system"] == cached
    for dropped in (
        lower(model=LLAMA, **options),
        lower(model=LLAMA, using=declared, cache_prefix=True),
    ):
        assert "cachePoint" not in str(dropped.body)
        assert fates(dropped) == [("cache_prefix", "dropped")]


@pytest.mark.parametrize(
    "model", [NOVA, "anthropic.claude-opus-4-1-20250805-v1:0", "anthropic.claude-3-haiku"]
)
def test_a_model_that_cannot_enforce_a_schema_is_told_it(model):
    descriptor = lower(model=model, output_schema=SCHEMA)
    assert "outputConfig" not in descriptor.body
    assert '"integer"' in descriptor.body["system"][0]["text"]
    assert fates(descriptor) == [("output_schema.enforcement", "dropped")]
    declared = adapter(structured_output="json_schema")
    assert "outputConfig" in lower(model=model, using=declared, output_schema=SCHEMA).body


@pytest.mark.parametrize(
    ("options", "common", "own"),
    [
        ({"tool_choice": "auto"}, {"auto": {}}, None),
        ({"tool_choice": "required"}, {"any": {}}, None),
        ({"tool_choice": "f", "parallel_tool_calls": True}, {"tool": {"name": "f"}}, None),
        ({"tool_choice": "none"}, None, {"type": "none"}),
        ({"parallel_tool_calls": False}, None, {"type": "auto", "disable_parallel_tool_use": True}),
    ],
)
def test_the_choice_of_tool_is_stated_in_exactly_one_place(options, common, own):
    body = lower(tools=TOOLS, **options).body
    assert body["toolConfig"].get("toolChoice") == common
    assert body.get(OWN, {}).get("tool_choice") == own


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_earlier_calls_are_told_in_words(options):
    descriptor = lower(*CALLED, model=NOVA, **options)
    assert "toolConfig" not in descriptor.body
    assert contents(descriptor)[1:] == [
        [{"text": 'Tool call a: f({"n":1})'}],
        [{"text": "Tool call a returned:"}, {"text": "two"}],
    ]
    assert fates(descriptor) == [(f"messages[{n}].content[0].form", "dropped") for n in (1, 2)]


def test_a_result_stands_alone_where_the_model_demands_it():
    def roles(model, last):
        body = lower(*CALLED, Message("user", last), model=model, tools=TOOLS).body
        return [message["role"] for message in body["messages"][2:]]

    assert roles(CLAUDE, "Go on") == ["user"]
    assert roles(LLAMA, "Go on") == roles(CLAUDE, [PDF]) == ["user", "assistant", "user"]


def test_a_failed_result_says_so_and_a_foreign_id_is_replaced_in_both_places():
    call = Message("assistant", [ToolCall("a|b", "f")])
    failed = Message("tool", [ToolResult("a|b", "", is_error=True)])
    _, [use], [result] = contents(lower(HELLO, call, failed, tools=TOOLS))
    id = use["toolUse"]["toolUseId"]
    assert id.isalnum()
    assert result["toolResult"] == {
        "toolUseId": id,
        "status": "error",
        "content": [{"text": "Error"}],
    }
    [result] = contents(lower(HELLO, call, failed, tools=TOOLS, model="writer.palmyra-x5"))[2]
    assert result["toolResult"] == {"toolUseId": id, "content": [{"text": "Error"}]}


def test_documents_get_distinct_plain_names_and_some_text():
    [blocks] = contents(lower(Message("user", [PDF, PDF, attrs.evolve(PDF, name="日本")])))
    names = [block["document"]["name"] for block in blocks[:3]]
    assert names == ["Q3 report pdf", "Q3 report pdf (2)", "document"]
    assert blocks[3] == {"text": "See the attached document."}


@pytest.mark.parametrize(
    "media",
    [
        Image(url="https://a.invalid/a.png", media_type="image/png"),
        Image(url="s3://bucket/a.png"),
        Image(data=b"x", media_type="image/tiff"),
        File(data=b"x", media_type="application/zip"),
    ],
)
def test_media_that_bedrock_cannot_take_is_rejected(media):
    descriptor = lower(Message("user", [Text("See"), media]))
    assert fates(descriptor) == [("messages[0].content[1]", "rejected")]


def test_unsigned_and_trailing_reasoning_and_blank_text_are_dropped():
    parts = [Reasoning(text="a"), Text(" "), Text("Hi"), Reasoning(text="b", signature="s")]
    descriptor = lower(HELLO, Message("assistant", parts), HELLO)
    assert contents(descriptor)[1] == [{"text": "Hi"}]
    assert fates(descriptor) == [(f"messages[1].content[{n}]", "dropped") for n in (0, 1, 3)]


@pytest.mark.parametrize(
    ("model", "is_bound"), [("us.anthropic.claude-opus-5-5", True), (CLAUDE, False)]
)
def test_bound_thinking_goes_back_only_into_the_same_conversation(model, is_bound):
    first = lower(model=model, system="One", cache_prefix=True, tools=TOOLS)
    thought = delta(reasoningContent={"text": "Hm"}) + delta(reasoningContent={"signature": "s"})
    [trace] = adapter().decoder(first, Bounds()).feed(BEGINNING + thought + ending())[-1].traces
    history = HELLO, Message("assistant", [trace, Text("Hi")]), HELLO
    assert len(contents(lower(*history, model=model, system="One", tools=TOOLS))[1]) == 2
    changed = lower(*history, model=model, system="Two", tools=TOOLS)
    assert len(contents(changed)[1]) == 2 - is_bound
    assert fates(changed) == [("messages[1].content[0]", "dropped")] * is_bound
