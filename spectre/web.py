"""ASGI responses that serve a Run to a browser. docs/web.md is the guide.

There are no routes here: the host authenticates, picks the key, and returns one of these.
"""

from collections.abc import Callable

import spectre
import spectre.aio
from spectre._errors import checks
from spectre._web import formats
from spectre._web.response import RunResponse, Scope
from spectre._web.ui_message import UIMessage

__all__ = ["EventStream", "UIMessageStream"]


class EventStream(RunResponse):
    """A Run as server-sent events, from the request's `Last-Event-ID`, or else from `after`.

    A client that leaves does not cancel the Run. `heartbeat` is the longest silence, in seconds.
    Tokens and cost are sent only with `show_usage`, what tools return only with
    `show_tool_results`, and the model's reasoning only with `reasoning`. An error is sent as its
    code and a stock sentence, or what `error_message` makes of it.
    """

    def __init__(
        self,
        run: spectre.Run | spectre.aio.Run,
        *,
        after: str | None = None,
        heartbeat: float = 15,
        reasoning: bool = False,
        show_tool_results: bool = False,
        show_usage: bool = False,
        error_message: Callable[[spectre.SpectreError], str] | None = None,
    ) -> None:
        disclosure = formats.Disclosure(reasoning, show_tool_results, show_usage, error_message)
        super().__init__(run, heartbeat, disclosure)
        self._after = after

    def _format(self) -> formats.Format:
        return formats.Events(self._disclosure)

    def _cursor(self, scope: Scope) -> str | None:
        # A reconnecting browser repeats its URL, so the header is the newer of the two.
        header: bytes = dict(scope["headers"]).get(b"last-event-id", b"")
        return header.decode("latin-1") or self._after or None


class UIMessageStream(RunResponse):
    """A Run as a UI message stream of the Vercel AI SDK: its finished steps, and then the rest.

    The response ends early when the Run waits for an approval or an answer, with `waiting_step` in
    the message's metadata. Pass that as `after_step` to answer the request that brings them.

    Replaced text is taken back with a `reset-step` chunk. For an SDK too old to know that one,
    `reset_step=False` leaves the text and puts a `data-reset` part after it. The other options are
    those of `EventStream`.
    """

    def __init__(
        self,
        run: spectre.Run | spectre.aio.Run,
        *,
        message_id: str | None = None,
        after_step: int | None = None,
        reset_step: bool = True,
        heartbeat: float = 15,
        reasoning: bool = False,
        show_tool_results: bool = False,
        show_usage: bool = False,
        error_message: Callable[[spectre.SpectreError], str] | None = None,
    ) -> None:
        disclosure = formats.Disclosure(reasoning, show_tool_results, show_usage, error_message)
        super().__init__(run, heartbeat, disclosure)
        if not (after_step is None or checks.is_count(after_step)):
            raise checks.invalid("after_step", "the `waiting_step` of a message", after_step)
        # The SDK replaces a message of the same id, and a Run's id is often that of the question.
        self._message_id = (
            f"answer-{run.id}" if message_id is None else checks.name("message_id", message_id)
        )
        self._after_step = after_step or 0
        self._reset_step = reset_step
        self.raw_headers.append((b"x-vercel-ai-ui-message-stream", b"v1"))

    def _format(self) -> formats.Format:
        return UIMessage(
            self._disclosure,
            self._run.id,
            message_id=self._message_id,
            after_step=self._after_step,
            reset_step=self._reset_step,
        )
