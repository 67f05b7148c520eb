"""OpenRouter: a pinned upstream, and what is known of cache writes."""

import pytest

from spectre.adapter import Bounds, Endpoint
from spectre_adapters.openai_chat import OpenAIChatAdapter
from tests.support.recordings import REQUEST, decode, sse


def adapter(**wire):
    return OpenAIChatAdapter(Endpoint(name="p", base_url="http://127.0.0.1/v1", wire=wire))


def answer(provider="OpenAI", **details):
    choice = {"delta": {"content": "Hi"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": details}
    return [sse({"provider": provider, "choices": [choice], "usage": usage})]


async def test_upstream_forbids_fallbacks_and_is_part_of_the_identity():
    pinned = adapter(upstream="openai")
    assert pinned.compile(REQUEST).body["provider"] == {
        "order": ["openai"],
        "only": ["openai"],
        "allow_fallbacks": False,
        "require_parameters": True,
    }
    assert await pinned.identify("m", Bounds()) == {"upstream": "openai"}
    assert await adapter().identify("m", Bounds()) == {}


@pytest.mark.parametrize(
    ("wire", "name", "text"),
    [
        ({}, "Azure", "Hi"),
        ({"upstream": "amazon-bedrock/us"}, "Amazon Bedrock", "Hi"),
        ({"upstream": "google-vertex", "upstream_name": "Google"}, "Google", "Hi"),
        ({"upstream": "google-ai-studio"}, "Google", ""),
        ({"upstream": "openai"}, "Azure", ""),
    ],
)
def test_answer_from_another_upstream_fails_before_its_text(wire, name, text):
    outcome = decode(adapter(**wire), answer(name))
    assert (outcome.text, outcome.code) == (text, None if text else "provider_protocol_error")


@pytest.mark.parametrize(
    ("policy", "details", "written", "code"),
    [
        (None, {}, None, None),
        ("not_applicable", {}, 0, None),
        ("not_applicable", {"cache_write_tokens": 4}, 4, None),
        ("required", {"cache_write_tokens": 0}, 0, None),
        ("required", {}, None, "provider_protocol_error"),
    ],
)
def test_missing_cache_writes_mean_what_the_operator_says(policy, details, written, code):
    outcome = decode(adapter(cache_write_usage=policy), answer(**details))
    assert (outcome.usage.get("cache_write_tokens"), outcome.code) == (written, code)
    assert outcome.usage["input_tokens"] == 9
