"""Prompt caching. OpenAI caches by default, and a cache key makes hits more likely."""

import hashlib

import attrs

from spectre import Decision, Disposition, Model
from spectre.adapter import Request
from spectre_adapters._lowering import NO_PREFIX, Json, cached_prefix
from spectre_adapters._marks import MARK
from spectre_adapters._openai.settings import OpenAISettings
from spectre_adapters._traits import Traits


@attrs.frozen
class Caching:
    """`fields` go in the body, and `mark`, if any, in the block that holds the system prompt."""

    fields: Json = attrs.Factory(dict)
    mark: Json = attrs.Factory(dict)
    decisions: tuple[Decision, ...] = ()


def caching(
    request: Request, settings: OpenAISettings, model: Model | None, traits: Traits
) -> Caching:
    if not request.cache_prefix:
        return Caching()
    if (prefix := cached_prefix(request)) is None:
        return Caching(decisions=() if traits.cache_control else (NO_PREFIX,))
    digest = hashlib.sha256(prefix.encode("utf-8", "surrogatepass")).hexdigest()
    key = {"prompt_cache_key": digest[:32]} if settings.cache_key else {}
    if model is not None and model.explicit_cache:
        # OpenAI adds a breakpoint of its own at the end of the history.
        return Caching(key, {"prompt_cache_breakpoint": {"mode": "explicit"}})
    if traits.cache_control:
        return Caching(key, MARK)
    if key:
        return Caching(key)
    reason = "this server takes no cache key (see the wire's cache_key)"
    return Caching(decisions=(Decision("cache_prefix", Disposition.DROPPED, reason),))


def marks_history(request: Request, traits: Traits) -> bool:
    return traits.cache_control and bool(request.cache_history or request.cache_prefix)
