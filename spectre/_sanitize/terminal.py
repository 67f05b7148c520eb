"""The terminal lane: the whole reply at once. Its text is the Result's."""

import re

from spectre._sanitize.grammar import (
    COMMENT,
    FENCE_OPENER,
    LIST_MARKER,
    MAX_FENCE_LINE,
    Grammar,
)

_LINES = re.compile(r".*\n|.+")
_TOKENS = re.compile(r"\n|`+|\\+|[^\n`\\]+")
_SPACE = re.compile(r"\s*")


def sanitize(grammar: Grammar, raw: str, *, cut_short: bool) -> str:
    start = 0
    if grammar.starts_in:
        closer = grammar.closers[grammar.starts_in].search(raw)
        if closer is None:
            return ""
        start = closer.end()
    if grammar.leading_only:
        return _after_leading_blocks(grammar, raw, start).strip()
    return _assemble(grammar, _visible_stretches(grammar, raw, start, cut_short))


def _block_opened_by(grammar: Grammar, tag: re.Match[str]) -> str | None:
    name = (tag["name"] or COMMENT).lower()
    opens = name in grammar.closers and not tag["slash"] and not tag[0].endswith("/>")
    return name if opens else None


def _after_leading_blocks(grammar: Grammar, raw: str, position: int) -> str:
    while (space := _SPACE.match(raw, position)) and (tag := grammar.tag.match(raw, space.end())):
        position = tag.end()
        if block := _block_opened_by(grammar, tag):
            closer = grammar.closers[block].search(raw, position)
            if closer is None:
                return ""
            position = closer.end()
    return raw[position:]


def _visible_stretches(grammar: Grammar, raw: str, start: int, cut_short: bool) -> list[str]:
    """The text between one removal and the next."""
    stretches: list[str] = []
    page = _Page()
    never_closed: set[str] = set()
    position = read = start
    while tag := grammar.tag.search(raw, position):
        page.read(raw[read : tag.start()])
        read, position = tag.span()
        if page.quotes(tag):
            continue
        before = slice(start, tag.start())
        if block := _block_opened_by(grammar, tag):
            if block in never_closed:
                continue
            if closer := grammar.closers[block].search(raw, position):
                position = closer.end()
            elif cut_short or not (
                never_closed or _assemble(grammar, [*stretches, raw[before], ""])
            ):
                position = len(raw)
            else:
                never_closed.add(block)
                continue
        stretches.append(raw[before])
        start = read = position
    return [*stretches, raw[start:]]


def _assemble(grammar: Grammar, stretches: list[str]) -> str:
    text = _join(grammar, stretches)
    if grammar.control_prefixes:
        text = _join(grammar, _between_control_lines(grammar, text))
    return text.strip()


def _join(grammar: Grammar, stretches: list[str]) -> str:
    """Close the gaps, less any partial tags that the text after a gap could complete."""
    kept = []
    for stretch in stretches[:-1]:
        end = len(stretch)
        while (at := stretch.rfind("<", 0, end)) >= 0 and grammar.partial.fullmatch(
            stretch, at, end
        ):
            end = at
        kept.append(stretch[:end])
    return "".join([*kept, stretches[-1]])


def _between_control_lines(grammar: Grammar, text: str) -> list[str]:
    stretches = []
    page = _Page()
    start = 0
    for line in _LINES.finditer(text):
        if line[0].lstrip().startswith(grammar.control_prefixes) and not page.fences(line[0]):
            stretches.append(text[start : line.start()])
            start = line.end()
        page.read(line[0])
    return [*stretches, text[start:]]


class _Page:
    """The visible text so far, read as Markdown just far enough to know what is quoted."""

    def __init__(self) -> None:
        self._line = ""
        self._margin = 0
        self._fence = ""
        self._span = 0
        self._span_quotes: str | None = None
        self._backticks = 0
        self._backslashes = 0

    def fences(self, line: str) -> bool:
        return bool(self._fence) and line.startswith(" " * self._margin)

    def quotes(self, tag: re.Match[str]) -> bool:
        name = (tag["name"] or COMMENT).lower()
        if self.fences(self._line):
            return True
        if self._backticks and not self._span:
            self._span_quotes = name
            return True
        in_span = self._span not in (0, self._backticks)
        return in_span and bool(tag["slash"]) and name == self._span_quotes

    def read(self, text: str) -> None:
        for token in _TOKENS.findall(text):
            if token[0] == "`":
                self._backticks += len(token) - self._backslashes % 2
            elif self._backticks:
                if self._span == self._backticks:
                    self._leave_span()
                elif not self._span:
                    self._span = self._backticks
                self._backticks = 0
            escapes = token[0] == "\\" and not self._span
            self._backslashes = self._backslashes + len(token) if escapes else 0
            if token == "\n":
                self._end_line(self._line)
                self._line = ""
            else:
                self._line = (self._line + token)[: MAX_FENCE_LINE + 1]

    def _leave_span(self) -> None:
        self._span, self._span_quotes = 0, None

    def _end_line(self, line: str) -> None:
        if not line.strip():
            self._leave_span()
            return
        column = len(line) - len(line.lstrip(" "))
        if column < self._margin:
            self._margin, self._fence = 0, ""
        if not self._fence and (marker := LIST_MARKER.match(line, column)):
            self._margin = column = marker.end()
        may_be_fence = column <= self._margin + 3 and len(line) <= MAX_FENCE_LINE
        if self._fence:
            self._leave_span()
            mark = line[column:].rstrip(" \t\r")
            if may_be_fence and mark.startswith(self._fence) and len(set(mark)) == 1:
                self._fence = ""
        elif may_be_fence and (opener := FENCE_OPENER.match(line, column)):
            self._leave_span()
            self._fence = opener[0]
