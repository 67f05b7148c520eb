"""From a checked request to a Run: take a slot, reserve for a target, and start its task."""

import contextlib
import functools
import hashlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator

import attrs
import trio

from spectre import _threads
from spectre._admission.requests import CheckedRequest
from spectre._errors import checks
from spectre._errors.error import Dispatch, SpectreError
from spectre._instance.caller import Caller
from spectre._instance.instances import Instances
from spectre._ownership.lifecycle import Lifecycle
from spectre._request.targets import Targets
from spectre._run.capacity import Capacity, Gatherer, Slot, no_room
from spectre._run.family import Family, check_may_await_turn, tool_call
from spectre._run.histories import Histories
from spectre._run.live import Assignment
from spectre._run.outlet import Outlet
from spectre._run.spans import Spans
from spectre._session.pipe import Pipe
from spectre._store import admitting, conversations, pieces, prompts, reserving, views
from spectre._store.database import StoreError
from spectre._store.pieces import Piece
from spectre._store.records import (
    Admitted,
    Claim,
    Fenced,
    JobTerms,
    Lease,
    Lineage,
    NewRun,
    NewTurn,
    ReceiptPolicy,
    TurnAddress,
)
from spectre._store.store import Store
from spectre._values.conversation import line_of
from spectre._values.labels import Labels, added
from spectre._values.rate import Priority
from spectre._values.request import Operation

_LEDGER_REFUSALS = frozenset({"budget_exhausted", "price_required", "queue_full"})
_SECONDS_BETWEEN_TRIES = 0.05

_log = logging.getLogger("spectre")


def _draining() -> SpectreError:
    return no_room("runtime_closed", "the Runtime is draining: send new calls elsewhere")


@attrs.frozen
class Ticket:
    """The right to one epoch's Stream. Only the token's digest is ever stored."""

    key: str
    run_id: str
    uid: str
    epoch: int
    max_waiters: int
    is_named_by_parent: bool = attrs.field(default=False, kw_only=True)
    token: str = attrs.field(factory=lambda: secrets.token_hex(16), repr=False)

    @property
    def token_digest(self) -> str:
        return hashlib.sha256(self.token.encode()).hexdigest()


@attrs.define(kw_only=True)
class _Application:
    """What one caller asks of admission. With no `outlet`, the Run needs no reader."""

    request: CheckedRequest
    targets: Targets
    ticket: Ticket
    outlet: Outlet | None
    may_join: bool
    audio: Pipe | None
    job: JobTerms | None
    wanted: bool
    labels: Labels
    family: Family | None
    turn: NewTurn | None
    needs_summary: bool = False
    lineage: Lineage | None = None

    @property
    def joins(self) -> bool:
        """Whether a Run that the same request already has will do."""
        return self.may_join or self.ticket.is_named_by_parent

    @property
    def holds_up(self) -> frozenset[str]:
        above = self.family.holds_up if self.family else frozenset()
        return above | {line_of(self.ticket.key, self.turn.name)} if self.turn else above

    @property
    def named(self) -> bool:
        return self.ticket.run_id != f"run_{self.ticket.uid}"

    @property
    def can_be_asked_for(self) -> bool:
        """By a caller that knows its id. Without a store, no tool is ever run again."""
        return self.wanted and not self.ticket.is_named_by_parent

    @property
    def duration(self) -> float:
        return min(
            self.targets.spec.duration, self.family.seconds_left if self.family else math.inf
        )


@attrs.frozen
class Admission:
    """Creates Runs. It owns nothing: a Run's slot and its task go to the supervisor."""

    _store: Store
    _lease: Lease
    _receipts: ReceiptPolicy | None
    _lifecycle: Lifecycle
    _capacity: Capacity
    _instances: Instances
    _spans: Spans
    _histories: Histories

    @contextlib.asynccontextmanager
    async def gathered(self, key: str, request: CheckedRequest) -> AsyncIterator[CheckedRequest]:
        """The request with its pipes' contents. Admit it inside the block.

        The call has a stream from now on, so it counts against the limits and a drain waits for it.
        """
        assert request.gather is not None
        if self._lifecycle.draining and tool_call.get() is None:
            raise _draining()
        if (refusal := self._capacity.refusal(key, is_queued=False)) is not None:
            raise refusal
        with contextlib.closing(Gatherer(self._capacity, key)) as gatherer:
            with gatherer.scope:
                whole = await request.gather()
            if gatherer.scope.cancel_called:
                problem = "this key was forgotten while the call's pipe was open"
                raise SpectreError("key_forgotten", problem, dispatch=Dispatch.NOT_SENT)
            if (turn := request.turn) is not None:
                whole = whole.as_turn(turn.name, turn.if_busy, turn.replacing)
            yield attrs.evolve(whole, gatherer=gatherer)

    async def admit(
        self,
        key: str,
        request: CheckedRequest,
        run_id: str | None,
        *,
        detached: bool,
        may_join: bool,
        labels: Labels = (),
        audio: Pipe | None = None,
        job: JobTerms | None = None,
        is_named_by_parent: bool = False,
    ) -> tuple[Ticket, Outlet | None]:
        """Create or join a Run.

        There is no outlet if it is `detached`, or if it existed already. `labels` are those of the
        caller's handle. A call that is made under a tool, and is not `detached`, makes a child.
        """
        labels, family = added(labels, request.labels), None
        under = None if detached else tool_call.get()
        if under is not None and under.family.owner == self._lease.owner:
            family, is_named_by_parent = under.family, is_named_by_parent or run_id is None
            if request.turn is not None:
                check_may_await_turn(key, request.turn.name)
            labels = added(family.labels, labels, "the Run whose tool makes this call")
            run_id = under.name_child(request.stored.digest) if run_id is None else run_id
        if request.needs_approval and not detached:
            raise SpectreError(
                "invalid_request",
                "a tool of this call needs approval or an answer, which may outlast its caller: "
                "use start",
            )
        self._lifecycle.check_open()
        # Time first, so that new rows go to one end of the store's indexes.
        uid, limits = f"{time.time_ns() // 1000:013x}{secrets.token_hex(8)}", request.spec.limits
        wanted = detached or run_id is not None
        run_id = f"run_{uid}" if run_id is None else checks.name("run_id", run_id)
        ticket = Ticket(
            key, run_id, uid, 1, limits.max_waiters, is_named_by_parent=is_named_by_parent
        )
        targets, turn = request.targets, request.turn
        if turn is not None or request.spec.window is not None:
            targets, turn = await self._with_history(ticket, targets, turn)
        targets = await targets.with_key(key, min(limits.open_timeout, request.spec.duration))
        outlet = None if detached else Outlet(run_id, 1, limits)
        if outlet is not None and may_join:  # A `generate` wants its Result from the start.
            outlet.claim(reading=False)
        application = _Application(
            request=request,
            targets=targets,
            ticket=ticket,
            outlet=outlet,
            may_join=may_join,
            audio=audio,
            job=job,
            wanted=wanted,
            labels=labels,
            family=family,
            turn=turn,
            needs_summary=request.spec.window is not None and bool(await targets.needing_summary()),
        )
        self._lifecycle.check_open()
        try:
            created: bool = await self._instances.ask(functools.partial(self._create, application))
        except SpectreError as refusal:
            self._spans.refused(refusal)
            raise
        if not created and is_named_by_parent:
            uid, _ = await self._store.read(views.locate, key, run_id)
            ticket = attrs.evolve(ticket, uid=uid)
        return ticket, outlet if created else None

    async def _with_history(
        self, ticket: Ticket, targets: Targets, turn: NewTurn | None
    ) -> tuple[Targets, NewTurn | None]:
        """A turn of an idle conversation gets its history now, so that its first write reserves.

        If another message comes first after all, that write queues it.
        """
        key, history_of = ticket.key, None
        if turn is not None:
            try:
                tip = await self._store.read(conversations.tip, key, turn.name, turn.replacing)
            except StoreError:
                raise
            except SpectreError:  # The write raises this too, unless it finds a Run to join.
                return targets, turn
            if tip is None:
                turn = attrs.evolve(turn, built_as=TurnAddress(turn.name, ticket.uid, 1))
            elif tip.unfinished:
                return targets, turn
            else:
                turn = attrs.evolve(turn, built_as=TurnAddress(turn.name, tip.uid, tip.count + 1))
                history_of = TurnAddress(turn.name, tip.uid, tip.number)
        if (whole := await self._histories.apply(key, history_of, targets)) is not targets:
            await whole.compile_ahead()
        return whole, turn

    async def _create(self, application: _Application, caller: Caller[bool]) -> None:
        if (gatherer := application.request.gatherer) is not None:
            gatherer.close()
        if (family := application.family) is not None:
            with family.another_child():
                application.lineage = await family.lineage()
                return await self._create_in_slot(application, caller, is_queued=False)
        capacity, key, known = self._capacity, application.ticket.key, self._store.known
        if (refusal := capacity.refusal(key, is_queued=False)) is not None:
            await capacity.await_decisions(key)
            refusal = capacity.refusal(key, is_queued=False)
        # A Run that is going to be queued needs no stream yet, and only the store can tell.
        has_limits = application.targets.catalog.has_rates or known.has_allowances or known.lines
        may_queue = has_limits or application.turn is not None or application.needs_summary
        if is_queued := bool(refusal and may_queue and not capacity.refusal(key, is_queued=True)):
            refusal = None
        if self._lifecycle.draining and gatherer is None:
            refusal = _draining()
        if refusal is None:
            return await self._create_in_slot(application, caller, is_queued=is_queued)
        await self._join_or_raise(application, refusal)
        return caller.answer(False)

    async def _create_in_slot(
        self, application: _Application, caller: Caller[bool], *, is_queued: bool
    ) -> None:
        ticket, outlet, family = application.ticket, application.outlet, application.family
        with self._capacity.slot(
            ticket.key, ticket.uid, is_queued=is_queued, is_new=True, is_child=family is not None
        ) as slot:
            deadline = trio.current_time() + application.duration
            targets = application.targets
            claim = Claim(ticket.uid, self._lease.owner, fence=1)
            try:
                admitted = await self._reserve(application, claim, slot)
            except Fenced:  # The same request came again while its long prompt was being stored.
                problem = "another Runtime took the Run over while it was being stored: ask again"
                await self._join_or_raise(application, SpectreError("ownership_lost", problem))
                admitted = None
            if admitted is None:
                caller.answer(False)
                return
            opened = admitted.opened
            _log.debug("run %s: admitted for %s", ticket.uid, opened.reservation.quote.model)
            if caller.gone:
                while (withdrawn := await self._store.write(admitting.withdraw, claim)) is None:
                    pass
                if withdrawn:
                    return
                outlet = None
            request_bytes = application.request.stored.size
            del application.request  # It holds the prompt a second time, encoded.
            caller.answer(True)
            await self._instances.drive(
                Assignment(
                    claim=claim,
                    key=ticket.key,
                    run_id=ticket.run_id,
                    labels=application.labels,
                    slot=slot,
                    depth=family.depth if family else 0,
                    address=admitted.turn,
                    holds_up=application.holds_up,
                    receipts=self._receipts,
                    deadline=deadline,
                    request_bytes=request_bytes,
                    targets=targets,
                    opened=opened,
                    wanted=application.wanted,
                    streamed=not application.may_join,
                    outlet=outlet,
                    audio=application.audio,
                )
            )

    async def _reserve(
        self, application: _Application, claim: Claim, slot: Slot
    ) -> Admitted | None:
        """Create the Run for the first target that fits. `None` if it was there already."""
        prompt, targets = await self._prompt_to_store(application), application.targets
        while targets.advance() is not None:
            new = self._new_run(application, claim, prompt, slot)
            try:
                admitted = await self._write(new, application.joins)
            except SpectreError as refusal:
                targets.pass_over(refusal)
                if new.sends_at_once and isinstance(refusal, StoreError):
                    self._capacity.never_driven.append(claim.uid)
                if refusal.code not in _LEDGER_REFUSALS:
                    raise
                continue
            if admitted is None:
                targets.abstain()
                return None
            slot.decide()
            for uid, stopping in admitted.cancelled.items():
                self._instances.pass_on(uid, stopping)
            count = admitted.pieces
            while count < len(prompt):
                count = await self._store.write(prompts.extend, claim, prompt, count)
            return admitted
        await self._join_or_raise(application, targets.refusal())
        return None

    async def _write(self, new: NewRun, may_join: bool) -> Admitted | None:
        """If new Streams keep the Run out of an allowance, give their readers a moment to begin."""
        give_up = trio.current_time() + reserving.SECONDS_TO_BEGIN_READING
        while True:
            try:
                return await self._store.write(admitting.admit, self._lease, new, may_join=may_join)
            except SpectreError as refusal:
                if refusal.reason != reserving.UNREAD_STREAMS:
                    raise
                # The store says how long until they count as unread, which is not for the caller.
                are_new, refusal.retry_after = bool(refusal.retry_after), None
                if not are_new or trio.current_time() >= give_up:
                    raise
            await trio.sleep(_SECONDS_BETWEEN_TRIES)

    async def _prompt_to_store(self, application: _Application) -> list[Piece]:
        """In memory, it is kept only if somebody may ask for the Run, or it may be read again."""
        request, receipts = application.request, self._receipts
        is_read = (
            application.can_be_asked_for
            or request.spec.runs_tools
            or request.turn
            or (receipts and receipts.include_text)
        )
        if not (self._store.durable or is_read):
            return []
        whole = (application.ticket.key, request.stored.messages, request.stored.rest)
        if application.targets.is_large:
            return await _threads.for_large(pieces.cut, *whole)
        return pieces.cut(*whole)

    async def _join_or_raise(self, application: _Application, refusal: SpectreError) -> None:
        """Join the same request's Run, which needs no slot or provider, or else raise `refusal`."""
        ticket = application.ticket
        named = application.named and application.job is None
        digest = application.request.stored.digest if application.joins else None
        if not (
            named and await self._store.write(admitting.join, ticket.key, ticket.run_id, digest)
        ):
            raise refusal

    def _new_run(
        self, application: _Application, claim: Claim, prompt: list[Piece], slot: Slot
    ) -> NewRun:
        spec, ticket, outlet = application.request.spec, application.ticket, application.outlet
        targets = application.targets
        is_embedding = spec.request.operation is Operation.EMBED
        is_awaited = outlet is not None and outlet.claimed
        waits = self._receipts is not None or targets.candidate.target.credential.waits
        return NewRun(
            claim=claim,
            named=application.named,
            prompt=prompt,
            key=ticket.key,
            run_id=ticket.run_id,
            digest=application.request.stored.digest,
            sanitized=spec.markup is not None,
            receipts=self._receipts,
            duration=application.duration,
            lineage=application.lineage,
            turn=application.turn,
            needs_summary=application.needs_summary,
            is_named_by_parent=application.ticket.is_named_by_parent,
            quote=targets.quote(),
            budget=spec.budget,
            detached=application.outlet is None,
            token_digest=None if application.outlet is None else ticket.token_digest,
            take_room=slot.take_room,
            labels=application.labels,
            background=application.request.priority is Priority.BACKGROUND,
            awaits_reader=outlet is not None and not is_awaited,
            passed=targets.passed,
            job=application.job,
            wanted=application.wanted,
            tools=(*spec.functions, *(spec.servers or ())) if spec.runs_tools else None,
            # Vectors would fill the memory store, and nobody else can name this Run.
            is_fleeting=is_embedding and not (application.can_be_asked_for or self._store.durable),
            sends_at_once=is_awaited and not (waits or targets.is_large),
        )
