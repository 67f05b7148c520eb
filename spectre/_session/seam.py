"""Joining the text of an answer that was cut to what a second call adds to it."""

import re

import attrs

# The last word may itself have been cut, and models go on badly from a space or from half a word.
_LAST_WORD = re.compile(r"\S*\s+")


def whole_words(text: str) -> str:
    """The part of a cut text from which a model can go on."""
    last = _LAST_WORD.match(text[::-1])
    return text[: len(text) - last.end()] if last else ""


@attrs.define
class Seam:
    """Gives out `prefix` once, followed by the new text, whether or not the server repeats it."""

    _prefix: str
    _matched: int = 0

    def feed(self, text: str) -> str | None:
        """All of the text so far, or `None` while it could still be an echo."""
        start, prefix = self._matched, self._prefix
        if text.startswith(prefix[start:]):
            return prefix[:start] + text
        if prefix.startswith(text, start):
            self._matched += len(text)
            return None
        return prefix + prefix[:start] + text

    def finish(self) -> str:
        """The reply has ended with nothing new."""
        return self._prefix
