"""Well-known endpoints. A preset never lists models: those change faster than releases do."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Preset:
    """`home_wire` applies only at the preset's own URL, since look-alike servers may lack it."""

    api: str
    base_url: str | None = None
    key_variable: str | None = None
    wire: Mapping[str, Any] = attrs.field(factory=dict)
    home_wire: Mapping[str, Any] = attrs.field(factory=dict)
    self_hosted: bool = False


PRESETS: Mapping[str, Preset] = {
    "anthropic": Preset("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "ark": Preset(
        "openai-chat",
        "https://ark.cn-beijing.volces.com/api/v3",
        "ARK_API_KEY",
        # Its max_tokens does not count reasoning, so it would not bound the bill.
        wire={"max_tokens_field": "max_completion_tokens"},
    ),
    # Each resource has its own address: https://RESOURCE.openai.azure.com/openai/v1
    "azure": Preset(
        "openai-chat",
        None,
        "AZURE_OPENAI_API_KEY",
        wire={"auth_header": "api-key", "max_tokens_field": "max_completion_tokens"},
    ),
    "deepseek": Preset(
        "openai-chat",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        wire={"reasoning_field": "reasoning_content", "structured_output": "json_object"},
    ),
    "gemini": Preset("gemini", "https://generativelanguage.googleapis.com", "GEMINI_API_KEY"),
    "groq": Preset(
        "openai-chat",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        wire={"max_tokens_field": "max_completion_tokens", "cache_key": False},
    ),
    "kimi": Preset(
        "openai-chat",
        "https://api.moonshot.ai/v1",
        "MOONSHOT_API_KEY",
        wire={"max_tokens_field": "max_completion_tokens", "reasoning_field": "reasoning_content"},
    ),
    "llamacpp": Preset(
        "openai-chat",
        "http://127.0.0.1:8080/v1",
        wire={"reasoning_field": "reasoning_content", "top_k": True},
        self_hosted=True,
    ),
    "local": Preset("local"),
    # Its Chat Completions endpoint mixes reasoning into the answer.
    "minimax": Preset(
        "anthropic",
        "https://api.minimax.io/anthropic",
        "MINIMAX_API_KEY",
        wire={"structured_output": "instruction", "unsupported": ("stop", "top_k")},
    ),
    "mistral": Preset(
        "openai-chat",
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        # It reports usage unasked, and rejects fields that it does not know.
        wire={"seed_field": "random_seed", "stream_usage": False, "cache_key": False},
    ),
    "ollama": Preset("ollama", "http://127.0.0.1:11434"),
    "openai": Preset(
        "openai-chat",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        home_wire={"max_tokens_field": "max_completion_tokens", "base64_vectors": True},
    ),
    "openrouter": Preset(
        "openai-chat",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        wire={"cost_usage": True, "reasoning_field": "reasoning", "top_k": True},
    ),
    "sglang": Preset("sglang", "http://127.0.0.1:30000"),
    "vllm": Preset(
        "openai-chat",
        "http://127.0.0.1:8000/v1",
        wire={"reasoning_field": "reasoning", "top_k": True},
        self_hosted=True,
    ),
}
