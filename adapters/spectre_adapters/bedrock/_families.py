"""What Converse leaves to each maker's models, as one table.

Every row that matches a model applies, in order. A declared model is looked up by its `family`, if
it has one, which is how an ARN gets its treatment. Claude's further rules are `ClaudeRules`.
"""

import re
from typing import Any

import attrs

from spectre import Model


@attrs.frozen(kw_only=True)
class Family:
    is_claude: bool = False
    is_nova: bool = False
    max_output_tokens: int | None = None
    """The most that the model can write, where Bedrock stops it sooner unless it is told."""
    effort_path: tuple[str, ...] = ()
    """Where `additionalModelRequestFields` takes a level of reasoning."""
    top_k_path: tuple[str, ...] = ()
    """Where it takes `top_k`."""
    cache_points: bool = False
    json_schema: bool = False
    """A schema for the reply, or for a tool's arguments, can be enforced."""
    results_alone: bool = False
    """A turn with a tool's result may hold nothing else."""
    result_status: bool = True
    """A tool's result can be marked as a failure."""


_TABLE: tuple[tuple[str, dict[str, Any]], ...] = (
    ("claude", {"is_claude": True, "top_k_path": ("top_k",), "cache_points": True}),
    (r"claude(?!-(opus-4[-.]1(?!\d)|fable-5))", {"json_schema": True}),
    ("nova", {"is_nova": True, "top_k_path": ("inferenceConfig", "topK"), "cache_points": True}),
    ("nova-2", {"effort_path": ("reasoningConfig", "maxReasoningEffort")}),
    (r"gpt-oss|deepseek[.-]v3|glm-", {"effort_path": ("reasoning_effort",)}),
    (r"gpt-[5-9]|grok", {"effort_path": ("reasoning", "effort")}),
    ("qwen3", {"effort_path": ("reasoning_config",)}),
    ("qwen3|glm-|kimi|minimax-m2|nemotron-nano|gemma-3-(12|27)b", {"json_schema": True}),
    ("magistral-small|ministral-3|mistral-large-3|voxtral", {"json_schema": True}),
    ("llama|mistral|palmyra", {"results_alone": True}),
    ("palmyra", {"result_status": False}),
    ("nova", {"max_output_tokens": 10_000}),
    ("nova-2", {"max_output_tokens": 64_000}),
    (r"llama-?4|deepseek[.-]r1", {"max_output_tokens": 8192}),
    (r"llama-?3|mistral-7b|mixtral", {"max_output_tokens": 4096}),
    # Their prompt and answer share a window of 8,192 tokens.
    (r"llama-?3-(8|70)b", {"max_output_tokens": 2048}),
)


def family_of(name: str, declared: Model | None) -> Family:
    facts: dict[str, Any] = {}
    for names, row in _TABLE:
        if re.search(names, (declared and declared.family) or name, re.IGNORECASE):
            facts |= row
    if declared and declared.explicit_cache:
        facts["cache_points"] = True
    if declared and declared.max_output_tokens:
        facts["max_output_tokens"] = declared.max_output_tokens
    return Family(**facts)
