"""What a dialect may say about a frame, and the events that follow from it."""

import json
from collections.abc import Hashable, Iterator
from decimal import Decimal
from typing import Any

from spectre import Dispatch, Finish, SpectreError, Usage
from spectre.adapter import (
    Bounds,
    Descriptor,
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderReasoning,
    ProviderUsage,
)
from spectre_adapters.http._assembly import Assembly
from spectre_adapters.http._errors import one_line


class Reply:
    """The answer being decoded. Empty and `None` values are ignored, so pass on what came."""

    __slots__ = (
        "_assembly",
        "_bounds",
        "_counted",
        "_ended",
        "_events",
        "_finish",
        "_finishing",
        "_short",
    )

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        # No string of this many code points is too long for one delta.
        self._short = bounds.max_delta_bytes // 4
        self._events: list[ProviderEvent] = []
        self._assembly: Assembly | None = None
        self._finish: Finish | str | None = None
        self._finishing = False
        self._ended = False
        self._counted = False

    def text(self, text: str | None) -> None:
        """A piece of the answer."""
        if text:
            if len(text) <= self._short and not self._finishing:
                self._events.append(ProviderDelta(text))
            else:
                self._output(ProviderDelta, text)

    def reasoning(self, text: str | None) -> None:
        """A piece of reasoning. It is replayed as plain text, unless `trace` is used too."""
        if text:
            self._output(ProviderReasoning, text)

    def trace(
        self,
        key: Hashable,
        text: str | None = None,
        *,
        id: str | None = None,
        signature: str | None = None,
        encrypted: str | None = None,
    ) -> None:
        """Add to the trace kept under `key` for replay. Text is appended; the rest replaces."""
        self._assemble().add_trace(key, text or "", id=id, signature=signature, encrypted=encrypted)

    def tool_call(
        self,
        *,
        id: str | None = None,
        index: int | None = None,
        name: str | None = None,
        arguments: str | dict[str, Any] | None = None,
        signature: str | None = None,
    ) -> None:
        """A call or a fragment of one. `arguments` is a piece of JSON text, or the whole object."""
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
        self._assemble().add_call(id, index, name, arguments or "", signature)
        if arguments:
            self._output(ProviderArguments, arguments)

    def usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        reasoning_tokens: int | None = None,
        cost: Decimal | None = None,
    ) -> None:
        """Running totals, as `Usage` defines them. Report them after the frame's output."""
        # Every request has input, so a report of nothing but zeros is a placeholder.
        if not (input_tokens or output_tokens or cache_read_tokens or cache_write_tokens or cost):
            return
        try:
            usage = Usage(
                input_tokens=input_tokens or None,
                output_tokens=output_tokens,
                cache_read_tokens=cache_read_tokens,
                cache_write_tokens=cache_write_tokens,
                reasoning_tokens=reasoning_tokens,
                cost=cost,
            )
        except SpectreError as error:
            raise protocol_error(f"impossible usage ({error})") from None
        self._events.append(ProviderUsage(usage))
        self._counted = output_tokens is not None

    def stop(self, finish: Finish | str | None, *, final: bool = True) -> None:
        """Why the answer ended: a `Finish`, or the provider's word for a reason that is a failure.

        Reading goes on, for usage. Pass `final=False` if more output may follow as well.
        """
        if finish:
            # A routine "stop" in a trailing frame does not undo what was said before it.
            if self._finish is None or (
                isinstance(self._finish, Finish) and finish is not Finish.STOP
            ):
                self._finish = finish
            self._finishing = final

    def end(self) -> None:
        """This frame is the last. If no reason was given, it is `stop`."""
        self._ended = True

    def _assemble(self) -> Assembly:
        if self._assembly is None:
            self._assembly = Assembly(self._bounds.max_reply_bytes)
        return self._assembly

    def _output(
        self, kind: type[ProviderDelta | ProviderReasoning | ProviderArguments], text: str
    ) -> None:
        self._finishing = False
        if len(text) <= self._short:
            self._events.append(kind(text))
        else:
            self._events += map(kind, pieces(text, self._bounds.max_delta_bytes))

    def _completed(self, descriptor: Descriptor) -> ProviderCompleted:
        finish = self._finish or Finish.STOP
        # An answer that ended badly but was counted has a known bill, even with no output.
        dispatch = Dispatch.ANSWERED if self._counted else Dispatch.UNKNOWN
        if not isinstance(finish, Finish):
            raise SpectreError(
                "provider_error",
                f'the provider gave up on the answer with the reason "{one_line(finish)}": '
                "try again, or check the server's log",
                dispatch=dispatch,
            )
        assembly = self._assemble()
        cut_short = finish in (Finish.LENGTH, Finish.CONTENT_FILTER)
        calls = assembly.calls(descriptor, dispatch, cut_short=cut_short)
        if finish in (Finish.STOP, Finish.TOOL_CALLS):
            finish = Finish.TOOL_CALLS if calls else Finish.STOP
        return ProviderCompleted(finish, calls, assembly.traces())


def protocol_error(what: str) -> SpectreError:
    return SpectreError(
        "provider_protocol_error",
        f"check that base_url and the adapter suit this server, which sent {what}",
        dispatch=Dispatch.UNKNOWN,
    )


def pieces(text: str, limit: int) -> Iterator[str | bytes]:
    if limit < 4:
        # Some code points do not fit, and half a surrogate pair has no bytes to be split into.
        for character in text:
            if "\ud800" <= character <= "\udfff":
                yield character
            else:
                yield from (bytes([byte]) for byte in character.encode())
        return
    data = text.encode("utf-8", "surrogatepass")
    start = 0
    while start < len(data):
        end = start + limit
        while end < len(data) and data[end] & 0xC0 == 0x80:
            end -= 1
        yield data[start:end].decode("utf-8", "surrogatepass")
        start = end
