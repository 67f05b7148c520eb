"""One Run's choice of markup and extensions, and the two lanes that follow from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spectre._sanitize import terminal
from spectre._sanitize.extensions import Extended, Extension, extend_terminal, select
from spectre._sanitize.grammar import compile_grammar
from spectre._sanitize.incremental import Incremental, Screen, Silent, Verbatim
from spectre._sanitize.markup import Markup


class Sanitizer:
    """Immutable and cheap to build. With a `markup` of None, only the extensions run.

    Raises `invalid_sanitizer` if an extension's methods do not fit the contract or its options.
    """

    __slots__ = ("_grammar", "_selection")

    def __init__(
        self,
        markup: Markup | None,
        extensions: Sequence[tuple[str, Extension, Mapping[str, Any]]],
        *,
        structured: bool,
    ) -> None:
        self._grammar = None if markup is None else compile_grammar(markup, structured)
        self._selection = tuple(select(*extension) for extension in extensions)

    @property
    def streamable(self) -> bool:
        return all(selected.streamable for selected in self._selection)

    def terminal(self, raw: str, *, cut_short: bool) -> str:
        """The Result's text. `cut_short` says that a limit or a filter ended the reply."""
        return self.extend(self.built_in(raw, cut_short=cut_short))

    def built_in(self, raw: str, *, cut_short: bool) -> str:
        """The first half of `terminal`, which runs none of the host's code."""
        if self._grammar is None:
            return raw
        return terminal.sanitize(self._grammar, raw, cut_short=cut_short)

    def extend(self, text: str) -> str:
        """The second half of `terminal`. Raises `sanitizer_failed` if an extension fails."""
        return extend_terminal(self._selection, text)

    def reasoning(self, raw: str, *, cut_short: bool) -> str:
        """What the reply's reasoning blocks held, for the Result. Extensions do not see it."""
        if self._grammar is None:
            return ""
        return terminal.reasoning(self._grammar, raw, cut_short=cut_short)

    def incremental(self, on_reasoning: Callable[[str], None] | None = None) -> Incremental:
        """A fresh lane for one attempt, which releases nothing unless `streamable`.

        The lane calls `on_reasoning` with each piece of `reasoning`, from within `feed` and
        `finish`. No piece is empty.

        Raises `sanitizer_failed` if an extension's `init_stream` raises.
        """
        if not self.streamable:
            return Silent()
        lane: Incremental
        lane = Verbatim() if self._grammar is None else Screen(self._grammar, on_reasoning)
        for selected in self._selection:
            lane = Extended(lane, selected)
        return lane
