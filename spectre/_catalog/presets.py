"""Well-known endpoints. A preset never lists models: those change faster than releases do."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

from spectre._catalog import plugins
from spectre.adapter import Preset

BEARER_VARIABLE = "ANTHROPIC_AUTH_TOKEN"
"""Its key is sent as a bearer token, in place of the dialect's usual header."""

_OPENAI_APIS = ("openai-chat", "openai-responses")
_IN_BOTH_OPENAI_APIS = ("vendor", "auth_header", "cache_key", "entra")


@attrs.frozen(kw_only=True)
class Vendor(Preset):
    """A built-in preset, with the rest of what its vendor's SDK reads from the environment."""

    key_variables: tuple[str, ...] = ()
    """Where the SDK reads several, all of them in its order. The first that is set is used."""
    needs_key: bool = True
    read_url: Callable[[str], str] = str
    """Makes a URL of the value of `url_variable`."""
    url_path: str = ""
    """What follows that URL in `base_url`."""
    header_variables: Mapping[str, str] = attrs.field(factory=dict)
    """The variable that holds each header's value."""
    custom_headers_variable: str | None = None
    """It holds lines of the form `Name: value`."""
    own_wire: Mapping[str, Any] = attrs.field(factory=dict)
    """Settings for the vendor's own servers only, since compatible ones may not support them."""


def preset_names() -> set[str]:
    return {*PRESETS, *plugins.registered(plugins.PRESETS)}


def preset_for(name: str) -> Preset | None:
    if name not in plugins.registered(plugins.PRESETS):
        return PRESETS.get(name)
    preset = plugins.load(plugins.PRESETS, name, is_taken=name in PRESETS)
    if not isinstance(preset, Preset):
        raise plugins.fault(plugins.PRESETS, name, "is not a spectre.adapter.Preset: make it one")
    return preset


def wire_for(preset: Preset, api: object, base_url: str | None) -> dict[str, Any]:
    """The preset's settings that mean something to this api at this address."""
    wire = dict(preset.wire)
    if isinstance(preset, Vendor) and preset.own_wire:
        # A region has a subdomain, such as eu.api.openai.com.
        host, own = (f".{urlsplit(url or '').hostname}" for url in (base_url, preset.base_url))
        wire.update(preset.own_wire if host.endswith(own) else {})
    if api == preset.api:
        return wire
    if api in _OPENAI_APIS and preset.api in _OPENAI_APIS:
        return {name: wire[name] for name in _IN_BOTH_OPENAI_APIS if name in wire}
    return {}


def _ollama_url(host: str) -> str:
    """`OLLAMA_HOST` may leave out the scheme, the host or the port."""
    scheme, _, rest = host.rpartition("://")
    place, slash, path = rest.partition("/")
    # The server reads this variable too, and these tell it to listen on every interface.
    place = re.sub(r"^(0\.0\.0\.0|\[::\]|)(?=:\d|$)", "127.0.0.1", place)
    if not (scheme or re.search(r":\d+$", place)):
        place += ":11434"
    return f"{scheme or 'http'}://{place}{slash}{path}"


PRESETS: Mapping[str, Preset] = {
    "anthropic": Vendor(
        "anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        key_variables=("ANTHROPIC_API_KEY", BEARER_VARIABLE),
        url_variable="ANTHROPIC_BASE_URL",
        custom_headers_variable="ANTHROPIC_CUSTOM_HEADERS",
    ),
    "ark": Preset(
        "openai-chat",
        "https://ark.cn-beijing.volces.com/api/v3",
        "ARK_API_KEY",
        # Its max_tokens does not count reasoning, so it would not bound the bill.
        wire={"max_tokens_field": "max_completion_tokens"},
    ),
    # Each resource has its own address: https://RESOURCE.openai.azure.com/openai/v1
    "azure": Vendor(
        "openai-chat",
        None,
        "AZURE_OPENAI_API_KEY",
        key_variables=("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"),
        url_variable="AZURE_OPENAI_ENDPOINT",
        url_path="/openai/v1",
        wire={
            "vendor": "openai",
            "auth_header": "api-key",
            "max_tokens_field": "max_completion_tokens",
        },
    ),
    # Its adapter finds the address and the credentials itself, as the Vertex AI adapters do.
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
    "gemini": Vendor(
        "gemini",
        "https://generativelanguage.googleapis.com",
        "GEMINI_API_KEY",
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        url_variable="GOOGLE_GEMINI_BASE_URL",
    ),
    "groq": Vendor(
        "openai-chat",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        url_variable="GROQ_BASE_URL",
        url_path="/openai/v1",
        custom_headers_variable="GROQ_CUSTOM_HEADERS",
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
        # Its limit is 16,384 tokens, and the estimate may be low.
        batch_tokens=10_000,
    ),
    "ollama": Vendor(
        "ollama",
        "http://127.0.0.1:11434",
        "OLLAMA_API_KEY",
        needs_key=False,
        url_variable="OLLAMA_HOST",
        read_url=_ollama_url,
    ),
    "openai": Vendor(
        "openai-chat",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        url_variable="OPENAI_BASE_URL",
        header_variables={
            "OpenAI-Organization": "OPENAI_ORG_ID",
            "OpenAI-Project": "OPENAI_PROJECT_ID",
        },
        custom_headers_variable="OPENAI_CUSTOM_HEADERS",
        own_wire={
            "vendor": "openai",
            "max_tokens_field": "max_completion_tokens",
            "base64_vectors": True,
        },
    ),
    "openrouter": Vendor(
        "openai-chat",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        header_variables={
            "HTTP-Referer": "OPENROUTER_HTTP_REFERER",
            "X-OpenRouter-Title": "OPENROUTER_X_OPEN_ROUTER_TITLE",
            "X-OpenRouter-Categories": "OPENROUTER_X_OPEN_ROUTER_CATEGORIES",
        },
        wire={
            "vendor": "openrouter",
            "cost_usage": True,
            "reasoning_field": "reasoning",
            "top_k": True,
        },
    ),
    "sglang": Preset("sglang", "http://127.0.0.1:30000"),
    # Its limit is 20,000 tokens, and the estimate may be low.
    "vertex": Preset("vertex-gemini", batch_tokens=12_000),
    "vertex-anthropic": Preset("vertex-anthropic"),
    "vllm": Preset(
        "openai-chat",
        "http://127.0.0.1:8000/v1",
        wire={"vendor": "vllm", "reasoning_field": "reasoning", "top_k": True},
        self_hosted=True,
    ),
}
