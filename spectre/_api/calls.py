"""The ways to see a checked request through: as a Stream, as a Run, or only to its Result."""

import functools

import attrs

from spectre._admission.admission import Admission, Ticket
from spectre._admission.requests import CheckedRequest
from spectre._api.run import Run
from spectre._api.stream import Stream
from spectre._control import waiting
from spectre._control.accounts import Accounts
from spectre._control.approvals import Approvals
from spectre._control.commands import Commands
from spectre._control.reading import Reading
from spectre._errors.error import SpectreError
from spectre._run.outlet import Outlet
from spectre._session.pipe import Pipe
from spectre._values.events import EventKind
from spectre._values.labels import Labels
from spectre._values.result import Result


@attrs.frozen
class KeyCalls:
    """Makes one key's handles."""

    key: str
    labels: Labels
    _admission: Admission
    _reading: Reading
    _commands: Commands
    _approvals: Approvals
    _accounts: Accounts

    def run(self, run_id: str) -> Run:
        return Run(self.key, run_id, self._reading, self._commands, self._approvals, self._accounts)

    async def start(self, request: CheckedRequest, run_id: str | None) -> Run:
        if request.gather is not None:
            async with self._admission.gathered(self.key, request) as whole:
                return await self.start(whole, run_id)
        ticket, _ = await self._admission.admit(
            self.key, request, run_id, detached=True, may_join=True, labels=self.labels
        )
        return self.run(ticket.run_id)

    async def _admit(
        self, request: CheckedRequest, run_id: str | None, may_join: bool, audio: Pipe | None
    ) -> tuple[Ticket, Outlet | None]:
        """A tool that runs again finds its child, which is made anew if it turns out to be lost."""
        if request.gather is not None:
            async with self._admission.gathered(self.key, request) as whole:
                return await self._admit(whole, run_id, may_join, audio)
        admit = functools.partial(
            self._admission.admit,
            detached=False,
            may_join=may_join,
            labels=self.labels,
            audio=audio,
        )
        ticket, outlet = await admit(self.key, request, run_id)
        if outlet is not None or not ticket.is_named_by_parent:
            return ticket, outlet
        with self._reading.watch(ticket.uid, ticket.run_id) as found:
            await found.ending()
        return await admit(self.key, request, ticket.run_id, is_named_by_parent=True)

    async def stream(
        self, request: CheckedRequest, run_id: str | None, audio: Pipe | None = None
    ) -> Stream:
        ticket, outlet = await self._admit(request, run_id, False, audio)
        return Stream(ticket, outlet, self._reading, self._commands, request.enumerable)

    async def result(self, request: CheckedRequest, run_id: str | None) -> Result:
        """Cancelling this cancels the Run, unless it was there before."""
        ticket, outlet = await self._admit(request, run_id, True, None)
        if outlet is None:
            return await self.run(ticket.run_id).result()
        first = Stream(ticket, outlet, self._reading, self._commands, request.enumerable)
        try:
            try:
                return await first.result()
            except SpectreError as error:
                if error.kind is not EventKind.SUPERSEDED:
                    raise
            return await self.run(ticket.run_id).result()
        except SpectreError:
            raise
        except BaseException:
            self._commands.cancel_soon(ticket, "its caller was cancelled", any_epoch=True)
            await first.aclose()
            raise

    async def resume(self, old: Stream) -> Stream:
        reading, ticket = self._reading, old._ticket
        uid, epoch = ticket.uid, ticket.epoch
        if not await reading.vouches(self.key, uid, epoch, ticket.token_digest):
            raise _stale("is not from this key and store")
        if old._reading is reading and not old._source.ended:
            raise _stale("is still live")
        if old._reading is reading and isinstance(old._source, Outlet) and old._source.sequel:
            old._source.sequel.taken, ticket = True, attrs.evolve(ticket, epoch=epoch + 1)
            return Stream(ticket, old._source.sequel, reading, self._commands, old._enumerable)
        with (
            reading.watch(uid, ticket.run_id, most=ticket.max_waiters) as run,
            waiting.at_most(reading.limits.commit_timeout),
        ):
            ending = await run.ending(epoch)
        if ending.kind is EventKind.RESULT and old._source.cut_off:
            pass  # Recovery had only to finish the commit, so the epoch is the same.
        elif ending.kind is not EventKind.SUPERSEDED:
            raise _stale(f"belongs to a Run that ended as {ending.kind}")
        elif await reading.is_recovery(uid, epoch + 1):
            ticket = attrs.evolve(ticket, epoch=epoch + 1)
        else:
            raise _stale("was replaced by a steer")
        return Stream(ticket, None, reading, self._commands, old._enumerable)


def _stale(why: str) -> SpectreError:
    return SpectreError("stale_stream_handle", f"this handle {why}: read the Run by its id instead")
