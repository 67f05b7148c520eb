"""A Markup as patterns: all that the two lanes have in common.

Here "tag" covers both the tags that a Markup names and the markers in `formats.py`. Each begins
with `<`, `[` or `◁` and has at most MAX_TAG characters, which keeps every search linear.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import attrs

from spectre._sanitize.formats import FORMATS, Markers
from spectre._sanitize.markup import Markup

MAX_TAG = 256
MAX_FENCE_LINE = 256
# What may come before a tag that opens a line. Markdown reads deeper indentation as code.
LINE_OPENINGS = frozenset({"", " ", "  ", "   "})
# The most that any one step of the incremental lane holds back.
LOOKAHEAD = 1024

COMMENT = "!--"
BETWEEN_THOUGHTS = "\n\n"

# Matched after a line's indentation.
LIST_MARKER = re.compile(r"(?:[-+*]|[0-9]{1,9}[.)]) {1,4}(?=\S)")
FENCE_OPENER = re.compile(r"`{3,}(?=[^`]*\Z)|~{3,}")

_REASONING_NAMES = frozenset({"think", "thinking", "thought", "reasoning"})
# The name of a block that the prompt template opened, which any of several closers may end.
_PROMPTED = "Prompted"
_NOTHING = "(?!)"
_NO_MARKUP = Markup(hidden=(), unwrap=())
_FEW_WORDS = "[ A-Za-z0-9_]{0,32}"
_SPACES = r"\s{0,8}"

# A code fence around structured output. JSON neither begins nor ends with a backtick.
_BACKTICKS = "`{3,16}"
JSON_FENCE = re.compile(rf"{_BACKTICKS} ?(?ai:json)? ?(?=[\r\n{{\[])")
UNFINISHED_JSON_FENCE = re.compile(rf"(?:``?|{_BACKTICKS} ?(?ai:j|js|jso|json)? ?)\Z")


def may_hold_tag(text: str) -> bool:
    """Whether any character could begin one. This is far quicker than a search for `tag`."""
    return "<" in text or "[" in text or "◁" in text


@attrs.frozen
class Tag:
    # The lower-case name of a tag, or the key of a marker's format.
    name: str
    opens_block: bool
    # Whether it is kept as text inside a code span that began with a tag of the same name.
    continues_quote: bool
    is_marker: bool


@attrs.frozen
class Trailer:
    """What is removed from the end of structured output."""

    whole: re.Pattern[str]
    # Text at the very end that more characters could turn into it.
    unfinished: re.Pattern[str]


@attrs.frozen
class Grammar:
    # Any one tag, or the start of a comment. `identify` says which.
    tag: re.Pattern[str]
    # Text at the very end that more characters could turn into a `tag`.
    unfinished: re.Pattern[str]
    # One or more incomplete tags in a row. The group `last` matches the last of them. A marker that
    # contains a second `<` counts as two.
    partials: re.Pattern[str]
    # What is removed from the end of structured output: closing wrappers, and in `fenced_ending`
    # also the end of the code fence that the reply began with.
    ending: Trailer
    fenced_ending: Trailer
    # What ends each kind of hidden block, by name.
    closers: Mapping[str, re.Pattern[str]]
    # For each kind of block that holds reasoning, what is removed from that reasoning in turn.
    thoughts: Mapping[str, Markup]
    starts_in: str | None
    control_prefixes: tuple[str, ...]
    leading_only: bool
    # Whether the default rules apply. A named tag then counts only at the start of a line, nothing
    # inside a code span is removed, and white space is removed only where it follows removed text.
    reasoning_only: bool

    def identify(self, match: re.Match[str]) -> Tag:
        if match.lastgroup and match.lastgroup != "name":
            name, role, _ = match.lastgroup.split("_")
            return Tag(name, role == "opener", continues_quote=True, is_marker=True)
        name, closes = (match["name"] or COMMENT).lower(), bool(match["slash"])
        opens = name in self.closers and not (closes or match[0].endswith("/>"))
        return Tag(name, opens, continues_quote=closes, is_marker=False)

    def within(self, block: str) -> "Grammar | None":
        """The grammar of a block's content, if that is reasoning."""
        markup = self.thoughts.get(block)
        return None if markup is None else compile_grammar(markup, False)


@functools.lru_cache(maxsize=64)
def compile_grammar(markup: Markup, structured: bool) -> Grammar:
    reasoning_only = markup._reasoning_only and not structured
    if reasoning_only:
        markup = Markup(hidden=("think", "thinking"), unwrap=())
    hidden = [name.lower() for name in markup.hidden]
    names = hidden if structured else hidden + [name.lower() for name in markup.unwrap]
    formats = FORMATS if "think" in hidden else {}

    tags = [_tag("/?", names)]
    closers = {name: _tag("/", [name]) for name in hidden}
    markers = []
    if markup.comments:
        markers.append(f"<{COMMENT}")
        tags.append(f"<{COMMENT}")
        closers[COMMENT] = "-->"
    for key, each in formats.items():
        for marker in dict.fromkeys(each.openers + each.closers + each.wrappers):
            role = "opener" if marker in each.openers else "other"
            # By default a lone closer stays, since it shows where unmarked reasoning ends.
            if not reasoning_only or marker in each.openers + each.wrappers:
                # With the group last, `re` can skip ahead to the branches' first characters.
                tags.append(f"{_one_of([marker])}(?P<{key}_{role}_{len(markers)}>)")
            markers.append(marker)
        closers[key] = _one_of(each.closers)

    starts_in = hidden[0] if markup.starts_hidden else None
    if starts_in == "think":
        prompted = [key for key, each in formats.items() if each.opened_by_prompt]
        closers[_PROMPTED] = "|".join(closers[name] for name in ["think", *prompted])
        starts_in = _PROMPTED

    ending, fenced_ending = _endings(formats.values() if structured else ())
    # By default no partial tag is removed, and nothing is removed from within the reasoning.
    partial = _NOTHING if reasoning_only else _partial(names, markers)
    thoughts = _thoughts(markup, [*formats, _PROMPTED])
    return Grammar(
        tag=re.compile("|".join(tags)),
        unfinished=re.compile(rf"(?:{_begun(names, '[^<>]', map(_spell, markers))})\Z"),
        partials=re.compile(f"(?P<last>{partial}){{1,{LOOKAHEAD + 1}}}"),
        ending=ending,
        fenced_ending=fenced_ending,
        closers={name: re.compile(closer) for name, closer in closers.items()},
        thoughts=dict.fromkeys(thoughts, _NO_MARKUP) if reasoning_only else thoughts,
        starts_in=starts_in,
        control_prefixes=() if structured else markup.control_prefixes,
        leading_only=structured,
        reasoning_only=reasoning_only,
    )


def _thoughts(markup: Markup, keys: list[str]) -> dict[str, Markup]:
    hidden = [name.lower() for name in markup.hidden]
    names = [name for name in hidden if name.rpartition(":")[2] in _REASONING_NAMES]
    private = tuple(name for name in hidden if name not in names)
    within = attrs.evolve(
        markup, hidden=private, unwrap=tuple(names), starts_hidden=False, _reasoning_only=False
    )
    return dict.fromkeys(names + keys, within)


def _any_name(names: list[str]) -> str:
    return "|".join(map(re.escape, names)) or _NOTHING


def _tag(slash: str, names: list[str]) -> str:
    fits = f"(?=[^<>]{{1,{MAX_TAG - 2}}}>)"
    # Without the ASCII flag, the Kelvin sign would count as a "k" and the dotless i as an "i".
    return rf"<(?ai:{fits}(?P<slash>{slash})(?P<name>{_any_name(names)})(?:\s[^<>]*|/)?)>"


def _spell(marker: str) -> list[str]:
    """A pattern for each character."""
    return [_FEW_WORDS if character == "*" else re.escape(character) for character in marker]


def _one_of(markers: Iterable[str]) -> str:
    return "|".join("".join(_spell(marker)) for marker in markers) or _NOTHING


def _beginnings(spellings: Iterable[Sequence[str]]) -> str:
    """A pattern for the longest start of any spelling, short of its last step, in any case."""

    def tree(rests: Iterable[Sequence[str]], flags: str = "") -> str:
        branches = defaultdict(list)
        for rest in rests:
            if len(rest) > 1:
                branches[rest[0].lower()].append(rest[1:])
        return "|".join(
            f"{step}(?{flags}:{after}|)" if (after := tree(rests)) else step
            for step, rests in branches.items()
        )

    return tree(spellings, "ai") or _NOTHING


def _begun(names: list[str], attribute: str, markers: Iterable[Sequence[str]]) -> str:
    """A pattern for the longest start of any tag or marker."""
    with_attributes = rf"<(?ai:/?(?:{_any_name(names)})\s(?:{attribute}){{0,{MAX_TAG - 4}}})"
    bare = [_spell(f"<{slash}{name}/>") for name in names for slash in ("", "/")]
    return f"{with_attributes}|{_beginnings([*bare, *markers])}"


def _partial(names: list[str], markers: list[str]) -> str:
    parts = []
    for marker in markers:
        *earlier, last = re.findall(".[^<]*", marker)
        parts += [*(_spell(f"{part}<") for part in earlier), _spell(last)]
    # In attributes, the start of a marker counts as one character, so no partial ends within it.
    bracketed = _beginnings(part for part in parts if part[0] != "<")
    return _begun(names, f"{bracketed}|[^<>]", parts)


def _endings(formats: Iterable[Markers]) -> tuple[Trailer, Trailer]:
    wrappers = [wrapper for each in formats for wrapper in each.wrappers]
    whole = f"(?:(?:{_one_of(wrappers)}){_SPACES})"
    begun = _beginnings(map(_spell, wrappers))
    ended, unfinished = f"{whole}{{1,3}}", f"(?=<){whole}{{0,2}}(?:{whole}|{begun})"
    fence = rf"{_BACKTICKS}\s{{0,64}}"

    def at_end(*patterns: str) -> re.Pattern[str]:
        return re.compile(rf"(?:{'|'.join(patterns)})\Z")

    return Trailer(at_end(ended), at_end(unfinished)), Trailer(
        at_end(ended, f"{fence}(?:{ended})?"),
        at_end(unfinished, f"{fence}(?:{unfinished})?", "``?"),
    )
