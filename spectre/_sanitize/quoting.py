"""Follows code fences and code spans through a stream, in constant space."""

import re

from spectre._sanitize.grammar import FENCE_OPENER, LIST_MARKER, MAX_FENCE_LINE

_MARKS = re.compile(r"`+|\\+")


class Quoting:
    """Sees the visible text, and says whether a tag that came next would be quoted."""

    __slots__ = ("_escaped", "_fence", "_margin", "_quoted_name", "_run", "_span", "line")

    def __init__(self) -> None:
        self.line = ""  # Cut off once it is too long to be a fence.
        self._margin = 0  # Where the content of the latest list item starts.
        self._fence = ""
        self._span = 0  # How many backticks opened the span.
        self._quoted_name = ""  # The tag that the span began with.
        self._run = 0  # Backticks just seen: the next text may add to them.
        self._escaped = False

    @property
    def settled(self) -> bool:
        """Whether text without a newline, backtick or backslash would change only `line`."""
        return not (self._run or self._escaped)

    def in_fence(self, line: str) -> bool:
        return bool(self._fence) and len(line) - len(line.lstrip(" ")) >= self._margin

    def quotes(self, name: str, *, closer: bool) -> bool:
        if self.in_fence(self.line):
            return True
        if self._span:
            return closer and name == self._quoted_name and self._run != self._span
        if self._run:
            self._quoted_name = name
        return self._run > 0

    def see(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for part in ended:
            if self._run or self._escaped or "`" in part:
                self._follow_spans(part + "\n")
            self._end_line((self.line + part)[: MAX_FENCE_LINE + 1])
            self.line = ""
        if rest:
            if self._run or self._escaped or "`" in rest or rest[-1] == "\\":
                self._follow_spans(rest)
            self.line = (self.line + rest)[: MAX_FENCE_LINE + 1]

    def _follow_spans(self, text: str) -> None:
        position = 0
        for mark in _MARKS.finditer(text):
            start, end = mark.span()
            if start > position:
                self._end_run()
                self._escaped = False
            if text[start] == "`":
                self._run += end - start - self._escaped
                self._escaped = False
            else:
                self._end_run()
                self._escaped = not self._span and (end - start + self._escaped) % 2 == 1
            position = end
        if position < len(text):
            self._end_run()
            self._escaped = False

    def _end_run(self) -> None:
        if not self._span:
            self._span = self._run
        elif self._span == self._run:
            self._end_span()
        self._run = 0

    def _end_span(self) -> None:
        self._span = 0
        self._quoted_name = ""

    def _end_line(self, line: str) -> None:
        if not line or line.isspace():
            self._end_span()
            return
        content = line.lstrip(" ")
        indent = len(line) - len(content)
        if indent < self._margin:
            self._margin = 0
            self._fence = ""
        fits = len(line) <= MAX_FENCE_LINE
        if fence := self._fence:
            self._end_span()
            closes = content.startswith(fence) and not content.lstrip(fence[0]).strip(" \t\r")
            if closes and fits and indent - self._margin < 4:
                self._fence = ""
            return
        if marker := LIST_MARKER.match(content):
            self._margin = indent + marker.end()
            content = content[marker.end() :]
        if fits and indent - self._margin < 4 and (opener := FENCE_OPENER.match(content)):
            self._end_span()
            self._fence = opener[0]
