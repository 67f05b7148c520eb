"""The steps of the incremental lane that hold visible text until its fate is known."""

from spectre._sanitize.grammar import LOOKAHEAD, Grammar, may_hold_tag
from spectre._sanitize.quoting import Quoting


class PartialTags:
    """Holds back incomplete tags at the end of the text. If a tag or a block is removed right after
    them, they are removed too, so that the text on both sides cannot join into a new tag.

    A run of them that is longer than the lookahead can be neither held nor released. Leaving out
    just that run would change how later steps read the rest, so nothing more is streamed after it.
    """

    __slots__ = ("_earlier", "_grammar", "last", "overflowed")

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        # Only the last partial can still grow, so the earlier ones are not scanned again.
        self._earlier = ""
        self.last = ""
        self.overflowed = False

    def feed(self, text: str) -> str:
        if self.overflowed:
            return ""
        earlier, text = self._earlier, self.last + text
        self.cut()
        if not may_hold_tag(text):
            return text
        for run in self._grammar.partials.finditer(text):
            start, end = run.span()
            before, carried = (earlier, "") if start else ("", earlier)
            if len(carried) + end - start > LOOKAHEAD:
                self.overflowed = True
                return before + text[:start]
            if end == len(text):
                last = run.start("last")
                self._earlier, self.last = carried + text[start:last], text[last:]
                return before + text[:start]
        return earlier + text

    def cut(self) -> None:
        self._earlier = self.last = ""

    def finish(self) -> str:
        return self._earlier + self.last


class ControlLines:
    """Holds the start of each line until it is known whether a control prefix begins it."""

    __slots__ = ("_keep", "_partials", "_prefixes", "_quoting", "_start")

    def __init__(self, grammar: Grammar) -> None:
        self._prefixes = grammar.control_prefixes
        self._quoting = Quoting(grammar)
        self._partials = PartialTags(grammar)
        self._start = ""
        self._keep: bool | None = None

    def feed(self, text: str) -> str:
        *ended, rest = text.split("\n")
        released = [self._take(part, "\n") for part in ended]
        return "".join([*released, self._take(rest, "")])

    def finish(self) -> str:
        return self._partials.feed(self._start) + self._partials.finish()

    def _take(self, part: str, newline: str) -> str:
        text = part if self._keep is not None else self._decide(part, bool(newline))
        released = self._partials.feed(text + newline) if self._keep else ""
        self._quoting.see(part + newline)
        if newline:
            self._keep = None
        return released

    def _decide(self, part: str, ended: bool) -> str:
        line, self._start = self._start + part, ""
        content = line.lstrip()
        line = line[: min(len(line) - len(content), LOOKAHEAD)] + content
        if content.startswith(self._prefixes):
            self._keep = self._quoting.in_fence(line)
            if not self._keep:
                self._partials.cut()
        elif ended or not any(prefix.startswith(content) for prefix in self._prefixes):
            self._keep = True
        else:
            self._start = line
        return line
