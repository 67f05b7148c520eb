"""A Run's deltas as one text, for a reader that can only append to what it has."""

_BLANK_LINE = 2


class JoinedText:
    """Owns the deltas of the current step. Each method returns what the reader is to append."""

    __slots__ = ("_held", "_held_step", "_shown", "_step")

    def __init__(self) -> None:
        self._step = 1
        self._shown: list[str] = []
        # White space that opens a later step waits, since it counts towards the blank line.
        self._held_step = 1
        self._held: list[str] = []

    def add(self, text: str, step: int) -> str:
        """A delta, after a blank line if it begins another step."""
        if step == self._step:
            self._shown.append(text)
            return text
        if step != self._held_step:
            self._held_step, self._held = step, []
        self._held.append(text)
        return "" if text.isspace() else self._begin("".join(self._held), step)

    def rest(self, answer: str, step: int) -> str:
        """What the Result's text has beyond the deltas of its step, if it begins with them."""
        if step != self._step:
            return self._begin(answer, step)
        shown = "".join(self._shown)
        return answer[len(shown) :] if answer.startswith(shown) else ""

    def _begin(self, text: str, step: int) -> str:
        gap = gap_between("".join(self._shown), text)
        self._step, self._shown = step, [text]
        return gap + text


def gap_between(before: str, after: str) -> str:
    """The line breaks that two steps' texts lack for a blank line to stand between them."""
    if not (before.strip() and after):
        return ""
    space = before[len(before.rstrip()) :] + after[: len(after) - len(after.lstrip())]
    return "\n" * (_BLANK_LINE - space.count("\n"))
