"""The incremental lane: the reply as it arrives.

    tags and blocks -> partial tags -> control lines -> outer whitespace -> extensions

Each step holds back a bounded tail and decides nothing that later text could overturn, so the
output does not depend on how the input was divided. The content of a reasoning block goes through
the same steps, less the extensions, in a `Screen` of its own.
"""

import re
from collections.abc import Callable
from typing import Protocol

from spectre._sanitize.grammar import (
    BETWEEN_THOUGHTS,
    COMMENT,
    JSON_FENCE,
    LOOKAHEAD,
    MAX_TAG,
    UNFINISHED_JSON_FENCE,
    Grammar,
    Tag,
    Trailer,
    may_hold_tag,
)
from spectre._sanitize.holdback import ControlLines, PartialTags
from spectre._sanitize.quoting import Quoting

MAX_HELD_REASONING = 65_536

_VISIBLE = re.compile(r"\S")


class Incremental(Protocol):
    """One attempt's sanitizer. Only an extension can make it raise: `sanitizer_failed`."""

    __slots__ = ()

    def feed(self, text: str) -> str:
        """Take more of the reply, and return what may be shown now, which may be nothing."""

    def finish(self) -> str:
        """Return what was held back. Call it once, and only if the provider completed."""


class Verbatim(Incremental):
    __slots__ = ()

    def feed(self, text: str) -> str:
        return text

    def finish(self) -> str:
        return ""


class Silent(Verbatim):
    __slots__ = ()

    def feed(self, text: str) -> str:
        return ""


class Screen(Incremental):
    """The built-in steps. It passes what reasoning blocks hold to `on_reasoning`, if given."""

    __slots__ = (
        "_block",
        "_control",
        "_ending",
        "_grammar",
        "_leading",
        "_partials",
        "_plain",
        "_quoting",
        "_skips_space",
        "_space",
        "_started",
        "_thoughts",
        "_trims",
        "_undecided",
    )

    def __init__(self, grammar: Grammar, on_reasoning: Callable[[str], None] | None = None) -> None:
        self._grammar = grammar
        self._block: str | None = None
        self._undecided = ""  # Source that may be the start of a tag.
        self._quoting = Quoting(grammar)
        self._partials = PartialTags(grammar)
        self._control = ControlLines(grammar) if grammar.control_prefixes else None
        self._thoughts = None if on_reasoning is None else _Thoughts(on_reasoning)
        self._ending: Trailer | None = None  # Known once structured output has begun.
        self._trims = not grammar.reasoning_only
        self._space = ""
        self._started = not self._trims  # Whether trimming at the start of the text is over.
        self._skips_space = False  # Whether white space that comes now follows removed reasoning.
        self._leading = True  # Whether a block that opens now is removed even if it never closes.
        self._plain = False  # Whether text without a special character can skip the steps.
        if grammar.starts_in:
            self._enter_block(grammar.starts_in)

    def feed(self, text: str) -> str:
        if self._plain and not (
            "<" in text or "\n" in text or "`" in text or "\\" in text or "[" in text or "◁" in text
        ):
            if self._quoting.line_matters:
                self._quoting.extend_line(text)
            if self._trims and (self._space or not text or text[-1].isspace()):
                return self._trim(text)
            return text
        if self._block and not (
            self._undecided or "<" in text or "-" in text or "[" in text or "◁" in text
        ):
            if self._thoughts:
                self._thoughts.feed(text)
            return ""
        if self._grammar.leading_only:
            if self._ending is None:
                text = self._skip_leading_blocks(text)
            if self._ending is None:
                return ""
            if self._undecided or "<" in text or "`" in text:
                text = self._hold_ending(self._ending, text)
            released = self._trim(text)
            self._plain = self._started and not self._undecided
            return released
        visible = self._remove_markup(text, more_to_come=True)
        released = self._trim(self._control.feed(visible) if self._control else visible)
        self._plain = (
            self._started
            and not (self._leading or self._skips_space)
            and not (self._block or self._undecided or self._control)
            and not (self._partials.last or self._partials.overflowed)
            and self._quoting.settled
        )
        return released

    def finish(self) -> str:
        if self._grammar.leading_only:
            ending = self._ending or self._grammar.ending
            rest = "" if self._block else ending.whole.sub("", self._undecided)
        else:
            # What looked like a tag's attributes may hold whole markers.
            rest = self._remove_markup("", more_to_come=False) + self._partials.finish()
        if self._control:
            rest = self._control.feed(rest)
            if not (self._block or self._partials.overflowed):
                rest += self._control.finish()
        if self._block and self._thoughts:
            self._thoughts.end(self._undecided, closed=False)
        return self._trim(rest)

    def _remove_markup(self, text: str, *, more_to_come: bool) -> str:
        text, self._undecided = self._undecided + text, ""
        if not (self._block or may_hold_tag(text)):
            return self._show(text)
        visible = []
        shown = position = self._leave_block(text, 0)
        end = self._decided_until(text, position) if more_to_come else len(text)
        while (match := self._grammar.tag.search(text, position)) and match.start() < end:
            visible.append(self._show(text[shown : match.start()]))
            shown, position = match.span()
            tag = self._grammar.identify(match)
            if not self._quoting.keeps(tag):
                self._partials.cut()
                self._skips_space = self._grammar.reasoning_only
                shown = position = self._pass_over(tag, text, position)
            if position > end:
                end = self._decided_until(text, position)
        if not self._block:
            self._undecided = text[end:]
            visible.append(self._show(text[shown:end]))
        return "".join(visible)

    def _decided_until(self, text: str, position: int) -> int:
        """Where the first tag that more text could complete begins, or else the end."""
        tail = self._grammar.unfinished.search(text, max(position, len(text) - MAX_TAG))
        return tail.start() if tail else len(text)

    def _skip_leading_blocks(self, text: str) -> str:
        text, self._undecided = self._undecided + text, ""
        grammar, position = self._grammar, self._leave_block(text, 0)
        while first := _VISIBLE.search(text, position):
            start = first.start()
            if match := grammar.tag.match(text, start):
                position = self._pass_over(grammar.identify(match), text, match.end())
            elif grammar.unfinished.match(text, start) or UNFINISHED_JSON_FENCE.match(text, start):
                self._undecided = text[start:]
                break
            else:
                fence = JSON_FENCE.match(text, start)
                self._ending = grammar.fenced_ending if fence else grammar.ending
                return text[fence.end() if fence else start :]
        return ""

    def _hold_ending(self, ending: Trailer, text: str) -> str:
        text = self._undecided + text
        held = ending.unfinished.search(text, max(0, len(text) - LOOKAHEAD))
        end = held.start() if held else len(text)
        self._undecided = text[end:]
        return text[:end]

    def _pass_over(self, tag: Tag, text: str, position: int) -> int:
        if tag.opens_block:
            self._enter_block(tag.name)
        return self._leave_block(text, position)

    def _enter_block(self, name: str) -> None:
        self._block = name
        if self._thoughts and (within := self._grammar.within(name)):
            self._thoughts.begin(within, certain=self._leading and not self._partials.overflowed)

    def _leave_block(self, text: str, position: int) -> int:
        """Where visible text resumes: at the end of `text`, if the block goes on."""
        if self._block is None:
            return position
        if closer := self._grammar.closers[self._block].search(text, position):
            self._block = None
            if self._thoughts:
                self._thoughts.end(text[position : closer.start()], closed=True)
            return closer.end()
        if self._block == COMMENT:
            end = max(position, len(text) - len("--"))
        else:
            end = self._decided_until(text, position)
        self._undecided = text[end:]
        if self._thoughts:
            self._thoughts.feed(text[position:end])
        return len(text)

    def _show(self, text: str) -> str:
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        if not text:
            return ""
        self._quoting.see(text)
        text = self._partials.feed(text)
        if self._leading and text.strip():
            self._leading = False
        return text

    def _trim(self, text: str) -> str:
        if not self._trims:
            return text
        if not self._started:
            text = text.lstrip()
            self._started = bool(text)
        text = self._space + text
        end = len(text.rstrip())
        if len(text) - end > LOOKAHEAD:
            end = len(text) - LOOKAHEAD
        self._space = text[end:]
        return text[:end]


class _Thoughts:
    """Receives the content of every hidden block, and passes it on as reasoning if `begin` was
    called for that block.

    A block that follows visible text turns out to be prose if it never closes, so its content
    waits for the closing tag. One too long to wait is left to the terminal lane.
    """

    __slots__ = ("_gap", "_held", "_held_size", "_on_reasoning", "_screen", "_spoken")

    def __init__(self, on_reasoning: Callable[[str], None]) -> None:
        self._on_reasoning = on_reasoning
        self._screen: Screen | None = None
        self._held: list[str] | None = None
        self._held_size = 0
        self._spoken = False
        self._gap = ""

    def begin(self, within: Grammar, *, certain: bool) -> None:
        self._screen = Screen(within)
        self._held, self._held_size = None if certain else [], 0
        self._gap = BETWEEN_THOUGHTS if self._spoken else ""

    def feed(self, text: str) -> None:
        if self._screen:
            self._take(self._screen.feed(text))

    def end(self, text: str, *, closed: bool) -> None:
        if self._screen:
            self._take(self._screen.feed(text) + self._screen.finish())
        held, self._held, self._screen = self._held, None, None
        if held and closed:
            self._take("".join(held))

    def _take(self, text: str) -> None:
        if not text:
            return
        if self._held is None:
            text, self._gap, self._spoken = self._gap + text, "", True
            self._on_reasoning(text)
            return
        self._held.append(text)
        self._held_size += len(text)
        if self._held_size > MAX_HELD_REASONING:
            self._held = self._screen = None
