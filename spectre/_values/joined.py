"""A Run's deltas as one text, for a reader that can only append to what it has."""

_BLANK_LINE = 2


class JoinedText:
    """Owns the deltas since the last tool call. Methods return what the reader is to append."""

    __slots__ = ("_before", "_called_in", "_shown")

    def __init__(self) -> None:
        self._shown: list[str] = []
        self._before: str | None = None  # The text before a tool call, until more follows it.
        self._called_in = 0

    def note_tool_call(self, step: int) -> None:
        """Text that follows is another answer. A step that was only paused has no such break."""
        if self._before is None:
            self._before = "".join(self._shown)
        self._shown, self._called_in = [], step

    def add(self, text: str) -> str:
        self._shown.append(text)
        if self._before is None:
            return text
        # Hold back white space at the start of a later step, since it is part of the blank line
        # before it.
        return "" if text.isspace() else self._after_gap("".join(self._shown))

    def rest(self, answer: str, step: int) -> str:
        """What the Result's text has beyond the deltas, if it begins with them."""
        if step == self._called_in:  # A step that calls tools has released all of its text.
            return ""
        if self._before is not None:
            return self._after_gap(answer)
        shown = "".join(self._shown)
        return answer[len(shown) :] if answer.startswith(shown) else ""

    def _after_gap(self, text: str) -> str:
        before, self._before = self._before or "", None
        if not (before.strip() and text):
            return text
        space = before[len(before.rstrip()) :] + text[: len(text) - len(text.lstrip())]
        return "\n" * (_BLANK_LINE - space.count("\n")) + text
