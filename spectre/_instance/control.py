"""Cancel and steer. Each is committed first, wherever the Run is, and its owner acts on it."""

import contextlib
import secrets
from typing import Any

import attrs
import trio

from spectre._instance.admission import Ticket
from spectre._instance.lookout import Lookout
from spectre._instance.node import Node
from spectre._instance.prepared import storable
from spectre._instance.supervisor import Caller, Supervisor
from spectre._session.outlet import Outlet
from spectre._store import commands, format
from spectre._store.database import StoreError
from spectre._store.records import Cancel, Command, Steer, Verdict
from spectre._values import checks
from spectre._values.errors import SpectreError, WaitTimeout
from spectre._values.text import valid

_LONGEST_REASON = 500
# An owner acts within a second. If it has not by this time, the cancel stands all the same.
_WAIT_FOR_OWNER = 2.0
_VERDICT_POLL = 0.1


def _deliver(node: Node, uid: str, command: Command) -> None:
    if (tenure := node.tenures.get(uid)) is not None:
        tenure.mailbox.deliver(command)


async def cancel(
    node: Node, key: str, run_id: str, uid: str, epoch: int | None, reason: str
) -> None:
    if not isinstance(reason, str):
        raise checks.invalid("reason", "a string", reason)
    command = Cancel(valid(reason)[:_LONGEST_REASON])

    async def commit(_supervisor: Supervisor, caller: Caller[bool]) -> None:
        if standing := await node.store.write(commands.cancel, uid, epoch, command):
            _deliver(node, uid, standing)
        caller.answer(standing is not None)

    if await node.ask(key, commit):
        with (
            node.watches.add(uid, seats=None) as watch,
            trio.move_on_after(_WAIT_FOR_OWNER),
            contextlib.suppress(SpectreError),
        ):
            await Lookout(node, run_id, watch).ending(None)


def abandon(node: Node, ticket: Ticket, reason: str, *, any_epoch: bool = False) -> None:
    """Cancel for a reader that has gone. If the store is down, hang up all the same."""
    uid, epoch = ticket.uid, None if any_epoch else ticket.epoch

    async def commit(_supervisor: Supervisor) -> None:
        standing: Cancel | None = Cancel(reason)
        try:
            standing = await node.store.write(commands.cancel, uid, epoch, Cancel(reason))
        except StoreError:
            session = node.tenures[uid].session if uid in node.tenures else None
            if session is None or session.answered or epoch not in (None, session.transcript.epoch):
                return
        if standing is not None:
            _deliver(node, uid, standing)

    if not node.services.closing:
        node.post(ticket.key, commit)


@attrs.frozen
class Successor:
    """What a Stream's steer has ready for the next epoch. Without an outlet, that drains itself."""

    ticket: Ticket
    outlet: Outlet | None


async def steer(
    node: Node,
    key: str,
    run_id: str,
    uid: str,
    epoch: int | None,
    text: str,
    successor: Successor | None = None,
) -> tuple[int, bool]:
    """Return the new epoch and whether a session here took the outlet, or raise the refusal."""
    if not isinstance(text, str) or not text.strip():
        raise checks.invalid("a steer", "some text", text)
    outlet = successor.outlet if successor else None
    command = Steer(
        id=secrets.token_hex(12),
        text=text,
        token_digest=successor.ticket.token_digest if successor else None,
        detached=outlet is None,
    )
    storable(command, format.encode)

    async def commit(_supervisor: Supervisor, caller: Caller[tuple[int, bool]]) -> None:
        if outlet is not None:
            node.services.successors[command.id] = outlet
        try:
            try:
                await node.store.write(commands.steer, uid, epoch, command)
            except StoreError as error:
                if not error.retryable or caller.gone:
                    raise
                # Only the reply may be lost, and then the owner would act on a steer that raised.
                await node.store.write(commands.steer, uid, epoch, command)
            if not caller.gone:
                _deliver(node, uid, command)
            verdict = await _verdict(node, run_id, uid, command, caller)
        finally:
            taken = node.services.successors.pop(command.id, None) is None
        if verdict.refusal is not None:
            raise verdict.refusal
        assert verdict.epoch is not None
        if caller.gone and successor is not None:
            abandon(node, successor.ticket, "the caller that steered it has gone")
        caller.answer((verdict.epoch, taken))

    return await node.ask(key, commit)


async def _verdict(node: Node, run_id: str, uid: str, steer: Steer, caller: Caller[Any]) -> Verdict:
    """Wait for the owner. A steer that nobody waits for any more is withdrawn."""
    give_up = trio.current_time() + node.limits.commit_timeout
    with node.watches.add(uid, seats=None) as watch:
        lookout = Lookout(node, run_id, watch)
        while not (caller.gone or node.services.closing or trio.current_time() >= give_up):
            try:
                if (verdict := await node.store.read(commands.verdict, uid, steer.id)) is not None:
                    return verdict
                if not node.services.closing:
                    await lookout.look(None, None)
            except StoreError as error:
                # The steer is committed, and its owner rides out a short outage to act on it.
                if not error.retryable:
                    raise
            await watch.wait(_VERDICT_POLL)
    unanswered = WaitTimeout(
        "wait_timeout",
        "no owner took up the steer, so it was withdrawn: check that a Runtime with this Run's "
        "provider is running",
    )
    verdict = await node.store.write(commands.decide, uid, steer.id, Verdict(refusal=unanswered))
    assert verdict is not None
    timed_out = verdict.refusal is not None and verdict.refusal.code == unanswered.code
    return Verdict(refusal=unanswered) if timed_out else verdict
