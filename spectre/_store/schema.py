"""The tables, and their version.

A released version is never edited: a change is a new entry in `_MIGRATIONS`. Columns of type
BLOB hold UTF-8 or the JSON of a value, so that any text, NUL included, is stored as it is.
"""

import json
from collections.abc import Callable, Iterator
from enum import Enum, auto

from spectre._store import pieces
from spectre._store.database import Script, StoreError, among

MIGRATION_SECONDS = 1800
"""How long a Runtime waits for another that is migrating the store."""
_BATCH_RUNS, _BATCH_BYTES, _BATCH_ATTEMPTS, _BATCH_ENTRIES = 500, 16_000_000, 5000, 100


class May(Enum):
    """What opening may do to a store. Workers of an earlier version may still be using it."""

    ONLY_OPEN = auto()
    CREATE = auto()
    MIGRATE = auto()  # or create


_VERSION_1 = (
    "CREATE TABLE spectre_schema (version BIGINT NOT NULL)",
    "INSERT INTO spectre_schema VALUES (0)",
    # `doubted` tells an owner that was only slow to check which Runs it still has.
    """CREATE TABLE owners (
        id TEXT PRIMARY KEY,
        expires_at DOUBLE PRECISION NOT NULL,
        doubted BIGINT NOT NULL
    )""",
    # `uid` is never reused, though (instance, run_id) is free again after a delete.
    # `owner` is NULL once the Run has ended, and '' while it waits to be adopted.
    # `reuse_for` is NULL unless the Run is a job.
    """CREATE TABLE runs (
        uid TEXT PRIMARY KEY,
        instance TEXT NOT NULL,
        run_id TEXT NOT NULL,
        digest TEXT NOT NULL,
        provider TEXT NOT NULL,
        model TEXT NOT NULL,
        profile TEXT,
        operation TEXT NOT NULL,
        reuse_for DOUBLE PRECISION,
        phase TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        attempt BIGINT NOT NULL,
        owner TEXT,
        fence BIGINT NOT NULL,
        detached BIGINT NOT NULL,
        sanitized BIGINT NOT NULL,
        joined BIGINT NOT NULL DEFAULT 0,
        resolved BIGINT NOT NULL DEFAULT 0,
        receipts BLOB,
        receipt_count BIGINT NOT NULL DEFAULT 0,
        receipt_id TEXT,
        deadline DOUBLE PRECISION NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        UNIQUE (instance, run_id)
    )""",
    "CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX runs_by_age ON runs (created_at)",
    # `answered` is the usage when the answer was stored. `answer` is kept only until the epoch
    # ends.
    """CREATE TABLE epochs (
        uid TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        token_digest TEXT,
        answered BLOB,
        ending BLOB,
        text BLOB,
        answer BLOB,
        spec BLOB NOT NULL,
        PRIMARY KEY (uid, epoch)
    )""",
    # The checkpoints of a Run's live epoch. `stop` is the offset just past `data` in its lane.
    """CREATE TABLE chunks (
        uid TEXT NOT NULL,
        lane TEXT NOT NULL,
        stop BIGINT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (uid, lane, stop)
    )""",
    """CREATE TABLE commands (
        uid TEXT NOT NULL,
        id TEXT NOT NULL,
        pending BIGINT NOT NULL,
        command BLOB NOT NULL,
        verdict BLOB,
        PRIMARY KEY (uid, id)
    )""",
    "CREATE INDEX commands_pending ON commands (uid) WHERE pending = 1",
    # The ledger. It outlives deleted Runs and holds no text. The three figures are the
    # reservation until `standing` is 'settled', and the bill from then on. A target that a
    # route passed over has a row too, with no `reservation`.
    """CREATE TABLE attempts (
        uid TEXT NOT NULL,
        number BIGINT NOT NULL,
        instance TEXT NOT NULL,
        run_id TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        model TEXT NOT NULL,
        profile TEXT,
        day TEXT NOT NULL,
        started BIGINT NOT NULL DEFAULT 0,
        standing TEXT NOT NULL,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        cost BIGINT NOT NULL,
        dispatch TEXT NOT NULL,
        error TEXT,
        usage BLOB NOT NULL,
        reservation BLOB,
        mark BLOB,
        PRIMARY KEY (uid, number)
    )""",
    "CREATE INDEX attempts_held ON attempts (instance, run_id) WHERE standing = 'held'",
    # Sums of the ledger, so that admission never reads it.
    """CREATE TABLE balances (
        scope TEXT NOT NULL,
        period TEXT NOT NULL,
        spent_cost BIGINT NOT NULL,
        spent_tokens BIGINT NOT NULL,
        held_cost BIGINT NOT NULL,
        held_tokens BIGINT NOT NULL,
        unpriced BIGINT NOT NULL,
        PRIMARY KEY (scope, period)
    )""",
    # Receipts that the sink has yet to take. `owner` is the Runtime that is to deliver them.
    """CREATE TABLE outbox (
        uid TEXT NOT NULL,
        position BIGINT NOT NULL,
        instance TEXT NOT NULL,
        owner TEXT NOT NULL,
        required BIGINT NOT NULL,
        retry_at DOUBLE PRECISION NOT NULL,
        receipt BLOB NOT NULL,
        payload BLOB,
        PRIMARY KEY (uid, position)
    )""",
    "CREATE INDEX outbox_by_key ON outbox (instance)",
    """CREATE TABLE allowances (
        scope TEXT NOT NULL,
        per TEXT NOT NULL,
        cost BIGINT,
        tokens BIGINT,
        PRIMARY KEY (scope, per)
    )""",
)


def _batches_of_runs(script: Script) -> Iterator[list[str]]:
    last = ""
    while found := script.run(
        f"""SELECT uid, length(spec) FROM runs JOIN old_epochs USING (uid, epoch)
        WHERE uid > ? AND old_epochs.uid > ? ORDER BY uid LIMIT {_BATCH_RUNS}""",
        *(last, last),
    ):
        uids: list[str] = []
        room = _BATCH_BYTES
        for uid, size in found:
            if uids and (room := room - size) < 0:
                break
            uids.append(uid)
        yield uids
        last = uids[-1]


def _share_prompts(script: Script) -> None:
    """Only the newest epoch's request is kept, since it has the messages of all the others."""
    for uids in _batches_of_runs(script):
        prompts = {
            uid: pieces.cut_whole(key, spec)
            for uid, key, spec in script.run(
                f"""SELECT uid, instance, spec FROM runs JOIN old_epochs USING (uid, epoch)
                WHERE uid IN {among(uids)}""",
                *uids,
            )
        }
        links = {piece.link: piece for prompt in prompts.values() for piece in prompt}.values()
        script.many(
            "INSERT INTO pieces VALUES (?, ?) ON CONFLICT DO NOTHING",
            {piece.digest: piece.data for piece in links}.items(),
        )
        script.many(
            "INSERT INTO links VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            [(piece.link, piece.parent, piece.digest) for piece in links],
        )
        script.many(
            "UPDATE runs SET prompt = ? WHERE uid = ?",
            [(prompt[-1].link, uid) for uid, prompt in prompts.items()],
        )


def _mark_inexact_bills(script: Script) -> None:
    last = ("", 0)
    while found := script.run(
        f"""SELECT uid, number, usage FROM attempts WHERE (uid, number) > (?, ?)
        AND standing = 'settled' ORDER BY uid, number LIMIT {_BATCH_ATTEMPTS}""",
        *last,
    ):
        marks = [
            (int(b'"quality":"provider"' not in usage), int(b'"cost":null' in usage), uid, number)
            for uid, number, usage in found
        ]
        script.many(
            "UPDATE attempts SET estimated = ?, unpriced = ? WHERE uid = ? AND number = ?",
            [mark for mark in marks if any(mark[:2])],
        )
        last = found[-1][:2]


_VERSION_2: tuple[str | Callable[[Script], None], ...] = (
    # A worker of version 1 checks the version only when it opens the store, and relies on a lock
    # that nobody takes any more. Each of its writes names one of these three tables, and so fails.
    "ALTER TABLE commands RENAME TO run_commands",
    "ALTER TABLE allowances RENAME TO spending_limits",
    "CREATE TABLE leases (id TEXT PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL)",
    "INSERT INTO leases SELECT id, expires_at FROM owners",
    "DROP TABLE owners",
    # A row with neither a cost nor tokens stands for an allowance that was taken away.
    "ALTER TABLE spending_limits ADD COLUMN stamp BIGINT NOT NULL DEFAULT 1",
    "ALTER TABLE runs ADD COLUMN version BIGINT NOT NULL DEFAULT 0",
    # The `RunState` that listings look for.
    "ALTER TABLE runs ADD COLUMN state TEXT NOT NULL DEFAULT 'completed'",
    """UPDATE runs SET state = CASE
        WHEN uid IN (SELECT uid FROM run_commands WHERE pending = 1 AND id = 'cancel')
        THEN 'cancelled' WHEN phase IN ('dispatched', 'answered') THEN 'running' ELSE phase END
    WHERE phase <> 'completed'""",
    # The last link of its request. `pieces.py` explains the two tables.
    "ALTER TABLE runs ADD COLUMN prompt TEXT",
    "CREATE TABLE pieces (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE links (id TEXT PRIMARY KEY, parent TEXT, piece TEXT NOT NULL)",
    # How often the Run has been adopted since it last got any further.
    "ALTER TABLE runs ADD COLUMN adoptions BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN step BIGINT NOT NULL DEFAULT 1",
    # Whether it was started or given a `run_id`, so that somebody can ask for it again.
    "ALTER TABLE runs ADD COLUMN wanted BIGINT NOT NULL DEFAULT 0",
    # The names of the tools that its owner must have, with spaces between them.
    "ALTER TABLE runs ADD COLUMN tools TEXT",
    # When a Run that waits for approval times out. Its `owner` is 'waiting' meanwhile.
    "ALTER TABLE runs ADD COLUMN due_at DOUBLE PRECISION",
    # Since when its deadline has stood still, which is until an owner adopts it again.
    "ALTER TABLE runs ADD COLUMN paused_at DOUBLE PRECISION",
    "CREATE INDEX runs_by_due_time ON runs (due_at) WHERE due_at IS NOT NULL",
    # `steered` says that a steer began the epoch. `reasoning` is what readers were shown of the
    # last step's, unless the Result has just that. The rest is as before, less the request.
    "ALTER TABLE epochs RENAME TO old_epochs",
    """CREATE TABLE epochs (
        uid TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        steered BIGINT NOT NULL,
        token_digest TEXT,
        answered BLOB,
        ending BLOB,
        text BLOB,
        reasoning BLOB,
        answer BLOB,
        PRIMARY KEY (uid, epoch)
    )""",
    # In version 1, a later epoch had an attempt only if a steer began it.
    """INSERT INTO epochs SELECT uid, epoch, CASE WHEN epoch > 1 AND EXISTS (
        SELECT 1 FROM attempts WHERE attempts.uid = was.uid AND attempts.epoch = was.epoch
    ) THEN 1 ELSE 0 END, token_digest, answered, ending, text, NULL, answer
    FROM old_epochs AS was""",
    "DROP INDEX runs_by_age",
    _share_prompts,
    "DROP TABLE old_epochs",
    "CREATE INDEX runs_by_prompt ON runs (prompt)",
    "CREATE INDEX links_by_parent ON links (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX links_by_piece ON links (piece)",
    # One index for each kind of listing.
    "CREATE INDEX runs_by_age ON runs (created_at, uid)",
    "CREATE INDEX runs_by_key ON runs (instance, created_at, uid)",
    "CREATE INDEX runs_by_state ON runs (state, created_at, uid)",
    "CREATE INDEX runs_by_key_and_state ON runs (instance, state, created_at, uid)",
    "ALTER TABLE attempts ADD COLUMN saved BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE attempts ADD COLUMN step BIGINT NOT NULL DEFAULT 1",
    "ALTER TABLE attempts ADD COLUMN cause TEXT",
    "ALTER TABLE attempts ADD COLUMN response_id TEXT",
    "ALTER TABLE attempts ADD COLUMN served_model TEXT",
    "ALTER TABLE attempts ADD COLUMN estimated BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE attempts ADD COLUMN unpriced BIGINT NOT NULL DEFAULT 0",
    _mark_inexact_bills,
    "CREATE INDEX attempts_by_day ON attempts (day)",
    # A held bill is listed in its Run's place, even once the Run is gone.
    "ALTER TABLE attempts ADD COLUMN run_created_at DOUBLE PRECISION NOT NULL DEFAULT 0",
    """UPDATE attempts SET run_created_at = COALESCE(
        (SELECT created_at FROM runs WHERE runs.uid = attempts.uid), 0
    ) WHERE standing <> 'settled'""",
    "CREATE INDEX attempts_held_by_age ON attempts (run_created_at, uid) WHERE standing = 'held'",
    # What a Run has added to its conversation. `format.ENTRY_KINDS` has the kinds.
    """CREATE TABLE entries (
        uid TEXT NOT NULL,
        position BIGINT NOT NULL,
        epoch BIGINT NOT NULL,
        step BIGINT NOT NULL,
        kind TEXT NOT NULL,
        body BLOB NOT NULL,
        PRIMARY KEY (uid, position)
    )""",
)


def _sum_held_bills(script: Script) -> None:
    """A key's sums get its own held bills, and those of all keys go to the whole store's."""
    for period in ("''", "substr(day, 1, 7)", "day"):
        for scope in ("'key:' || instance", "'store'"):
            script.run(
                f"""INSERT INTO balances SELECT scope, period, 0, 0, 0, 0, 0, SUM(cost), SUM(tokens)
                FROM (
                    SELECT {scope} AS scope, {period} AS period, cost,
                    input_tokens + output_tokens AS tokens FROM attempts WHERE standing = 'held'
                ) AS bills WHERE 1 = 1 GROUP BY scope, period
                ON CONFLICT (scope, period) DO UPDATE SET unknown_cost = excluded.unknown_cost,
                unknown_tokens = excluded.unknown_tokens"""
            )


def _name_calls(script: Script) -> None:
    last = ("", 0)
    while found := script.run(
        f"""SELECT uid, position, body FROM entries WHERE (uid, position) > (?, ?)
        AND kind NOT IN ('step', 'said') ORDER BY uid, position LIMIT {_BATCH_ENTRIES}""",
        *last,
    ):
        named = []
        for uid, position, body in found:
            entry = json.loads(body)
            call_id = (
                entry["call"]["id"] if "call" in entry else entry.get("result", entry)["call_id"]
            )
            named.append((call_id.encode(), uid, position))
        script.many("UPDATE entries SET call_id = ? WHERE uid = ? AND position = ?", named)
        last = found[-1][:2]


_VERSION_3: tuple[str | Callable[[Script], None], ...] = (
    # A worker of version 2 checks the version only when it opens the store. Whatever it would do to
    # a Run or a balance names one of these three columns, and so fails.
    "ALTER TABLE runs RENAME COLUMN adoptions TO fruitless_adoptions",
    "ALTER TABLE balances RENAME COLUMN held_cost TO reserved_cost",
    "ALTER TABLE balances RENAME COLUMN held_tokens TO reserved_tokens",
    # The part of what is reserved that belongs to held bills. The rest is for calls in flight.
    "ALTER TABLE balances ADD COLUMN unknown_cost BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE balances ADD COLUMN unknown_tokens BIGINT NOT NULL DEFAULT 0",
    _sum_held_bills,
    # PostgreSQL refuses to update a table that is published for replication and has no key.
    "DROP TABLE spectre_schema",
    "CREATE TABLE spectre_schema (version BIGINT PRIMARY KEY)",
    "INSERT INTO spectre_schema VALUES (0)",
    # The call that an entry is about, so that nobody reads a result to learn that it is there.
    "ALTER TABLE entries ADD COLUMN call_id BLOB",
    _name_calls,
    # It is 0 until the last of the writes that a large request takes.
    "ALTER TABLE runs ADD COLUMN has_whole_prompt BIGINT NOT NULL DEFAULT 1",
    # The output cap that was sent.
    "ALTER TABLE attempts ADD COLUMN cap BIGINT",
    # What a deployment file last said of this allowance. It is set again only if that changes.
    "ALTER TABLE spending_limits ADD COLUMN declared TEXT NOT NULL DEFAULT ''",
    # The sums of settled attempts that have left the ledger, for reports. `instance` is '' for the
    # keys that are forgotten.
    """CREATE TABLE past_attempts (
        instance TEXT NOT NULL,
        labels TEXT NOT NULL,
        model TEXT NOT NULL,
        day TEXT NOT NULL,
        estimated BIGINT NOT NULL,
        attempts BIGINT NOT NULL,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        cost BIGINT NOT NULL,
        unpriced BIGINT NOT NULL,
        PRIMARY KEY (instance, labels, model, day, estimated)
    )""",
    "CREATE INDEX past_attempts_by_labels ON past_attempts (labels) WHERE labels <> ''",
    # Labels are a JSON object with its names in order, or '' for none. Listings use `run_labels`.
    "ALTER TABLE runs ADD COLUMN labels TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE attempts ADD COLUMN labels TEXT NOT NULL DEFAULT ''",
    """CREATE TABLE run_labels (
        uid TEXT NOT NULL,
        scope TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (uid, scope)
    )""",
    "CREATE INDEX run_labels_by_age ON run_labels (scope, created_at, uid)",
    "ALTER TABLE runs ADD COLUMN background BIGINT NOT NULL DEFAULT 0",
    # It is 1 for a Stream that has not sent its first request, since nobody has read it yet.
    "ALTER TABLE runs ADD COLUMN awaits_reader BIGINT NOT NULL DEFAULT 0",
    # While a Run is queued: what for, the lines that it stands in, with spaces between them, and
    # since when. `queued_seconds` is the length of its earlier waits.
    "ALTER TABLE runs ADD COLUMN waits_for TEXT",
    "ALTER TABLE runs ADD COLUMN lines TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN queued_at DOUBLE PRECISION",
    "ALTER TABLE runs ADD COLUMN queued_seconds DOUBLE PRECISION NOT NULL DEFAULT 0",
    """CREATE TABLE queue (
        uid TEXT NOT NULL,
        line TEXT NOT NULL,
        instance TEXT NOT NULL,
        rank BIGINT NOT NULL,
        round BIGINT NOT NULL,
        cost BIGINT NOT NULL,
        tokens BIGINT NOT NULL,
        PRIMARY KEY (uid, line)
    )""",
    "CREATE INDEX queue_in_order ON queue (line, rank, round, uid)",
    "CREATE INDEX queue_by_key ON queue (line, rank, instance, round)",
    # What a rate has counted of an attempt that is not settled. `rates.py` explains the tables.
    "ALTER TABLE attempts ADD COLUMN counted BLOB",
    "CREATE TABLE pauses (line TEXT PRIMARY KEY, until DOUBLE PRECISION NOT NULL)",
    """CREATE TABLE rate_counts (
        line TEXT NOT NULL,
        until DOUBLE PRECISION NOT NULL,
        requests BIGINT NOT NULL,
        tokens BIGINT NOT NULL,
        PRIMARY KEY (line, until)
    )""",
    "CREATE TABLE rate_calls (line TEXT NOT NULL, uid TEXT NOT NULL, PRIMARY KEY (line, uid))",
    # The newest value that each tool call of a live Run has given for its progress.
    """CREATE TABLE tool_progress (
        uid TEXT NOT NULL,
        call_id BLOB NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (uid, call_id)
    )""",
    # `ancestors` is the uids of the Runs above a child, from the root down, with nothing between
    # them. So the attempts of all the Runs below one are a range of an index.
    "ALTER TABLE runs ADD COLUMN parent TEXT",
    "ALTER TABLE runs ADD COLUMN ancestors TEXT",
    "ALTER TABLE attempts ADD COLUMN ancestors TEXT",
    "ALTER TABLE runs ADD COLUMN has_children BIGINT NOT NULL DEFAULT 0",
    "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX attempts_by_ancestors ON attempts (ancestors) WHERE ancestors IS NOT NULL",
    # `budgets` names the ancestors that have a row in the table of that name, with spaces between
    # them, and `has_budget` says that the Run has one itself. `budgets.py` explains the table.
    "ALTER TABLE runs ADD COLUMN budgets TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN has_budget BIGINT NOT NULL DEFAULT 0",
    """CREATE TABLE budgets (
        uid TEXT PRIMARY KEY,
        budget BLOB NOT NULL,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        cost BIGINT NOT NULL,
        calls BIGINT NOT NULL,
        open_input BIGINT NOT NULL,
        open_output BIGINT NOT NULL,
        open_cost BIGINT NOT NULL,
        open_calls BIGINT NOT NULL
    )""",
    # `conversations.py` explains these two tables. A Run has the name of its conversation.
    "ALTER TABLE runs ADD COLUMN conversation TEXT",
    """CREATE TABLE conversations (
        uid TEXT PRIMARY KEY,
        instance TEXT NOT NULL,
        name TEXT NOT NULL,
        title BLOB NOT NULL,
        turns BIGINT NOT NULL,
        is_deleted BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL
    )""",
    """CREATE UNIQUE INDEX conversations_by_name ON conversations (instance, name)
    WHERE is_deleted = 0""",
    "CREATE INDEX conversations_by_age ON conversations (instance, updated_at, uid)",
    """CREATE TABLE turns (
        conversation TEXT NOT NULL,
        number BIGINT NOT NULL,
        uid TEXT NOT NULL UNIQUE,
        standing TEXT NOT NULL,
        replaced_by BIGINT,
        is_restored BIGINT NOT NULL DEFAULT 0,
        PRIMARY KEY (conversation, number)
    )""",
    "CREATE INDEX turns_unfinished ON turns (conversation, number) WHERE standing = 'unfinished'",
    """CREATE INDEX turns_replaced ON turns (conversation, replaced_by)
    WHERE replaced_by IS NOT NULL""",
)

_MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)
VERSION = len(_MIGRATIONS)


def version(script: Script, tables: list[str], name: str) -> int:
    """The version of the store that has these tables. Raises if it is not ours to open."""
    if not tables:
        return 0
    found = script.run("SELECT version FROM spectre_schema") if "spectre_schema" in tables else []
    current = found[0][0] if found else None
    if not isinstance(current, int):
        raise StoreError(
            "store_invalid", f"{name} is a database, but not a Spectre store: choose another"
        )
    if current > VERSION:
        raise StoreError(
            "store_too_new",
            f"{name} has schema version {current}, and this Spectre reads up to {VERSION}: "
            "upgrade Spectre",
        )
    return current


def check_allowed(current: int, may: May, name: str) -> None:
    if not current and may is May.ONLY_OPEN:
        raise StoreError("store_unavailable", f"{name} does not exist yet: check its address")
    if 0 < current < VERSION and may is not May.MIGRATE:
        raise StoreError(
            "store_outdated",
            f"{name} has format {current}, and this Spectre reads format {VERSION}: stop the older "
            "workers, then run `spectre store upgrade`",
        )


def migrate(script: Script, current: int) -> None:
    for steps in _MIGRATIONS[current:]:
        for step in steps:
            if isinstance(step, str):
                script.run(step)
            else:
                step(script)
    script.run("UPDATE spectre_schema SET version = ?", VERSION)
