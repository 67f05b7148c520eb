"""How each server is told that the last turn is the start of the answer."""

from typing import assert_never
from urllib.parse import urlsplit

import attrs

from spectre import Decision, Disposition
from spectre.adapter import Descriptor
from spectre_adapters._traits import NO_PREFILL, Traits

_NOT_WITH_TOOLS = Decision(
    "prefill", Disposition.REJECTED, "this server takes no prefill in a conversation with tools"
)


def continuing(chat: Descriptor, traits: Traits, base_url: str) -> Descriptor:
    body, path, decisions = dict(chat.body), chat.path, tuple(chat.decisions)
    match traits.prefill:
        case None:
            decisions += (NO_PREFILL,)
        case "prefix" | "partial" as flag:
            *earlier, last = body["messages"]
            body["messages"] = [*earlier, last | {flag: True}]
        case "continue_final_message":
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        case "last_turn":
            pass
        case _:
            assert_never(traits.prefill)
    if traits.prefill_is_beta:
        path = _to_beta(base_url) + path
        if "tools" in body or any("tool_calls" in turn for turn in body["messages"]):
            decisions += (_NOT_WITH_TOOLS,)
    return attrs.evolve(chat, body=body, path=path, decisions=decisions)


def _to_beta(base_url: str) -> str:
    """The way to `/beta` from DeepSeek's address, which may itself end in `/v1` or `/beta`."""
    segments = urlsplit(base_url).path.split("/")
    if "beta" in segments:
        return ""
    return "/../beta" if segments[-1] == "v1" else "/beta"
