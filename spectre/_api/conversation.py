"""The handle on one stored conversation: an address, good in any process on the same store."""

from typing import Literal, Unpack

from spectre._admission.requests import CheckedRequest, Prepared, Requests
from spectre._api.calls import KeyCalls
from spectre._api.conversation_follower import ConversationFollower
from spectre._api.follower import Follower
from spectre._api.run import Run
from spectre._api.stream import Stream
from spectre._control.conversations import Conversations
from spectre._control.reading import Reading
from spectre._errors import checks
from spectre._request.chat import Prompt
from spectre._request.options import Options
from spectre._values.conversation import IfBusy, Turn
from spectre._values.messages import Message
from spectre._values.result import Result
from spectre._values.status import has_outcome


class Conversation:
    """A chain of one key's Runs, each of which is sent the messages of those before it.

    One turn is live at a time, across all workers, in the order in which they were accepted. It
    comes into being with its first message. Get one from `Instance.conversation`.
    """

    __slots__ = ("_calls", "_conversations", "_id", "_reading", "_requests")

    def __init__(
        self,
        conversation_id: str,
        calls: KeyCalls,
        requests: Requests,
        reading: Reading,
        conversations: Conversations,
    ) -> None:
        self._id = checks.name("a conversation's id", conversation_id)
        self._calls = calls
        self._requests = requests
        self._reading = reading
        self._conversations = conversations

    @property
    def id(self) -> str:
        """The name that its key knows it by."""
        return self._id

    def __repr__(self) -> str:
        return f"<spectre.Conversation id={self._id!r}>"

    async def _turn(
        self, prompt: Prompt | Prepared, if_busy: object, replacing: object, options: Options
    ) -> CheckedRequest:
        # These are refused before a pipe in the prompt is used up.
        choice = checks.member(IfBusy, "if_busy", if_busy)
        replaced = None if replacing is None else checks.name("replacing", replacing)
        request = await self._requests.generation(prompt, options)
        return request.as_turn(self._id, choice, replaced)

    async def start(
        self,
        prompt: Prompt | Prepared,
        *,
        if_busy: Literal["queue", "reject", "cancel"] = "queue",
        replacing: str | None = None,
        **options: Unpack[Options],
    ) -> Run:
        """Add a turn that goes on by itself. `prompt` is only the new message, or messages.

        While an earlier turn is unfinished, `if_busy` decides: `"queue"` waits for it, `"reject"`
        raises `conversation_busy`, and `"cancel"` cancels the live one. A message that is queued
        while a turn waits for a person cancels that turn.

        `replacing` is the `run_id` of a turn that leaves the history, with all that came after it.
        They come back if this turn stays out of the history. Raises `turn_replaced` if that one has
        left already.

        If `run_id` names a turn of the same message and options, that one is returned instead.
        """
        request = await self._turn(prompt, if_busy, replacing, options)
        return await self._calls.start(request, options.get("run_id"))

    async def stream(
        self,
        prompt: Prompt | Prepared,
        *,
        if_busy: Literal["queue", "reject", "cancel"] = "queue",
        replacing: str | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """Add a turn as `start` does, and return its Stream. It is sent once that is read."""
        request = await self._turn(prompt, if_busy, replacing, options)
        return await self._calls.stream(request, options.get("run_id"))

    async def generate(
        self,
        prompt: Prompt | Prepared,
        *,
        if_busy: Literal["queue", "reject", "cancel"] = "queue",
        replacing: str | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """Add a turn as `start` does, and return its Result. Cancelling this cancels the turn."""
        request = await self._turn(prompt, if_busy, replacing, options)
        return await self._calls.result(request, options.get("run_id"))

    async def turns(self, *, limit: int | None = None, before: str | None = None) -> list[Turn]:
        """Its turns, oldest first, without those that were replaced.

        With `limit`, only the newest so many are read. `before` is the `run_id` of a later turn.
        """
        return await self._conversations.turns(self._calls.key, self._id, limit, before)

    async def messages(self) -> list[Message]:
        """The history: the messages of the turns that have ended, up to the first that has not."""
        messages: list[Message] = []
        for turn in await self.turns():
            if not has_outcome(turn.status):
                break
            messages += turn.messages if turn.in_history else ()
        return messages

    def follow(self, after: str | None = None, *, reasoning: bool = False) -> Follower:
        """The events of all its turns, from the first or after a `cursor`.

        `TurnAdded` announces each turn. Then come that Run's events, once those before it have
        ended. It waits for more while the conversation is idle, and ends when that is deleted.
        """
        self._reading.lifecycle.check_open()
        terms = (self._reading, self._conversations, self._calls.key, self._id, after)
        return ConversationFollower(*terms, reasoning=bool(reasoning))

    async def delete(self) -> None:
        """Cancel its unfinished turns, and erase them all. What they spent stays in the ledger.

        It is safe to repeat, and a later message begins a new conversation under the same id.
        """
        await self._conversations.delete(self._calls.key, self._id)
