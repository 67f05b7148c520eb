"""A stored conversation and its turns, as their readers see them."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum

import attrs

from spectre._values.messages import Message, Role
from spectre._values.rate import WaitsFor, line_name
from spectre._values.states import RunState
from spectre._values.status import RunStatus
from spectre._values.turn import Logged

_LONGEST_TITLE = 80


class IfBusy(StrEnum):
    """What a new message does while an earlier turn of its conversation is unfinished.

    `queue` waits for that turn, `reject` raises `conversation_busy`, and `cancel` cancels the live
    turn and then waits for any that are queued behind it.
    """

    QUEUE = "queue"
    REJECT = "reject"
    CANCEL = "cancel"


@attrs.frozen(kw_only=True)
class Turn:
    """One message of a conversation, with all that came of it.

    `messages` are the `prompt` and then, once the turn has ended, whatever it added. They are sent
    with later turns if it is `in_history`, which it is not if it was refused before any output, or
    stopped before it was ever sent. Pass `cursor` to `Conversation.follow` to read the turns
    that come after this one.
    """

    prompt: tuple[Message, ...]
    messages: tuple[Message, ...]
    in_history: bool
    status: RunStatus = attrs.field(repr=False)
    cursor: str = attrs.field(repr=False)
    _entries: tuple[Logged, ...] = attrs.field(default=(), eq=False, repr=False, alias="_entries")
    """Those of a turn that has ended, from which `spectre.web` replays it."""

    @property
    def run_id(self) -> str:
        """The id of the turn's Run."""
        return self.status.id

    @property
    def state(self) -> RunState:
        """The state of the turn's Run."""
        return self.status.state


@attrs.frozen(kw_only=True)
class ConversationStatus:
    """A conversation in a listing.

    `title` is the start of its first message, and `updated_at` is when its newest one came. Pass
    `position` as `before=` to list the conversations that are older than this one.
    """

    id: str
    title: str = attrs.field(repr=False)
    created_at: datetime
    updated_at: datetime
    position: str = attrs.field(eq=False, repr=False)


def title_of(prompt: Iterable[Message]) -> str:
    said = next((message.text for message in prompt if message.role is Role.USER), "")
    return " ".join(said[: _LONGEST_TITLE * 4].split())[:_LONGEST_TITLE]


def line_of(key: str, conversation_id: str) -> str:
    """The line in which a conversation's turns wait. Its followers watch the same name."""
    return line_name(WaitsFor.CONVERSATION, f"{key}\0{conversation_id}")
