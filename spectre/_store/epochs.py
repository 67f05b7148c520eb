"""An epoch's row, and the checkpointed text of the live one."""

from collections.abc import Mapping

import attrs

from spectre._store import ledger
from spectre._store.database import Tx
from spectre._store.records import Lane, Tail
from spectre._store.rows import RunRow
from spectre._values import codec
from spectre._values.ending import Ending
from spectre._values.usage import total


def begin(tx: Tx, run: RunRow, spec: bytes, token_digest: str | None) -> None:
    tx.run(
        "INSERT INTO epochs (uid, epoch, token_digest, spec) VALUES (?, ?, ?, ?)",
        *(run.uid, run.epoch, token_digest, spec),
    )


def append(tx: Tx, uid: str, tails: Mapping[Lane, Tail]) -> None:
    """Add what is new in each tail. One may overlap what is stored, when a write is repeated."""
    for lane, tail in tails.items():
        ((stored,),) = tx.all(
            "SELECT COALESCE(MAX(stop), 0) FROM chunks WHERE uid = ? AND lane = ?", uid, lane.value
        )
        assert tail.start <= stored, "a checkpoint would leave a gap"
        if data := tail.data[stored - tail.start :]:
            tx.run(
                "INSERT INTO chunks VALUES (?, ?, ?, ?)", uid, lane.value, stored + len(data), data
            )


def read(tx: Tx, uid: str, lane: Lane, offset: int = 0) -> bytes:
    chunks = tx.all(
        "SELECT stop, data FROM chunks WHERE uid = ? AND lane = ? AND stop > ? ORDER BY stop",
        *(uid, lane.value, offset),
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
        *(codec.encode(ending), text, run.uid, run.epoch),
    )
    tx.run("DELETE FROM chunks WHERE uid = ?", run.uid)
    return with_text(ending, text)


def ending_of(tx: Tx, uid: str, epoch: int) -> Ending | None:
    row = tx.one("SELECT ending, text FROM epochs WHERE uid = ? AND epoch = ?", uid, epoch)
    return with_text(codec.decode(Ending, row[0]), row[1]) if row and row[0] else None


def with_text(ending: Ending, text: bytes) -> Ending:
    return ending if ending.result else attrs.evolve(ending, partial_text=text.decode())
