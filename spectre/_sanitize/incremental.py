"""The incremental lane: the reply as it arrives.

    tags and blocks -> partial tags -> control lines -> outer whitespace -> extensions

Each step holds back a bounded tail and decides nothing that later text could overturn, so the
output does not depend on how the input was divided.
"""

import re
from typing import Protocol

from spectre._sanitize.grammar import COMMENT, LOOKAHEAD, MAX_FENCE_LINE, MAX_TAG, Grammar
from spectre._sanitize.holdback import ControlLines, Seam
from spectre._sanitize.quoting import Quoting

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
    __slots__ = (
        "_block",
        "_control",
        "_grammar",
        "_plain",
        "_quoting",
        "_seam",
        "_space",
        "_started",
        "_undecided",
    )

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._block = grammar.starts_in
        self._undecided = ""  # Source that may be the start of a tag.
        self._quoting = Quoting()
        self._seam = Seam(grammar)
        self._control = ControlLines(grammar) if grammar.control_prefixes else None
        self._space = ""
        self._started = False
        self._plain = False  # Whether text without a special character can skip the steps.

    def feed(self, text: str) -> str:
        if self._plain and not ("<" in text or "\n" in text or "`" in text or "\\" in text):
            quoting = self._quoting
            if len(quoting.line) <= MAX_FENCE_LINE:
                quoting.line += text[: MAX_FENCE_LINE + 1]
            if self._space or not text or text[-1].isspace():
                return self._trim(text)
            return text
        if self._block and not (self._undecided or "<" in text or "-" in text):
            return ""
        if self._grammar.leading_only:
            return self._trim(text if self._started else self._skip_leading_blocks(text))
        visible = self._remove_markup(text)
        released = self._trim(self._control.feed(visible) if self._control else visible)
        self._plain = (
            self._started
            and not (self._block or self._undecided or self._control)
            and not (self._seam.last or self._seam.overflowed)
            and self._quoting.settled
        )
        return released

    def finish(self) -> str:
        if self._block:
            return ""
        rest = self._seam.feed(self._undecided) + self._seam.finish()
        if self._control:
            rest = self._control.feed(rest)
            if not self._seam.overflowed:
                rest += self._control.finish()
        return self._trim(rest)

    def _remove_markup(self, text: str) -> str:
        text, self._undecided = self._undecided + text, ""
        visible = []
        shown = position = self._leave_block(text, 0)
        while tag := self._grammar.tag.search(text, position):
            visible.append(self._show(text[shown : tag.start()]))
            shown, position = tag.span()
            name = (tag["name"] or COMMENT).lower()
            if not self._quoting.quotes(name, closer=bool(tag["slash"])):
                self._seam.cut()
                shown = position = self._pass_over(tag, name)
        end = text.rfind("<", position)
        if end >= 0 and self._grammar.partial.fullmatch(text, end):
            text, self._undecided = text[:end], text[end:]
        visible.append(self._show(text[shown:]))
        return "".join(visible)

    def _skip_leading_blocks(self, text: str) -> str:
        text, self._undecided = self._undecided + text, ""
        position = self._leave_block(text, 0)
        while first := _VISIBLE.search(text, position):
            if tag := self._grammar.tag.match(text, first.start()):
                position = self._pass_over(tag, (tag["name"] or COMMENT).lower())
            elif self._grammar.partial.fullmatch(text, first.start()):
                self._undecided = text[first.start() :]
                break
            else:
                return text[first.start() :]
        return ""

    def _pass_over(self, tag: re.Match[str], name: str) -> int:
        if name in self._grammar.closers and not (tag["slash"] or tag[0].endswith("/>")):
            self._block = name
        return self._leave_block(tag.string, tag.end())

    def _leave_block(self, text: str, position: int) -> int:
        """Where visible text resumes: at the end of `text`, if the block goes on."""
        if self._block is None:
            return position
        if closer := self._grammar.closers[self._block].search(text, position):
            self._block = None
            return closer.end()
        if self._block == COMMENT:
            self._undecided = text[max(position, len(text) - len("--")) :]
        elif (start := text.rfind("<", max(position, len(text) - MAX_TAG))) >= 0:
            self._undecided = text[start:]
        return len(text)

    def _show(self, text: str) -> str:
        if not text:
            return ""
        self._quoting.see(text)
        return self._seam.feed(text)

    def _trim(self, text: str) -> str:
        if not self._started:
            text = text.lstrip()
            self._started = bool(text)
        text = self._space + text
        end = len(text.rstrip())
        if len(text) - end > LOOKAHEAD:
            end = len(text) - LOOKAHEAD
        self._space = text[end:]
        return text[:end]
