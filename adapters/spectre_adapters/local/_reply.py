"""From a stream of tokens to the text that may be shown."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Gives each character once it is whole, though a token may end in the middle of one.

    `after` is the tokens that the text goes on from. It must begin with a whole character.
    """

    def __init__(self, decode: Callable[[list[int]], str], after: Sequence[int] = ()) -> None:
        self._decode = decode
        # Keep the tokens that were just decoded as context, because a tokenizer strips the leading
        # space from the first token that it decodes.
        self._given = list(after)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._unseen()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._given, self._waiting = self._waiting, []
        return text

    def rest(self, *, cut: bool) -> str:
        """What was still waiting, less the half character that a `cut` may have left."""
        return self._unseen().rstrip(_REPLACEMENT) if cut else self._unseen()

    def _unseen(self) -> str:
        seen = self._decode(self._given)
        text = self._decode(self._given + self._waiting)
        # Byte-fallback decoders spoil a whole run of bytes for one bad byte at its end.
        return text[len(seen) :] if text.startswith(seen) else self._decode(self._waiting)


class StopStrings:
    """Passes text up to the first stop string, holding back whatever might begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def add(self, text: str) -> str:
        if self.found:
            return ""
        text = self.held + text
        # The match that ends first wins, so the result does not depend on the tokens' lengths.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.found, self.held = True, ""
            return text[: min(matches)[1]]
        safe = 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]
