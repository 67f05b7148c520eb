"""What the built-in dialects' replies say of a bill: its counts, and the call that it is for."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from spectre.adapter import ProviderStarted
from spectre_adapters._json import label_of
from spectre_adapters.http import token_count, token_sum

Count: TypeAlias = Any
"""A count as it came, of any type. Read it with `token_count`."""

IMPOSSIBLE = token_count(-1)


def output_within(total: Count, input_tokens: Count, output_tokens: Count) -> int | None:
    """The output tokens, with any reasoning that the provider counted only in the total.

    xAI, Gemini's OpenAI endpoint and others count in that way.
    """
    whole, prompt, output = (
        token_count(total) or 0,
        token_count(input_tokens) or 0,
        token_count(output_tokens),
    )
    if output is None or output == IMPOSSIBLE or prompt <= 0:
        return output
    return max(output, whole - prompt)


def input_parts(
    media: Mapping[str, Count],
    input_tokens: Count,
    read: Count,
    written: Count = None,
    *,
    cached_media: Mapping[str, Count] | None = None,
) -> dict[str, int]:
    """The parts of a prompt whose `media` tokens, by modality, include those in the cache.

    If the provider does not say which those are, the cache is taken to hold text before media.
    """
    read = max(token_count(read) or 0, 0)
    left = max(token_sum(input_tokens) - read - max(token_count(written) or 0, 0), 0)
    parts = {}
    for kind, stated in media.items():
        tokens, cached = token_sum(stated), token_sum((cached_media or {}).get(kind))
        if IMPOSSIBLE in (tokens, cached):
            parts[f"input_{kind}"] = IMPOSSIBLE
            continue
        parts[f"input_{kind}"] = fresh = min(max(tokens - cached, 0), left)
        left -= fresh
        if kind == "audio":
            parts["cache_read_audio"] = min(tokens - fresh, read)
    return parts


def started(document: Mapping[str, Any]) -> ProviderStarted:
    """For a single reply that has an `id` or a `model`."""
    return ProviderStarted(label_of(document.get("id")), model=label_of(document.get("model")))
