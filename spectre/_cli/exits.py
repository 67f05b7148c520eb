"""How a command ends: its exit code, and the sentence that explains a failure."""

from collections.abc import Callable
from enum import IntEnum
from typing import TypeAlias

from spectre import SpectreError
from spectre._cli import terminal


class Exit(IntEnum):
    """Scripts depend on these numbers. From 128 on, they are a shell's for the matching signal."""

    OK = 0
    FAILED = 1
    USAGE = 2
    SETUP = 3
    UNAVAILABLE = 4
    REJECTED = 5
    NOT_FOUND = 6
    CONFLICT = 7
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


Command: TypeAlias = Callable[..., Exit | None]

_CODES = {
    Exit.USAGE: {
        "invalid_config",
        "invalid_provider",
        "invalid_request",
        "request_too_large",
        "operation_unsupported",
        "request_rejected",
        "unknown_model",
        "unknown_profile",
        "unknown_provider",
        "unknown_route",
    },
    Exit.SETUP: {
        "insecure_endpoint",
        "invalid_api_key",
        "missing_api_key",
        "missing_extra",
        "model_cache_unwritable",
        "model_corrupt",
        "model_not_found",
        "model_unsupported",
        "provider_auth_failed",
        "store_corrupt",
        "store_invalid",
        "store_outdated",
        "store_too_new",
        "store_unavailable",
        "tls_failed",
    },
    Exit.UNAVAILABLE: {
        "model_download_failed",
        "provider_rate_limited",
        "provider_unavailable",
        "provider_unreachable",
    },
    Exit.REJECTED: {
        "budget_exhausted",
        "context_length_exceeded",
        "provider_quota_exhausted",
        "provider_rejected",
    },
    Exit.NOT_FOUND: {"run_not_found", "unknown_call"},
    Exit.CONFLICT: {"already_decided", "run_active", "run_finished"},
}

# The runtime names its cures as Python arguments.
_AS_OPTIONS = {
    "pass api_key=": "pass --api-key-env",
    "allow_http=True": "--allow-http",
    "declare it with Provider(...)": "give its --base-url",
    "as base_url": "as --base-url",
    "correct base_url": "correct its base URL",
    "use api_key= or headers=": "use --api-key-env",
    "runs(held=True)": "`spectre runs list --held`",
    "check the key and the id": "check --key and the id",
    "pass the `call.id` of an `approval_needed` event": "spectre runs show lists those that wait",
    " or, without a store, dropped after `retention` with no handle on it left": "",
}


def for_error(error: SpectreError) -> Exit:
    return next((exit for exit, codes in _CODES.items() if error.code in codes), Exit.FAILED)


def as_json(error: SpectreError) -> dict[str, object]:
    return {"code": error.code, "message": explain(error)}


def explain(error: SpectreError) -> str:
    message = terminal.without_passwords(error.message)
    if error.code == "invalid_config":
        return message
    for argument, option in _AS_OPTIONS.items():
        message = message.replace(argument, option)
    return message
