"""A Markup as patterns: all that the two lanes have in common.

No tag holds a second `<`, so a match is final as soon as it is complete, and a failed match
looks no further than the next `<` or MAX_TAG characters. That keeps every search linear.
"""

import functools
import re
from collections.abc import Iterable, Mapping

import attrs

from spectre._sanitize.markup import Markup

MAX_TAG = 256
MAX_FENCE_LINE = 256
# The most that any one step of the incremental lane holds back.
LOOKAHEAD = 1024

COMMENT = "!--"

# Matched after a line's indentation.
LIST_MARKER = re.compile(r"(?:[-+*]|[0-9]{1,9}[.)]) {1,4}(?=\S)")
FENCE_OPENER = re.compile(r"`{3,}(?=[^`]*\Z)|~{3,}")

# Without ASCII, the Kelvin sign would count as a "k" and the dotless i as an "i".
_FLAGS = re.IGNORECASE | re.ASCII
_NOTHING = "(?!)"


@attrs.frozen
class Grammar:
    # Any one tag, with the groups `slash` and `name`, or the start of a comment, with neither.
    tag: re.Pattern[str]
    # The longest text that more characters could turn into a `tag`, and several in a row.
    partial: re.Pattern[str]
    partials: re.Pattern[str]
    # What ends each kind of hidden block, by lower-case name.
    closers: Mapping[str, re.Pattern[str]]
    starts_in: str | None
    control_prefixes: tuple[str, ...]
    leading_only: bool


@functools.lru_cache(maxsize=64)
def compile_grammar(markup: Markup, structured: bool) -> Grammar:
    hidden = [name.lower() for name in markup.hidden]
    names = hidden if structured else hidden + [name.lower() for name in markup.unwrap]
    tag = _tag("/?", names)
    closers = {name: re.compile(_tag("/", [name]), _FLAGS) for name in hidden}
    if markup.comments:
        tag += f"|<{COMMENT}"
        closers[COMMENT] = re.compile("-->")
    partial = _partial(names, markup.comments)
    return Grammar(
        tag=re.compile(tag, _FLAGS),
        partial=re.compile(partial, _FLAGS),
        partials=re.compile(f"{partial}(?:{partial}){{0,{LOOKAHEAD}}}", _FLAGS),
        closers=closers,
        starts_in=hidden[0] if markup.starts_hidden else None,
        control_prefixes=() if structured else markup.control_prefixes,
        leading_only=structured,
    )


def _any_of(words: Iterable[str]) -> str:
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    return "|".join(map(re.escape, longest_first)) or _NOTHING


def _tag(slash: str, names: list[str]) -> str:
    fits = f"(?=[^<>]{{1,{MAX_TAG - 2}}}>)"
    return rf"<{fits}(?P<slash>{slash})(?P<name>{_any_of(names)})(?:\s[^<>]*|/)?>"


def _partial(names: list[str], comments: bool) -> str:
    heads = [slash + name for name in names for slash in ("", "/")]
    with_attributes = [rf"{re.escape(h)}\s[^<>]{{0,{MAX_TAG - 3 - len(h)}}}" for h in heads]
    words = [head + "/" for head in heads] + ([COMMENT[:-1]] if comments else [])
    beginnings = {word[:end] for word in words for end in range(1, len(word) + 1)}
    if not beginnings:
        return _NOTHING
    return f"<(?:{'|'.join([*with_attributes, _any_of(beginnings)])})?"
