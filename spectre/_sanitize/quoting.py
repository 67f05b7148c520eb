"""Follows code fences and code spans through a stream, in constant space."""

import re

from spectre._sanitize.grammar import (
    FENCE_OPENER,
    LINE_OPENINGS,
    LIST_MARKER,
    MAX_FENCE_LINE,
    Grammar,
    Tag,
)

_MARKS = re.compile(r"`+|\\+")


class Quoting:
    """Sees the visible text, and says whether a tag that came next would be part of it."""

    __slots__ = (
        "_escaped",
        "_fence",
        "_line",
        "_margin",
        "_quoted_name",
        "_reasoning_only",
        "_run",
        "_span",
        "line_matters",
    )

    def __init__(self, grammar: Grammar) -> None:
        self._reasoning_only = grammar.reasoning_only
        self._line = ""  # Cut off once the rest of it cannot matter.
        self.line_matters = True
        self._margin = 0  # Where the content of the latest list item starts.
        self._fence = ""
        self._span = 0  # How many backticks opened the span.
        self._quoted_name = ""  # The tag that the span began with.
        self._run = 0  # Backticks just seen: the next text may add to them.
        self._escaped = False

    @property
    def settled(self) -> bool:
        """Whether text without a newline, backtick or backslash needs only `extend_line`."""
        return not (self._run or self._escaped)

    def in_fence(self, line: str) -> bool:
        return bool(self._fence) and len(line) - len(line.lstrip(" ")) >= self._margin

    def keeps(self, tag: Tag) -> bool:
        if self._reasoning_only and not tag.is_marker:
            opens_line = tag.opens_block and self._line in LINE_OPENINGS
            return not opens_line or self.in_fence(self._line)
        if self.in_fence(self._line):
            return not self._closes_fence(self._line)
        if self._reasoning_only:
            return self._run != self._span
        if self._span:
            return tag.continues_quote and tag.name == self._quoted_name and self._run != self._span
        if self._run:
            self._quoted_name = tag.name
        return self._run > 0

    def see(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for part in ended:
            if self._run or self._escaped or "`" in part:
                self._follow_spans(part + "\n")
            self._end_line((self._line + part)[: MAX_FENCE_LINE + 1])
            self._line, self.line_matters = "", True
        if rest:
            if self._run or self._escaped or "`" in rest or rest[-1] == "\\":
                self._follow_spans(rest)
            if self.line_matters:
                self.extend_line(rest)

    def extend_line(self, text: str) -> None:
        """More of a line matters only while it may still be blank, a list's marker or a fence."""
        self._line = line = (self._line + text)[: MAX_FENCE_LINE + 1]
        first = line.lstrip(" -+*.)0123456789")[:1]
        self.line_matters = (first in "`~" or first.isspace()) and len(line) <= MAX_FENCE_LINE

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

    def _closes_fence(self, line: str) -> bool:
        content = line.lstrip(" ")
        return (
            content.startswith(self._fence)
            and not content.lstrip(self._fence[0]).strip(" \t\r")
            and len(line) <= MAX_FENCE_LINE
            and len(line) - len(content) - self._margin < 4
        )

    def _end_line(self, line: str) -> None:
        if self._span and self._reasoning_only:  # A stray backtick must not quote later lines.
            self._end_span()
        if not line or line.isspace():
            self._end_span()
            return
        content = line.lstrip(" ")
        indent = len(line) - len(content)
        if indent < self._margin:
            self._margin = 0
            self._fence = ""
        if self._fence:
            self._end_span()
            if self._closes_fence(line):
                self._fence = ""
            return
        if content[0].isalpha():
            return
        if marker := LIST_MARKER.match(content):
            self._margin = indent + marker.end()
            content = content[marker.end() :]
        fits = len(line) <= MAX_FENCE_LINE
        if fits and indent - self._margin < 4 and (opener := FENCE_OPENER.match(content)):
            self._end_span()
            self._fence = opener[0]
