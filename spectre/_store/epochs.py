"""An epoch's row, and the checkpointed text of the live one."""

from collections.abc import Mapping

import attrs

from spectre._store import entries, format, ledger
from spectre._store.database import Tx
from spectre._store.records import Channel, Steer, Tail
from spectre._store.rows import RunRow, among
from spectre._values.ending import Ending
from spectre._values.output import Position, Shown, past
from spectre._values.states import BETWEEN_STEPS
from spectre._values.usage import total

_STOPS = ", ".join(
    f"(SELECT MAX(stop) FROM chunks WHERE chunks.uid = runs.uid AND lane = '{channel}')"
    for channel in Channel
)


def begin(
    tx: Tx, run: RunRow, spec: bytes, token_digest: str | None, *, steered: bool = False
) -> None:
    tx.run(
        "INSERT INTO epochs (uid, epoch, token_digest, spec, steered) VALUES (?, ?, ?, ?, ?)",
        *(run.uid, run.epoch, token_digest, spec, int(steered)),
    )


def supersede(
    tx: Tx,
    run: RunRow,
    ending: Ending,
    shown: Shown,
    *,
    steer: Steer | None = None,
    spec: bytes | None = None,
) -> None:
    """End the live epoch and begin the next, which keeps the spec unless it is given another.

    A recovery keeps the Stream's token too, so that its holder can `resume`.
    """
    end(tx, run, ending, shown)
    ((kept, token_digest),) = tx.all(
        "SELECT spec, token_digest FROM epochs WHERE uid = ? AND epoch = ?", run.uid, run.epoch
    )
    run.epoch += 1
    token_digest = token_digest if steer is None else steer.token_digest
    begin(tx, run, spec or kept, token_digest, steered=steer is not None)


def append(tx: Tx, tails: Mapping[str, Mapping[Channel, Tail]]) -> None:
    """Add what is new in each Run's tails, which overlap what is stored if a write is repeated."""
    if not (uids := [uid for uid in tails if tails[uid]]):
        return
    new = []
    for uid, *stops in tx.all(f"SELECT uid, {_STOPS} FROM runs WHERE uid IN {among(uids)}", *uids):
        stored = {channel: stop or 0 for channel, stop in zip(Channel, stops, strict=True)}
        for channel, tail in tails[uid].items():
            assert tail.start <= stored[channel], "a checkpoint would leave a gap"
            if data := tail.data[stored[channel] - tail.start :]:
                new.append((uid, channel.value, stored[channel] + len(data), data))
        tx.notify(uid)
    tx.many("INSERT INTO chunks VALUES (?, ?, ?, ?)", new)


def read(tx: Tx, uid: str, channel: Channel, offset: int = 0) -> bytes:
    chunks = tx.all(
        "SELECT stop, data FROM chunks WHERE uid = ? AND lane = ? AND stop > ? ORDER BY stop",
        *(uid, channel.value, offset),
    )
    return b"".join(data[offset - stop :] for stop, data in chunks)


def shown(tx: Tx, uid: str, position: Position) -> Shown:
    """What is checkpointed of the current step, past a position."""
    offset = position.reasoning
    reasoning = b"" if offset is None else read(tx, uid, Channel.THOUGHTS, offset)
    return Shown(read(tx, uid, Channel.TEXT, position.text), reasoning)


def forget_chunks(tx: Tx, uid: str) -> None:
    tx.run("DELETE FROM chunks WHERE uid = ?", uid)


def end(tx: Tx, run: RunRow, ending: Ending, shown: Shown) -> Ending:
    """Close the live epoch with the Run's usage so far, and fold its checkpoints into one text."""
    attempts = tuple(one for one in ledger.attempts(tx, run.uid) if one.epoch <= run.epoch)
    usage = total(attempt.usage for attempt in attempts)
    result = ending.result and attrs.evolve(ending.result, usage=usage, attempts=attempts)
    ending = attrs.evolve(
        ending,
        result=result,
        usage=usage,
        attempts=attempts,
        # Only a step that has not ended can be taken back.
        step=run.step + (run.phase in BETWEEN_STEPS),
        messages=() if result else entries.turn_of(tx, run).messages(),
    )
    same = shown.reasoning == _reasoning_in(ending)
    tx.run(
        """UPDATE epochs SET ending = ?, text = ?, reasoning = ?, answer = NULL
        WHERE uid = ? AND epoch = ?""",
        *(format.encode(ending), shown.text, None if same else shown.reasoning, run.uid, run.epoch),
    )
    forget_chunks(tx, run.uid)
    return with_text(ending, shown.text)


def shown_at_end(ending: Ending, text: bytes, reasoning: bytes | None, position: Position) -> Shown:
    return past(position, text, _reasoning_in(ending) if reasoning is None else reasoning)


def _reasoning_in(ending: Ending) -> bytes:
    return ending.result.reasoning.encode() if ending.result else b""


def last_text(tx: Tx, uid: str, size: int) -> str:
    """The first bytes of the newest epoch that ended with any text."""
    query = "SELECT text FROM epochs WHERE uid = ? AND length(text) > 0 ORDER BY epoch DESC LIMIT 1"
    row = tx.one(query, uid) if size else None
    return row[0][:size].decode(errors="ignore") if row else ""


def ending_of(tx: Tx, uid: str, epoch: int) -> Ending | None:
    row = tx.one("SELECT ending, text FROM epochs WHERE uid = ? AND epoch = ?", uid, epoch)
    return with_text(format.decode(Ending, row[0]), row[1]) if row and row[0] else None


def with_text(ending: Ending, text: bytes) -> Ending:
    return ending if ending.result else attrs.evolve(ending, partial_text=text.decode())
