"""The forms in which providers state a tool call."""

import json
from typing import Any, NamedTuple

from spectre import Dispatch, SpectreError


class Listed(NamedTuple):
    """A call as the provider's final message has it."""

    id: str | None
    name: str | None
    text: str
    signature: str | None


def arguments_text(arguments: str | dict[str, Any] | None) -> str:
    if isinstance(arguments, dict):
        return json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    return arguments or ""


def is_placeholder(text: str) -> bool:
    """Whether a final value says nothing, and so replaces nothing."""
    return text.strip() in ("", "{}")


def invalid_call(fault: str, dispatch: Dispatch) -> SpectreError:
    return SpectreError(
        "invalid_tool_call",
        f"the model called {fault}: try again, with more max_output_tokens if it was cut short",
        dispatch=dispatch,
    )
