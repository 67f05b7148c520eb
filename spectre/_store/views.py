"""Looking at Runs. Nothing here writes."""

import hmac
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import msgspec

from spectre._errors import checks
from spectre._store import (
    balances,
    children,
    entries,
    epochs,
    format,
    leases,
    ledger,
    rows,
)
from spectre._store.database import Query, among
from spectre._store.records import Channel, Orphan
from spectre._store.rows import AttemptRow, BillState, StoredRun
from spectre._store.tx import Tx
from spectre._values.ending import Ending
from spectre._values.labels import Whose
from spectre._values.output import Excerpt, Position, Shown, in_current_step
from spectre._values.rate import Priority
from spectre._values.states import RunState
from spectre._values.status import RunStatus
from spectre._values.turn import Logged
from spectre._values.usage import Usage, total

ListPosition = tuple[float, str]
"""Where a Run stands in a listing: its time of creation, and its uid."""

_STATE_AFTER: Mapping[str | None, RunState] = {
    None: RunState.COMPLETED,
    "ambiguous": RunState.AMBIGUOUS,
    "cancelled": RunState.CANCELLED,
    "interrupted": RunState.INTERRUPTED,
}


async def locate(tx: Tx, key: str, run_id: str) -> tuple[str, bool]:
    """A Run's uid, and whether it has ended."""
    sql = "SELECT uid, owner FROM runs WHERE instance = ? AND run_id = ?"
    if not (found := await tx.all(sql, key, run_id)):
        raise rows.not_found(run_id)
    return found[0][0], found[0][1] is None


async def excerpt(
    tx: Tx, uid: str, epoch: int | None, position: Position | None, *, from_start: bool = False
) -> tuple[Excerpt, Orphan | None] | None:
    """An epoch (by default the newest), with its output past `position` if that is given."""
    queries = [
        Query(f"{rows.SELECT_RUNS} WHERE uid = ?", (uid,)),
        Query(
            """SELECT epoch, answered, ending, text, reasoning FROM epochs WHERE uid = ?
            AND epoch = COALESCE(?, (SELECT epoch FROM runs WHERE uid = ?))""",
            (uid, epoch, uid),
        ),
    ]
    if position is not None:
        start = position.in_a_new_step(position.entries) if from_start else position
        queries += [
            entries.progress(uid),
            entries.page(uid, start.entries),
            epochs.chunks(uid, Channel.TEXT, start.text),
        ]
        if start.reasoning is not None:
            queries.append(epochs.chunks(uid, Channel.THOUGHTS, start.reasoning))
    found, of_epoch, *output = await tx.read(*queries)
    told = output.pop(0) if output else ()
    if not of_epoch:
        return None
    run, (number, answered, stored, text, reasoning) = rows.parse_row(found[0]), of_epoch[0]
    seen = Excerpt(epoch=number, step=run.step, sanitized=bool(run.sanitized))
    logged, shown = tuple[Logged, ...](), Shown()
    if position is not None:
        logged = tuple(entries.parse(row) for row in output[0] if row[1] <= number)
        if logged and len(logged) == len(output[0]) and logged[-1].position < run.entry_count:
            return msgspec.structs.replace(seen, entries=logged, more=True), None
    if (ending := stored and epochs.parse_ending(stored, text)) and ending.entries:
        if logged:  # Give these entries first, since the ending holds the whole turn in memory.
            return msgspec.structs.replace(seen, entries=logged, more=True), None
        if (ending := await epochs.with_messages(tx, uid, ending)) is None:
            return None
    if position is not None:
        at = in_current_step(position, logged)
        if ending:
            shown = epochs.shown_at_end(ending, text, reasoning, at)
        elif at != position and not from_start:
            # A step has ended, so the offsets that were asked for were those of the one before.
            return await excerpt(tx, uid, epoch, position, from_start=True)
        else:
            thoughts = b"" if at.reasoning is None else epochs.joined(output[2], at.reasoning)
            shown = Shown(epochs.joined(output[1], at.text), thoughts)
    seen = msgspec.structs.replace(
        seen,
        step=ending.step if ending else run.step,
        entries=logged,
        shown=shown,
        answered=answered and format.decode(Usage, answered),
        ending=ending,
        waits_for=None if ending else run.reason_to_wait,
        progress=None if ending else {call.decode(): data.decode() for call, data in told},
    )
    return seen, None if ending else leases.as_orphan(tx, run)


async def has_epoch(tx: Tx, uid: str, epoch: int) -> bool:
    return bool(await tx.all("SELECT 1 FROM epochs WHERE uid = ? AND epoch = ?", uid, epoch))


async def vouches(tx: Tx, key: str, uid: str, epoch: int, token_digest: str) -> bool:
    """Whether this key's Run gave out a Stream with this token for this epoch."""
    found = await tx.all(
        """SELECT token_digest FROM epochs JOIN runs ON runs.uid = epochs.uid
        WHERE epochs.uid = ? AND epochs.epoch = ? AND instance = ?""",
        *(uid, epoch, key),
    )
    return any(stored and hmac.compare_digest(stored, token_digest) for (stored,) in found)


async def is_recovery(tx: Tx, uid: str, epoch: int) -> bool:
    """Whether a recovery began this epoch, and not a steer."""
    query = "SELECT steered FROM epochs WHERE uid = ? AND epoch = ?"
    return await tx.all(query, uid, epoch) == [(0,)]


async def status(tx: Tx, key: str, run_id: str) -> tuple[str, RunStatus]:
    for run, found in await statuses(tx, rows.by_address(key, run_id)):
        return run.uid, found
    raise rows.not_found(run_id)


def page(
    whose: Whose,
    state: RunState | None,
    before: ListPosition | None,
    most: int,
    columns: str = "uid",
    condition: str = "1 = 1",
) -> Query:
    """The newest Runs before a place. Each choice of key and `state` has its own index."""
    conditions, parameters, table, its_state = [condition], list[object](), "runs", "state"
    if whose.label is not None:
        table, its_state = "run_labels", "(SELECT state FROM runs WHERE uid = run_labels.uid)"
    for test, values in (
        ("instance = ?", None if whose.key is None else (whose.key,)),
        ("scope = ?", whose.label and (balances.scope_of_label(whose.label),)),
        (f"{its_state} = ?", state and (state.value,)),
        ("(created_at, uid) < (?, ?)", before),
    ):
        if values:
            conditions.append(test)
            parameters += values
    return Query(
        f"""SELECT {columns} FROM {table} WHERE {" AND ".join(conditions)}
        ORDER BY created_at DESC, uid DESC LIMIT ?""",
        (*parameters, most),
    )


async def newest(
    tx: Tx, whose: Whose, state: RunState | None, before: ListPosition | None, most: int
) -> list[RunStatus]:
    found = await statuses(tx, page(whose, state, before, most))
    found.sort(key=lambda pair: (pair[0].created_at, pair[0].uid), reverse=True)
    return [status for _, status in found]


async def held_places(
    tx: Tx, whose: Whose, before: ListPosition | None, most: int
) -> list[ListPosition]:
    """The newest Runs that have a held bill, or whose worker died in a call and was not replaced.

    Held bills are found in the ledger, which outlives their Runs.
    """
    await tx.read()  # for the clock
    theirs, names = ledger.belongs_to(whose)
    wanted = (*names, *(before or ()), most)

    def newest_of(source: str, created_at: str) -> str:
        return f"""SELECT DISTINCT {created_at}, uid FROM {source} AND {theirs}
            {f"AND ({created_at}, uid) < (?, ?)" * bool(before)}
            ORDER BY {created_at} DESC, uid DESC LIMIT ?"""

    of_dead_workers = """runs WHERE owner IN (SELECT id FROM leases WHERE expires_at < ?)
        AND phase = 'dispatched'"""
    in_ledger, abandoned = await tx.read(
        Query(newest_of("attempts WHERE standing = 'held'", "run_created_at"), wanted),
        Query(newest_of(of_dead_workers, "created_at"), (tx.now, *wanted)),
    )
    places = {(created_at, uid) for created_at, uid in (*in_ledger, *abandoned)}
    return sorted(places, reverse=True)[:most]


async def held(tx: Tx, whose: Whose, before: ListPosition | None, most: int) -> list[RunStatus]:
    if not (places := await held_places(tx, whose, before, most)):
        return []
    uids = tuple(uid for _, uid in places)
    kept = await statuses(tx, rows.by_uids(uids))
    found = {run.uid: status for run, status in kept}
    left = await tx.all(f"{rows.SELECT_ATTEMPTS} WHERE uid IN {among(uids)} ORDER BY number", *uids)
    for place in places:
        of_run = [rows.parse_attempt(row) for row in left if row[0] == place[1]]
        if of_run and place[1] not in found:
            found[place[1]] = _status_of_deleted(place, of_run)
    return [found[uid] for uid in uids if uid in found]


def _status_of_deleted(place: ListPosition, left: Sequence[AttemptRow]) -> RunStatus:
    """As much as the ledger can tell."""
    attempts = ledger.attempts(left)
    last = next((row for row in reversed(left) if row.reservation is not None), left[-1])
    # Of a Run that was deleted before its store was migrated, only the day is known.
    midnight = datetime.fromisoformat(left[0].day).replace(tzinfo=UTC)
    created = datetime.fromtimestamp(place[0], UTC) if place[0] else midnight
    return RunStatus(
        key=last.instance,
        id=last.run_id,
        state=_STATE_AFTER.get(last.error, RunState.FAILED),
        epoch=last.epoch,
        model=last.model,
        usage=total(attempt.usage for attempt in attempts),
        attempts=attempts,
        created_at=created,
        updated_at=created,
        step=last.step,
        labels=dict(format.decode_labels(last.labels)),
        position=position_at(place),
    )


def position_at(place: ListPosition) -> str:
    return f"{float(place[0])!r}-{place[1]}"


def place_of(position: object) -> ListPosition:
    """The inverse of `RunStatus.position`."""
    if isinstance(position, str) and (match := re.fullmatch(r"(\d{1,12}\.\d+)-(\w+)", position)):
        return float(match[1]), match[2]
    raise checks.invalid("before", "the `position` of an item in a listing", position)


def status_queries(uids: Query) -> list[Query]:
    endings = f"""SELECT uid, ending, text FROM runs JOIN epochs USING (uid, epoch)
        WHERE uid IN ({uids.sql}) AND ending IS NOT NULL"""
    return [*rows.queries(uids), Query(endings, uids.parameters)]


async def statuses(tx: Tx, uids: Query) -> list[tuple[StoredRun, RunStatus]]:
    *parts, found = await tx.read(*status_queries(uids))
    stored = {uid: epochs.parse_ending(ending, text) for uid, ending, text in found}
    # Most turns have one page of entries, so read the first of each in one round trip.
    if pages := [entries.page(uid, 0, one.entries) for uid, one in stored.items() if one.entries]:
        await tx.prefetch(*pages)
    endings = {uid: await epochs.with_messages(tx, uid, one) for uid, one in stored.items()}
    kept = [run for run in rows.parse(parts) if endings.get(run.uid, True) is not None]
    await children.add_up(tx, kept)
    family = await children.relatives(tx, kept)
    return [(run, _status_of(tx, run, endings.get(run.uid), family)) for run in kept]


def _status_of(
    tx: Tx, run: StoredRun, ending: Ending | None, family: Sequence[tuple[str, str | None, str]]
) -> RunStatus:
    made = [row for row in run.attempts if row.standing is not BillState.QUEUED]
    attempts, state = ledger.attempts(made), run.state
    stopped = ending if ending and ending.error else None
    calls, may_be_decided = run.calls, state in (RunState.RUNNING, RunState.WAITING)
    driven = not ending and bool(calls.cut_off) and leases.as_orphan(tx, run) is None
    return RunStatus(
        key=run.instance,
        id=run.run_id,
        state=state,
        epoch=run.epoch,
        model=run.model,
        usage=ledger.usage_of(run, attempts),
        attempts=attempts,
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        updated_at=datetime.fromtimestamp(run.updated_at, UTC),
        result=ending.result if ending else None,
        error=stopped.failure(run.run_id) if stopped else None,
        remote_status=stopped.remote_status if stopped else None,
        step=run.step,
        calls_to_approve=calls.to_approve if may_be_decided else (),
        calls_to_answer=calls.to_answer if may_be_decided else (),
        parent=next((run_id for uid, _, run_id in family if uid == run.parent), None),
        children=tuple(run_id for _, parent, run_id in family if parent == run.uid),
        conversation=run.conversation,
        calls_in_doubt=() if driven else calls.cut_off,
        waits_for=None if state is RunState.CANCELLED else run.reason_to_wait,
        labels=dict(format.decode_labels(run.labels)),
        priority=Priority.BACKGROUND if run.background else Priority.NORMAL,
        position=position_at((run.created_at, run.uid)),
    )
