"""A Stream's source for an epoch that drains itself, such as a resumed one."""

from spectre._instance.admission import Ticket
from spectre._instance.follower import Follower
from spectre._instance.lookout import Lookout
from spectre._instance.node import Node
from spectre._values.ending import Ending
from spectre._values.events import Event, EventKind


class Replay:
    """Offers a Stream what an `Outlet` does, from the first character, wherever the owner is."""

    expired = False

    def __init__(self, node: Node, ticket: Ticket) -> None:
        self.claimed = False
        self.ended = False
        self._node = node
        self._ticket = ticket
        self._follower = Follower(node, ticket.key, ticket.run_id, None, epoch=ticket.epoch)

    @property
    def cut_off(self) -> bool:
        return not self.ended

    def claim(self, *, reading: bool) -> bool:
        if self.claimed:
            return False
        self.claimed = True
        return True

    def ready(self) -> bool:
        """Never: each `next` goes through its follower, which checks for cancellation itself."""
        return False

    async def next(self) -> Event:
        event = await anext(self._follower)
        if event.kind not in (EventKind.DELTA, EventKind.INFERENCE_COMPLETED):
            self.ended = True
            await self._follower.aclose()
        return event

    async def ending(self) -> Ending:
        ticket = self._ticket
        with self._node.watches.add(ticket.uid, seats=None) as watch:
            ending = await Lookout(self._node, ticket.run_id, watch).ending(ticket.epoch)
        self.ended = True
        return ending
