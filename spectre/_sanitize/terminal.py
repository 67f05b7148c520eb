"""The terminal lane: the whole reply at once. Its text and reasoning are the Result's."""

import re

import attrs

from spectre._sanitize.grammar import (
    BETWEEN_THOUGHTS,
    FENCE_OPENER,
    JSON_FENCE,
    LINE_OPENINGS,
    LIST_MARKER,
    LOOKAHEAD,
    MAX_FENCE_LINE,
    Grammar,
    Tag,
    may_hold_tag,
)

_LINES = re.compile(r".*\n|.+")
_TOKENS = re.compile(r"\n|`+|\\+|[^\n`\\]+")
_SPACE = re.compile(r"\s*")


@attrs.frozen
class _HiddenBlock:
    name: str
    content: str
    closed: bool


def sanitize(grammar: Grammar, raw: str, *, cut_short: bool) -> str:
    stretches, _ = _divide(grammar, raw, cut_short)
    if not grammar.leading_only:
        return _assemble(grammar, stretches)
    text, ending = stretches[0].lstrip(), grammar.ending
    if fence := JSON_FENCE.match(text):
        text, ending = text[fence.end() :], grammar.fenced_ending
    end = ending.whole.search(text, max(0, len(text) - LOOKAHEAD))
    return (text[: end.start()] if end else text).strip()


def reasoning(grammar: Grammar, raw: str, *, cut_short: bool) -> str:
    _, blocks = _divide(grammar, raw, cut_short)
    thoughts = (
        sanitize(within, block.content, cut_short=not block.closed)
        for block in blocks
        if (within := grammar.within(block.name))
    )
    return BETWEEN_THOUGHTS.join(filter(None, thoughts))


def _divide(grammar: Grammar, raw: str, cut_short: bool) -> tuple[list[str], list[_HiddenBlock]]:
    """The text between one removal and the next, and the blocks that were removed."""
    blocks: list[_HiddenBlock] = []
    start = 0
    if grammar.starts_in:
        block, start = _read_block(grammar, grammar.starts_in, raw, 0)
        blocks.append(block)
    if grammar.leading_only:
        return [_after_leading_blocks(grammar, raw, start, blocks)], blocks
    if not may_hold_tag(raw):
        return [raw[start:]], blocks
    return _visible_stretches(grammar, raw, start, cut_short, blocks), blocks


def _read_block(grammar: Grammar, name: str, raw: str, start: int) -> tuple[_HiddenBlock, int]:
    """The block whose content begins at `start`, and where the text after it begins."""
    if closer := grammar.closers[name].search(raw, start):
        return _HiddenBlock(name, raw[start : closer.start()], closed=True), closer.end()
    return _HiddenBlock(name, raw[start:], closed=False), len(raw)


def _after_leading_blocks(
    grammar: Grammar, raw: str, position: int, blocks: list[_HiddenBlock]
) -> str:
    while (space := _SPACE.match(raw, position)) and (match := grammar.tag.match(raw, space.end())):
        tag, position = grammar.identify(match), match.end()
        if tag.opens_block:
            block, position = _read_block(grammar, tag.name, raw, position)
            blocks.append(block)
    return raw[position:]


def _visible_stretches(
    grammar: Grammar, raw: str, start: int, cut_short: bool, blocks: list[_HiddenBlock]
) -> list[str]:
    stretches: list[str] = []
    page = _Page(grammar)
    never_closed: set[str] = set()
    position = read = start
    while match := grammar.tag.search(raw, position):
        page.read(raw[read : match.start()])
        read, position = match.span()
        tag = grammar.identify(match)
        if page.keeps(tag):
            continue
        before = slice(start, match.start())
        if tag.opens_block:
            if tag.name in never_closed:
                continue
            block, after = _read_block(grammar, tag.name, raw, position)
            if not (block.closed or cut_short) and (
                never_closed or _assemble(grammar, [*stretches, raw[before], ""]).strip()
            ):
                never_closed.add(tag.name)
                continue
            blocks.append(block)
            position = after
        if grammar.reasoning_only and (space := _SPACE.match(raw, position)):
            position = space.end()
        stretches.append(raw[before])
        start = read = position
    return [*stretches, raw[start:]]


def _assemble(grammar: Grammar, stretches: list[str]) -> str:
    text = _join(grammar, stretches)
    if grammar.control_prefixes:
        text = _join(grammar, _between_control_lines(grammar, text))
    return text if grammar.reasoning_only else text.strip()


def _join(grammar: Grammar, stretches: list[str]) -> str:
    """Join the stretches. An incomplete tag at the end of one is removed, since the next stretch
    could complete it.
    """
    kept = []
    for stretch in stretches[:-1]:
        start = end = 0
        for run in grammar.partials.finditer(stretch):
            if run.start() > end:
                start = run.start()
            end = run.end()
        kept.append(stretch[:start] if end == len(stretch) else stretch)
    return "".join([*kept, stretches[-1]])


def _between_control_lines(grammar: Grammar, text: str) -> list[str]:
    stretches = []
    page = _Page(grammar)
    start = 0
    for line in _LINES.finditer(text):
        if line[0].lstrip().startswith(grammar.control_prefixes) and not page.fences(line[0]):
            stretches.append(text[start : line.start()])
            start = line.end()
        page.read(line[0])
    return [*stretches, text[start:]]


class _Page:
    """The visible text so far, read as Markdown just far enough to know what is quoted."""

    def __init__(self, grammar: Grammar) -> None:
        self._reasoning_only = grammar.reasoning_only
        self._line = ""
        self._margin = 0
        self._fence = ""
        self._span = 0
        self._span_quotes: str | None = None
        self._backticks = 0
        self._backslashes = 0

    def fences(self, line: str) -> bool:
        return bool(self._fence) and line.startswith(" " * self._margin)

    def keeps(self, tag: Tag) -> bool:
        """Whether a tag that came next would be part of the text."""
        if self._reasoning_only and not tag.is_marker:
            return self.fences(self._line) or not tag.opens_block or self._line not in LINE_OPENINGS
        if self.fences(self._line):
            return not self._ends_fence(self._line)
        if self._reasoning_only:
            return self._span != self._backticks
        if self._backticks and not self._span:
            self._span_quotes = tag.name
            return True
        in_span = self._span not in (0, self._backticks)
        return in_span and tag.continues_quote and tag.name == self._span_quotes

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

    def _ends_fence(self, line: str) -> bool:
        column = len(line) - len(line.lstrip(" "))
        mark = line[column:].rstrip(" \t\r")
        fits = column <= self._margin + 3 and len(line) <= MAX_FENCE_LINE
        return fits and mark.startswith(self._fence) and len(set(mark)) == 1

    def _end_line(self, line: str) -> None:
        if self._reasoning_only:  # A stray backtick must not quote the lines after it.
            self._leave_span()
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
            if self._ends_fence(line):
                self._fence = ""
        elif may_be_fence and (opener := FENCE_OPENER.match(line, column)):
            self._leave_span()
            self._fence = opener[0]
