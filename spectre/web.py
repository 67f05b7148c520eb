"""ASGI responses that serve a Run or a conversation to a browser. docs/web.md is the guide.

There are no routes here: the host authenticates, picks the key, and returns one of these.
"""

from collections.abc import Callable
from typing import Any

import attrs

import spectre
import spectre.aio
from spectre._errors import checks
from spectre._web import formats, history, ui_commands, ui_history, ui_request
from spectre._web.disclosure import BadRequest, Disclosure
from spectre._web.event_source import ServerSentEvents
from spectre._web.history import AnyChat
from spectre._web.response import (
    STATUSES,
    AnyRun,
    FollowingResponse,
    Response,
    Scope,
    WholeResponse,
    check_heartbeat,
)
from spectre._web.ui_message import UIMessage

__all__ = ["EventStream", "UIChat", "UIMessageStream"]

_A_RUN = "a Run of spectre or spectre.aio, as from `await instance.start(...)`"


class EventStream(FollowingResponse):
    """A Run or a Conversation as server-sent events, from `Last-Event-ID` or else from `after`.

    With no cursor, a conversation begins with a `history` event that holds its finished turns. Its
    response stays open between turns, and ends when it is deleted.

    A client that leaves does not cancel the Run. `heartbeat` is the longest silence, in seconds.
    Tokens and cost are sent only with `show_usage`, what tools return only with
    `show_tool_results`, and the model's reasoning only with `reasoning`. An error is sent as its
    code and a stock sentence, or what `error_message` makes of it.
    """

    def __init__(
        self,
        run: spectre.Run | spectre.aio.Run | spectre.Conversation | spectre.aio.Conversation,
        *,
        after: str | None = None,
        heartbeat: float = 15,
        reasoning: bool = False,
        show_tool_results: bool = False,
        show_usage: bool = False,
        error_message: Callable[[spectre.SpectreError], str] | None = None,
    ) -> None:
        disclosure = Disclosure(reasoning, show_tool_results, show_usage, error_message)
        if not isinstance(run, AnyRun | AnyChat):
            raise checks.invalid("run", f"{_A_RUN}, or a Conversation", run)
        super().__init__(run, heartbeat, disclosure)
        self._after = after

    def _format(self) -> formats.Format:
        return ServerSentEvents(self._disclosure, isinstance(self._source, AnyChat))

    def _cursor(self, scope: Scope) -> str | None:
        # A reconnecting browser repeats its URL, so the header is the newer of the two.
        header: bytes = dict(scope["headers"]).get(b"last-event-id", b"")
        return header.decode("latin-1") or self._after or None


class UIMessageStream(FollowingResponse):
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
        disclosure = Disclosure(reasoning, show_tool_results, show_usage, error_message)
        if not isinstance(run, AnyRun):
            raise checks.invalid("run", f"{_A_RUN} (UIChat serves a conversation)", run)
        super().__init__(run, heartbeat, disclosure)
        if not (after_step is None or checks.is_count(after_step)):
            raise checks.invalid("after_step", "the `waiting_step` of a message", after_step)
        self._message_id = ui_request.answer_id(run.id)
        if message_id is not None:
            self._message_id = checks.name("message_id", message_id)
        self._after_step = after_step or 0
        self._reset_step = reset_step
        self.raw_headers.append((b"x-vercel-ai-ui-message-stream", b"v1"))

    def _format(self) -> formats.Format:
        return UIMessage(
            self._disclosure,
            self._source.id,
            message_id=self._message_id,
            after_step=self._after_step,
            reset_step=self._reset_step,
        )


class UIChat:
    """One key's conversations, for the AI SDK's `useChat`. The options are `UIMessageStream`'s.

    Each method returns a response. A bad request, a conflict with another tab and a lack of money
    or room are responses too, with a status of 400 or more. Any other `SpectreError`, such as
    `unknown_model`, is the application's to mend, and is raised.
    """

    def __init__(
        self,
        user: spectre.Instance | spectre.aio.Instance,
        *,
        reset_step: bool = True,
        heartbeat: float = 15,
        reasoning: bool = False,
        show_tool_results: bool = False,
        show_usage: bool = False,
        error_message: Callable[[spectre.SpectreError], str] | None = None,
    ) -> None:
        if not isinstance(user, ui_commands.AnyUser):
            wanted = "an Instance of spectre or spectre.aio, as from `runtime.instance(key)`"
            raise checks.invalid("user", wanted, user)
        self._user = user
        self._disclosure = Disclosure(reasoning, show_tool_results, show_usage, error_message)
        self._options: dict[str, Any] = {
            **attrs.asdict(self._disclosure, recurse=False),
            "reset_step": reset_step,
            "heartbeat": check_heartbeat(heartbeat),
        }

    async def load(self, chat_id: str) -> Response:
        """The conversation as a JSON list of the SDK's `UIMessage` objects.

        It ends with a message of the user's only if that turn is unfinished: `resume` has the rest.
        """
        try:
            turns = await history.read(self._conversation(chat_id))
        except spectre.SpectreError as error:
            return self._refuse(error)
        return WholeResponse(200, list(ui_history.messages(turns, self._disclosure)))

    async def resume(self, chat_id: str) -> Response:
        """The live turn's answer as a stream from its start, or 204 if every turn has ended."""
        try:
            turn = await ui_commands.live_turn(self._conversation(chat_id))
        except spectre.SpectreError as error:
            return self._refuse(error)
        if turn is None:
            return WholeResponse(204)
        return UIMessageStream(self._user.run(turn.run_id), **self._options)

    async def send(self, body: object, **options: Any) -> Response:
        """Act on the parsed body of the SDK's POST, and stream the answer.

        A new message begins a turn, and an edit or a regeneration replaces one, with these options
        of `Conversation.start`. Approvals and tools' outputs go to the turn that waits for them, so
        every `Tool` in `tools` is given `waits=True`. The page's other messages are ignored.
        """
        try:
            chat_id, wanted = ui_request.read(body)
            chat, step = self._conversation(chat_id), None
            if isinstance(wanted, ui_request.Decide):
                run, step = await ui_commands.decide(self._user, chat, wanted), wanted.step
            else:
                run = await ui_commands.start(self._user, chat, wanted, options)
        except spectre.SpectreError as error:
            return self._refuse(error)
        return UIMessageStream(run, after_step=step, **self._options)

    def _conversation(self, chat_id: str) -> AnyChat:
        with ui_request.blaming_the_page():
            checks.name("the chat's id", chat_id)
        return self._user.conversation(chat_id)

    def _refuse(self, error: spectre.SpectreError) -> Response:
        status = 400 if isinstance(error, BadRequest) else STATUSES.get(error.code)
        if status is None:
            raise error
        return WholeResponse(status, {"error": self._disclosure.error(error)})
