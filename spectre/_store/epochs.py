"""An epoch's row, and the checkpointed text of the live one."""

from collections.abc import Mapping

import attrs

from spectre._store import entries, format, ledger, statements
from spectre._store.database import Change, Query, Row
from spectre._store.records import Channel, Fenced, Steer, Tail
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.ending import Ending
from spectre._values.output import Position, Shown, past
from spectre._values.states import BETWEEN_STEPS


def begin(tx: Tx, run: StoredRun, token_digest: str | None) -> None:
    values = {"epoch": run.epoch, "steered": 0, "token_digest": token_digest, "kept_from": None}
    tx.add_to(run, statements.BEGIN_EPOCH, **values)


def supersede(
    tx: Tx, run: StoredRun, ending: Ending, shown: Shown, steer: Steer | None = None
) -> Ending:
    """End the live epoch and begin the next.

    A recovery keeps the Stream's token, so that its holder can `resume`.
    """
    ending = end(tx, run, ending, shown)
    run.epoch += 1
    tx.add_to(
        run,
        statements.BEGIN_EPOCH,
        epoch=run.epoch,
        steered=int(steer is not None),
        token_digest=steer and steer.token_digest,
        kept_from=None if steer else run.epoch - 1,
    )
    return ending


def append(change: Change, uid: str, tails: Mapping[Channel, Tail]) -> None:
    """Tails may overlap what is stored, as they do when a write is repeated."""
    for channel, tail in tails.items():
        if tail.data:
            stop = tail.start + len(tail.data)
            change.add(
                statements.INSERT_CHUNK, uid, uid=uid, lane=channel, stop=stop, data=tail.data
            )
            change.notices.append(uid)


def chunks(uid: str, channel: Channel, offset: int = 0) -> Query:
    return Query(
        "SELECT stop, data FROM chunks WHERE uid = ? AND lane = ? AND stop > ? ORDER BY stop",
        (uid, channel.value, offset),
    )


def joined(found: list[Row], offset: int = 0) -> bytes:
    parts = []
    for stop, data in found:
        if stop > offset:
            assert stop - len(data) <= offset, "checkpoints leave no gap"
            parts.append(data[offset - stop :])
            offset = stop
    return b"".join(parts)


async def channels(tx: Tx, uid: str) -> dict[Channel, bytes]:
    found = await tx.read(*(chunks(uid, channel) for channel in Channel))
    return dict(zip(Channel, map(joined, found), strict=True))


def forget_chunks(tx: Tx, run: StoredRun) -> None:
    tx.add_to(run, statements.DELETE_CHUNKS)


def with_bill(run: StoredRun, ending: Ending) -> Ending:
    """The ending, with the Run's attempts and its usage so far."""
    attempts = ledger.attempts(run.attempts, run.last_bill)
    usage = ledger.usage_of(run, attempts)
    return attrs.evolve(
        ending,
        result=ending.result and attrs.evolve(ending.result, usage=usage, attempts=attempts),
        usage=usage,
        attempts=attempts,
        # Only a step that has not ended can be taken back.
        step=run.step + (run.phase in BETWEEN_STEPS),
    ).referring_to(run.entry_count)


def end(
    tx: Tx, run: StoredRun, ending: Ending, shown: Shown, *, is_new_answer: bool = False
) -> Ending:
    """Close the live epoch, and fold its checkpoints into one text."""
    entries.replace(tx, run, shown.withheld)
    ending = with_bill(run, ending)
    result = ending.result
    tx.add_to(
        run,
        statements.END_EPOCH,
        epoch=run.epoch,
        ending=format.encode(ending),
        answered=format.encode(ending.usage) if is_new_answer else None,
        # What readers were shown is stored only if the Result does not have it.
        text=None if result and shown.text == result.text.encode() else shown.text,
        reasoning=None if shown.reasoning == _reasoning_in(ending) else shown.reasoning,
    )
    forget_chunks(tx, run)
    return _with_text(ending, shown.text)


def shown_at_end(
    ending: Ending, text: bytes | None, reasoning: bytes | None, position: Position
) -> Shown:
    if text is None and ending.result is not None:
        text = ending.result.text.encode()
    return past(position, text or b"", _reasoning_in(ending) if reasoning is None else reasoning)


def _reasoning_in(ending: Ending) -> bytes:
    return ending.result.reasoning.encode() if ending.result else b""


async def last_text(tx: Tx, uid: str, size: int) -> str:
    """The first bytes of the newest epoch that ended with any text."""
    query = "SELECT text FROM epochs WHERE uid = ? AND length(text) > 0 ORDER BY epoch DESC LIMIT 1"
    found = await tx.all(query, uid) if size else []
    return found[0][0][:size].decode(errors="ignore") if found else ""


async def ending_of(tx: Tx, uid: str, epoch: int) -> Ending:
    """The stored ending of an epoch that is known to have ended."""
    query = "SELECT ending, text FROM epochs WHERE uid = ? AND epoch = ?"
    if not (found := await tx.all(query, uid, epoch)):
        raise Fenced
    return parse_ending(*found[0])


def parse_ending(ending: bytes, text: bytes | None) -> Ending:
    return _with_text(format.decode(Ending, ending), text)


def _with_text(ending: Ending, text: bytes | None) -> Ending:
    if ending.result or ending.partial_text or not text:
        return ending
    return attrs.evolve(ending, partial_text=text.decode())


async def with_messages(tx: Tx, uid: str, ending: Ending) -> Ending | None:
    """The ending, with its messages read from the entries. `None` if the Run has been deleted."""
    found = await entries.read(tx, uid, 0, ending.entries)
    return ending.with_messages(found) if len(found) == ending.entries else None
