"""The order in which a reply's traces, text and calls came.

A layout holds no content, only counts. So it stays right when calls get other ids, and a message
that is made with it can never show text that the sanitizer took out of the Result.
"""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from spectre._values.messages import Part, Reasoning, Text, ToolCall

Layout: TypeAlias = tuple[tuple[str, int], ...]
"""Pairs of a kind and a count: of traces for "reasoning", of calls for "tool_call", and otherwise
of characters. The kind of a text is its phase, or "text". Empty means traces, text, calls."""

_NOT_TEXT = ("reasoning", "tool_call")


def arrange(
    layout: Layout, traces: Sequence[Reasoning], text: str, calls: Sequence[ToolCall]
) -> list[Part]:
    """The parts in order. What the layout has no place for goes where it would without one.

    A text that is only white space is left out, since vendors refuse to be sent one.
    """
    left = {"reasoning": iter(traces), "tool_call": iter(calls)}
    texts = texts_of(layout, text)
    unplaced = [Text(text)] if text.strip() and not texts else []
    pieces, parts = iter(texts), list[Part]()
    for kind, count in layout:
        if kind in left:
            parts += itertools.islice(left[kind], count)
        elif (piece := next(pieces)).strip():
            parts.append(Text(piece, phase=None if kind == "text" else kind))
    return [*left["reasoning"], *parts, *unplaced, *left["tool_call"]]


def texts_of(layout: Layout, text: str) -> list[str]:
    """The text in one piece for each of its places. The last place takes all that is left."""
    starts = [0, *itertools.accumulate(_text_counts(layout))][:-1]
    return [text[start:end] for start, end in itertools.zip_longest(starts, starts[1:])]


def in_characters(layout: Layout, text: str) -> Layout:
    """A decoder's layout, which counts text in UTF-16 code units.

    The first place takes what the decoder did not count: the start of an answer that it continued.
    """
    if not (counts := _text_counts(layout)):
        return layout
    units = text.encode("utf-16-le")
    end, sizes = len(units), []
    for count in reversed(counts[1:]):
        start = max(end - 2 * count, 0)
        sizes.append(len(units[start:end].decode("utf-16-le", "ignore")))
        end = start
    return _resized(layout, [len(text) - sum(sizes), *reversed(sizes)])


def refitted(layout: Layout, text: str, pieces: Sequence[str]) -> Layout:
    """The layout of a sanitized text, given each piece but the last as sanitized on its own.

    If markup spans two pieces, they may not be found. Their text then joins a later piece.
    """
    start, sizes = 0, []
    for piece in map(str.strip, pieces):
        first = _after_space(text, start)
        found = piece and text.startswith(piece, first)
        end = _after_space(text, first + len(piece)) if found else start
        sizes.append(end - start)
        start = end
    return _resized(layout, [*sizes, len(text) - start])


def _after_space(text: str, position: int) -> int:
    while text[position : position + 1].isspace():
        position += 1
    return position


def _text_counts(layout: Layout) -> list[int]:
    return [count for kind, count in layout if kind not in _NOT_TEXT]


def _resized(layout: Layout, sizes: Sequence[int]) -> Layout:
    each = iter(sizes)
    return tuple((kind, count if kind in _NOT_TEXT else next(each)) for kind, count in layout)
