"""An epoch's row, and the checkpointed text of the live one."""

from collections.abc import Mapping

import attrs

from spectre._store import format, ledger
from spectre._store.database import Tx
from spectre._store.records import Channel, Tail
from spectre._store.rows import RunRow, among
from spectre._values.ending import Ending
from spectre._values.usage import total

_STOPS = ", ".join(
    f"(SELECT MAX(stop) FROM chunks WHERE chunks.uid = runs.uid AND lane = '{channel}')"
    for channel in Channel
)


def begin(tx: Tx, run: RunRow, spec: bytes, token_digest: str | None) -> None:
    tx.run(
        "INSERT INTO epochs (uid, epoch, token_digest, spec) VALUES (?, ?, ?, ?)",
        *(run.uid, run.epoch, token_digest, spec),
    )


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


def end(tx: Tx, run: RunRow, ending: Ending, text: bytes) -> Ending:
    """Close the live epoch with the Run's usage so far, and fold its checkpoints into one text."""
    attempts = tuple(past for past in ledger.attempts(tx, run.uid) if past.epoch <= run.epoch)
    usage = total(attempt.usage for attempt in attempts)
    result = ending.result and attrs.evolve(ending.result, usage=usage, attempts=attempts)
    ending = attrs.evolve(ending, result=result, usage=usage, attempts=attempts)
    tx.run(
        "UPDATE epochs SET ending = ?, text = ?, answer = NULL WHERE uid = ? AND epoch = ?",
        *(format.encode(ending), text, run.uid, run.epoch),
    )
    tx.run("DELETE FROM chunks WHERE uid = ?", run.uid)
    return with_text(ending, text)


def ending_of(tx: Tx, uid: str, epoch: int) -> Ending | None:
    row = tx.one("SELECT ending, text FROM epochs WHERE uid = ? AND epoch = ?", uid, epoch)
    return with_text(format.decode(Ending, row[0]), row[1]) if row and row[0] else None


def with_text(ending: Ending, text: bytes) -> Ending:
    return ending if ending.result else attrs.evolve(ending, partial_text=text.decode())
