"""What a server says of itself: whether it suits a job, and which deployment it is."""

import hashlib
import json
from typing import Annotated, Any

import msgspec

from spectre import Dispatch, SpectreError
from spectre_adapters.sglang._settings import Settings

# Only these are read. The replies also hold live counters, the launch command and perhaps keys.
_DECISIVE = (
    *("version", "served_model_name", "model_path", "revision", "weight_version", "load_format"),
    *("model_type", "architectures", "json_model_override_args", "context_length"),
    *("dtype", "quantization", "kv_cache_dtype", "enable_deterministic_inference"),
    *("tokenizer_path", "chat_template", "default_chat_template_kwargs"),
    *("reasoning_parser", "tool_call_parser", "sampling_defaults", "preferred_sampling_params"),
)
# How long each phase of starting took, and a seed drawn at each start unless one was given.
_OF_THIS_START = ("startup_time", "random_seed")


class Server(msgspec.Struct, kw_only=True):
    """The part of `/server_info` and `/model_info` that is checked."""

    version: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]{1,128}\Z")]
    served_model_name: str
    model_path: str
    is_generation: bool
    skip_tokenizer_init: bool = False
    allow_auto_truncate: bool = False
    disaggregation_mode: str | None = None
    enable_hierarchical_cache: bool = False
    enable_hisparse: bool = False

    @property
    def profile(self) -> str:
        if self.enable_hisparse:
            return "hisparse"
        return "hicache" if self.enable_hierarchical_cache else "dense"


def check(server: Server, model: str, settings: Settings, provider: str) -> None:
    """Refuse a server that would not answer a job as it was asked."""
    # SGLang answers with the model that it has, whatever name it is given.
    if model != server.served_model_name:
        raise SpectreError(
            "unknown_model",
            f'provider "{provider}" serves {server.served_model_name[:200]!r}, not {model!r}: '
            "use that name, or start SGLang with --served-model-name",
            dispatch=Dispatch.NOT_SENT,
        )
    if (fault := _fault(server, settings)) is not None:
        raise SpectreError(
            "invalid_provider",
            f'provider "{provider}" (SGLang {server.version}, profile {server.profile}) {fault}',
            dispatch=Dispatch.NOT_SENT,
        )


def identity(server: Server, info: dict[str, Any], settings: Settings) -> dict[str, str]:
    names = _DECISIVE if settings.deployment else _DECISIVE + _OF_THIS_START
    text = json.dumps({name: info.get(name) for name in names}, sort_keys=True)
    facts = {
        "version": server.version,
        "profile": server.profile,
        "runtime_sha256": hashlib.sha256(text.encode()).hexdigest(),
    }
    return facts | ({"deployment": settings.deployment} if settings.deployment else {})


def _fault(server: Server, settings: Settings) -> str | None:
    if not server.is_generation:
        return "does not generate text: start it with a generative model and no --is-embedding"
    if server.skip_tokenizer_init:
        return "has no tokenizer: start it without --skip-tokenizer-init"
    if server.allow_auto_truncate:
        return "would silently cut a long prompt: start it without --allow-auto-truncate"
    if server.disaggregation_mode not in (None, "null"):
        return "is one half of a prefill and decode pair: use a server that does both"
    if server.enable_hisparse:
        return "has a profile that jobs do not support: start it without --enable-hisparse"
    if settings.profile not in (None, server.profile):
        return (
            f"was declared as {settings.profile}: "
            'change --enable-hierarchical-cache, or the wire setting "profile"'
        )
    return None
