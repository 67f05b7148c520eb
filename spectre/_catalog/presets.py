"""Well-known endpoints. A preset never lists models: those change faster than releases do."""

from collections.abc import Mapping
from typing import Any

import attrs

from spectre._catalog import plugins
from spectre.adapter import Preset

_OPENAI_APIS = ("openai-chat", "openai-responses")
_IN_BOTH_OPENAI_APIS = ("vendor", "auth_header", "cache_key", "entra")


@attrs.frozen
class _Imitated(Preset):
    """`home_wire` applies only at the preset's own URL, since look-alike servers may lack it."""

    home_wire: Mapping[str, Any] = attrs.field(kw_only=True)


def preset_names() -> set[str]:
    return {*PRESETS, *plugins.registered(plugins.PRESETS)}


def preset_for(name: str) -> Preset | None:
    if name not in plugins.registered(plugins.PRESETS):
        return PRESETS.get(name)
    preset = plugins.load(plugins.PRESETS, name, is_taken=name in PRESETS)
    if not isinstance(preset, Preset):
        raise plugins.fault(plugins.PRESETS, name, "is not a spectre.adapter.Preset: make it one")
    return preset


def wire_for(preset: Preset, api: object, *, at_home: bool) -> dict[str, Any]:
    """The preset's settings that mean something to this api."""
    wire = dict(preset.wire)
    if at_home and isinstance(preset, _Imitated):
        wire.update(preset.home_wire)
    if api == preset.api:
        return wire
    if api in _OPENAI_APIS and preset.api in _OPENAI_APIS:
        return {name: wire[name] for name in _IN_BOTH_OPENAI_APIS if name in wire}
    return {}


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
        wire={
            "vendor": "openai",
            "auth_header": "api-key",
            "max_tokens_field": "max_completion_tokens",
        },
    ),
    # Its adapter finds the address and the credentials, as those of Vertex AI do.
    "bedrock": Preset("bedrock"),
    "deepseek": Preset(
        "openai-chat",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        wire={
            "vendor": "deepseek",
            "reasoning_field": "reasoning_content",
            "structured_output": "json_object",
        },
    ),
    "gemini": Preset("gemini", "https://generativelanguage.googleapis.com", "GEMINI_API_KEY"),
    "groq": Preset(
        "openai-chat",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        wire={"vendor": "groq", "max_tokens_field": "max_completion_tokens", "cache_key": False},
    ),
    "kimi": Preset(
        "openai-chat",
        "https://api.moonshot.ai/v1",
        "MOONSHOT_API_KEY",
        wire={
            "vendor": "kimi",
            "max_tokens_field": "max_completion_tokens",
            "reasoning_field": "reasoning_content",
        },
    ),
    "llamacpp": Preset(
        "openai-chat",
        "http://127.0.0.1:8080/v1",
        wire={"vendor": "llamacpp", "reasoning_field": "reasoning_content", "top_k": True},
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
        wire={
            "vendor": "mistral",
            "seed_field": "random_seed",
            "stream_usage": False,
            "cache_key": False,
        },
        # It takes 16,384 real tokens.
        batch_tokens=10_000,
    ),
    "ollama": Preset("ollama", "http://127.0.0.1:11434"),
    "openai": _Imitated(
        "openai-chat",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        home_wire={
            "vendor": "openai",
            "max_tokens_field": "max_completion_tokens",
            "base64_vectors": True,
        },
    ),
    "openrouter": Preset(
        "openai-chat",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        wire={
            "vendor": "openrouter",
            "cost_usage": True,
            "reasoning_field": "reasoning",
            "top_k": True,
        },
    ),
    "sglang": Preset("sglang", "http://127.0.0.1:30000"),
    # It takes 20,000 real tokens.
    "vertex": Preset("vertex-gemini", batch_tokens=12_000),
    "vertex-anthropic": Preset("vertex-anthropic"),
    "vllm": Preset(
        "openai-chat",
        "http://127.0.0.1:8000/v1",
        wire={"vendor": "vllm", "reasoning_field": "reasoning", "top_k": True},
        self_hosted=True,
    ),
}
