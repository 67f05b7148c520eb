"""From a call to a Run: take a slot, reserve for a target, and hand it to its first session."""

import hashlib
import logging
import secrets
import time

import attrs
import trio

from spectre._instance.node import Node
from spectre._instance.prepared import Call
from spectre._instance.supervisor import Caller, Supervisor
from spectre._request.compile import Compiled
from spectre._request.targets import Itinerary
from spectre._session.audio import AudioPipe
from spectre._session.outlet import Outlet
from spectre._session.session import Session
from spectre._session.tenure import Tenure
from spectre._store import runs
from spectre._store.records import Claim, JobTerms, NewEpoch, NewRun, Opened, ReceiptPolicy
from spectre._values import checks
from spectre._values.errors import SpectreError
from spectre._values.receipts import ReceiptMode, Receipts

_LEDGER_REFUSALS = frozenset({"budget_exhausted", "price_required"})

_log = logging.getLogger("spectre")


@attrs.frozen
class Ticket:
    """The right to one epoch's Stream. Only the token's digest is ever stored."""

    key: str
    run_id: str
    uid: str
    epoch: int
    seats: int
    token: str = attrs.field(factory=lambda: secrets.token_hex(16), repr=False)

    @property
    def token_digest(self) -> str:
        return hashlib.sha256(self.token.encode()).hexdigest()


@attrs.frozen
class Admitted:
    """`outlet` is `None` for a Run that drains itself, or that was there before."""

    ticket: Ticket
    outlet: Outlet | None
    created: bool


async def admit(
    node: Node,
    key: str,
    call: Call,
    run_id: str | None,
    *,
    detached: bool,
    may_join: bool,
    audio: AudioPipe | None = None,
    job: JobTerms | None = None,
) -> Admitted:
    # Time first, so that new rows go to one end of the store's indexes.
    uid = f"{time.time_ns() // 1000:013x}{secrets.token_hex(8)}"
    run_id = f"run_{uid}" if run_id is None else checks.name("run_id", run_id)
    ticket = Ticket(key, run_id, uid, 1, call.spec.limits.max_waiters)
    outlet = None if detached else Outlet(run_id, 1, call.spec.limits)
    itinerary = attrs.evolve(call.itinerary)
    admission = _Admission(node, call, itinerary, ticket, outlet, may_join, audio, job)
    created: bool = await node.ask(key, admission.run)
    return Admitted(ticket, outlet if created else None, created)


def _policy(receipts: Receipts | None) -> ReceiptPolicy | None:
    if receipts is None:
        return None
    return ReceiptPolicy(receipts.mode is ReceiptMode.REQUIRED, receipts.include_text)


@attrs.define
class _Admission:
    node: Node
    call: Call
    itinerary: Itinerary
    ticket: Ticket
    outlet: Outlet | None
    may_join: bool
    audio: AudioPipe | None
    job: JobTerms | None

    async def run(self, supervisor: Supervisor, caller: Caller[bool]) -> None:
        node, spec, ticket, outlet = self.node, self.call.spec, self.ticket, self.outlet
        if (refusal := node.no_room(supervisor)) is not None:
            await self._join_or_raise(refusal)
            caller.answer(False)
            return
        with node.slot(supervisor, ticket.uid):
            deadline = trio.current_time() + spec.duration
            if (reserved := await self._reserve()) is None:
                caller.answer(False)
                return
            compiled, opened = reserved
            node.services.mail.set()
            _log.debug("run %s: admitted for %s", ticket.uid, compiled.target.address)
            claim = Claim(ticket.uid, node.lease.owner, fence=1)
            if caller.gone:
                if await node.store.write(runs.withdraw, claim):
                    return
                outlet = None
            tenure = Tenure(
                node.services,
                claim,
                ticket.key,
                ticket.run_id,
                _policy(node.services.receipts),
                deadline,
                spec.limits.commit_timeout,
                self.audio,
            )
            session = Session(
                tenure, spec, self.itinerary, compiled, epoch=1, opened=opened, outlet=outlet
            )
            del self.call  # It holds the prompt a second time, encoded.
            caller.answer(True)
            await node.own(supervisor, session)

    async def _reserve(self) -> tuple[Compiled, Opened] | None:
        """Create the Run for the first target that fits. `None` if it was there already."""
        node, itinerary = self.node, self.itinerary
        while (compiled := itinerary.advance()) is not None:
            new = self._new_run(compiled)
            try:
                opened = await node.store.write(runs.admit, node.lease, new, may_join=self.may_join)
            except SpectreError as refusal:
                itinerary.pass_over(refusal)
                if refusal.code not in _LEDGER_REFUSALS:
                    raise
                continue
            if opened is None:
                itinerary.abstain()
                return None
            return compiled, opened
        await self._join_or_raise(itinerary.refusal())
        return None

    async def _join_or_raise(self, refusal: SpectreError) -> None:
        """Joining needs neither room nor a provider."""
        ticket = self.ticket
        named = ticket.run_id != f"run_{ticket.uid}" and self.job is None
        digest = self.call.digest if self.may_join else None
        if not (
            named and await self.node.store.write(runs.join, ticket.key, ticket.run_id, digest)
        ):
            raise refusal

    def _new_run(self, compiled: Compiled) -> NewRun:
        spec, ticket = self.call.spec, self.ticket
        return NewRun(
            uid=ticket.uid,
            key=ticket.key,
            run_id=ticket.run_id,
            digest=self.call.digest,
            sanitized=spec.markup is not None,
            receipts=_policy(self.node.services.receipts),
            duration=spec.duration,
            first=NewEpoch(
                spec=self.call.stored,
                quote=compiled.quote(spec.duration),
                budget=spec.budget,
                detached=self.outlet is None,
                token_digest=None if self.outlet is None else ticket.token_digest,
            ),
            passed=self.itinerary.passed,
            job=self.job,
        )
