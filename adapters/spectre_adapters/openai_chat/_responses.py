"""Calls that OpenAI takes only in the Responses dialect.

That is every call to some models, every call with a hosted tool, and for some other models one
that has functions together with reasoning.
"""

import attrs

from spectre import Decision, Disposition, Model
from spectre.adapter import Descriptor, Request
from spectre_adapters._traits import Traits
from spectre_adapters.openai_chat._settings import Settings
from spectre_adapters.openai_responses import _request, _settings


def is_needed(request: Request, traits: Traits, chat: Settings) -> bool:
    if traits.only_responses:
        return True
    if (request.web_search or request.hosted_tools) and chat.vendor == "openai":
        return True
    if not request.tools or traits.tools_need_responses is None:
        return False
    if request.reasoning_effort is None:
        return traits.tools_need_responses == "unless_off"
    return request.reasoning_effort != "none"


def compile_request(request: Request, chat: Settings, model: Model | None) -> Descriptor:
    settings = _settings.Settings(
        vendor=chat.vendor,
        cache_key=chat.cache_key,
        store=chat.store is True,
        encrypted_reasoning=True,
        structured_output="strict" if chat.structured_output == "strict" else "json_schema",
    )
    descriptor = _request.compile_request(request, settings, model, background=False)
    reason = "this call must go through the Responses API, which does not have it"
    refusals = [
        Decision(field, Disposition.REJECTED, reason)
        for field in ("stop", "seed", "top_k")
        if getattr(request, field) not in (None, ())
    ]
    names = [
        Decision(f"messages[{position}].name", Disposition.DROPPED, reason)
        for position, message in enumerate(request.messages)
        if message.name
    ]
    return attrs.evolve(descriptor, decisions=(*descriptor.decisions, *refusals, *names))
