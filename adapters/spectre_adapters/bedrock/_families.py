"""What Converse leaves to each maker's models, as one table.

Every row that matches a model applies, in order. A declared model is looked up by its `family`, if
it has one, which is how an ARN gets its treatment. Claude's further rules are `ClaudeRules`.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

import attrs

from spectre import Model


@attrs.frozen(kw_only=True)
class Family:
    is_claude: bool = False
    is_nova: bool = False
    searches: bool = False
    """The model has the hosted tool `nova_grounding`."""
    max_output_tokens: int | None = None
    """The most that the model can write, where Bedrock stops it sooner unless it is told."""
    effort_path: tuple[str, ...] = ()
    """Where `additionalModelRequestFields` takes a level of reasoning."""
    top_k_path: tuple[str, ...] = ()
    """Where `additionalModelRequestFields` takes `top_k`."""
    cache_points: bool = False
    """The system prompt can be marked for the cache."""
    caches_turns: bool = False
    """A user's turn can be marked for the cache."""
    cap_shares_window: bool = False
    """A request is refused if its prompt and its cap together exceed the context window."""
    always_reasons: bool = False
    refuses: tuple[str, ...] = ()
    """Options for which Converse refuses the request."""
    forces_tools: bool = True
    leading_assistant: bool = False
    """A conversation may begin with the assistant's turn."""
    result_media: tuple[str, ...] = ()
    """The kinds of block, besides text, that a tool's result may hold."""
    json_schema: bool = False
    """A schema for the reply, or for a tool's arguments, can be enforced."""
    results_alone: bool = False
    """A turn with a tool's result may hold nothing else."""
    result_status: bool = True
    """A tool's result can be marked as a failure."""


_CACHES = {"cache_points": True, "caches_turns": True}
_TABLE: tuple[tuple[str, dict[str, Any]], ...] = (
    ("claude", {"is_claude": True, "top_k_path": ("top_k",)}),
    (r"claude(?!-(3-[a-z]|3-5-sonnet|v2|instant))|nova", _CACHES),
    (r"claude-(3|(opus|sonnet)-4(-20|-[01](?!\d)|$))", {"cap_shares_window": True}),
    (r"claude(?!-(opus-4[-.]1(?!\d)|fable-5))", {"json_schema": True}),
    ("nova", {"is_nova": True, "top_k_path": ("inferenceConfig", "topK")}),
    ("nova-(2|premier)", {"searches": True}),
    ("nova-2", {"effort_path": ("reasoningConfig", "maxReasoningEffort")}),
    (r"gpt-oss|deepseek[.-]v3|glm-", {"effort_path": ("reasoning_effort",)}),
    (r"gpt-[5-9]|grok", {"effort_path": ("reasoning", "effort")}),
    ("qwen3", {"effort_path": ("reasoning_config",)}),
    ("qwen3|glm-|kimi|minimax-m2|nemotron-nano|gemma-3-(12|27)b", {"json_schema": True}),
    ("magistral-small|ministral-3|mistral-large-3|voxtral", {"json_schema": True}),
    ("llama|mistral|palmyra", {"results_alone": True}),
    ("palmyra", {"result_status": False}),
    ("claude|qwen|glm-|kimi|ministral-3|mistral-large-3", {"leading_assistant": True}),
    ("claude|llama", {"result_media": ("image", "document")}),
    ("nova", {"result_media": ("image", "video")}),
    ("mistral", {"result_media": ("document",)}),
    ("llama", {"forces_tools": False}),
    (r"qwen|glm-|kimi|minimax|nemotron|gemma|gpt-oss|deepseek[.-]v3\.2", {"refuses": ("stop",)}),
    ("(dev|magi|mini)stral|mistral-large-3|voxtral|palmyra-vision", {"refuses": ("stop",)}),
    (r"gpt-[5-9]|grok", {"refuses": ("stop", "temperature", "top_p")}),
    (r"gpt-oss|grok|glm-5\.3|gpt-6(-astra|\.1-sol|\.[23])", {"always_reasons": True}),
    ("nova", {"max_output_tokens": 10_000}),
    ("nova-2", {"max_output_tokens": 64_000}),
    (r"llama-?4|deepseek[.-]r1", {"max_output_tokens": 8192}),
    (r"llama-?3|mistral-7b|mixtral", {"max_output_tokens": 4096}),
    # Their prompt and answer share a window of 8,192 tokens.
    (r"llama-?3-(8|70)b", {"max_output_tokens": 2048}),
)


def family_of(name: str, declared: Model | None) -> Family:
    facts = dict(_look_up((declared and declared.family) or name))
    if declared and declared.explicit_cache:
        facts["cache_points"] = True
    if declared and declared.reasoning:
        facts["always_reasons"] = declared.reasoning == "always"
    if declared and declared.max_output_tokens:
        facts["max_output_tokens"] = declared.max_output_tokens
    return Family(**facts)


@functools.lru_cache(256)
def _look_up(name: str) -> Mapping[str, Any]:
    rows = (row for names, row in _TABLE if re.search(names, name, re.IGNORECASE))
    return {fact: value for row in rows for fact, value in row.items()}
