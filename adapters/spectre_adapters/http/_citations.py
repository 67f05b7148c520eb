"""The web pages among a reply's citations, in whichever vendor's form they came."""

from collections.abc import Iterator
from typing import Any

from spectre import Citation

# The keys under which vendors put a source, or a list of sources.
_WRAPPERS = frozenset(
    {"url_citation", "web_search_citation"}
    | {"groundingMetadata", "groundingChunks", "web", "maps", "retrievedContext"}
    | {"citationMetadata", "citationSources", "citations"}
)


def citations_in(listed: list[Any]) -> tuple[Citation, ...]:
    """Each once. A bare address is left out if another entry says more of the same page."""
    found = dict.fromkeys(_sources(listed))
    described = {one.url for one in found if one.title or one.quote}
    return tuple(one for one in found if one.title or one.quote or one.url not in described)


def _sources(value: Any) -> Iterator[Citation]:
    match value:
        case list():
            for one in value:
                yield from _sources(one)
        case str():
            yield from _page(value, {})
        case {"url": url} | {"uri": url} | {"location": {"web": {"url": url}}}:
            yield from _page(url, value)
        case dict():
            yield from _sources([inner for key, inner in value.items() if key in _WRAPPERS])


def _page(url: Any, fields: dict[str, Any]) -> Iterator[Citation]:
    # Readers make links of these, so an address such as `javascript:` is not passed on.
    if isinstance(url, str) and url[:8].lower().startswith(("http://", "https://")):
        yield Citation(url, _text(fields, "title"), _quote(fields))


def _quote(fields: dict[str, Any]) -> str | None:
    if isinstance(pieces := fields.get("sourceContent"), list):
        texts = (_text(piece, "text") for piece in pieces if isinstance(piece, dict))
        return "".join(filter(None, texts)) or None
    return _text(fields, "cited_text", "content", "snippet", "text")


def _text(fields: dict[str, Any], *keys: str) -> str | None:
    return next((text for key in keys if isinstance(text := fields.get(key), str) and text), None)
