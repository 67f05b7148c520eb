"""The tables, and their version.

A released version is never edited: a change is a new entry in `_MIGRATIONS`. Columns of type
BLOB hold UTF-8 or the JSON of a value, so that any text, NUL included, is stored as it is.
"""

from spectre._store.database import StoreError, Tx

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
    # `answered` is the usage at milestone 1. `answer` is kept only between the milestones.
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

_VERSION_2 = (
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
    # What readers were shown of the last step's reasoning, unless the Result has just that.
    "ALTER TABLE epochs ADD COLUMN reasoning BLOB",
    # Whether a steer began the epoch. In version 1, only such a later epoch had an attempt.
    "ALTER TABLE epochs ADD COLUMN steered BIGINT NOT NULL DEFAULT 0",
    """UPDATE epochs SET steered = 1 WHERE epoch > 1 AND EXISTS (
        SELECT 1 FROM attempts WHERE attempts.uid = epochs.uid AND attempts.epoch = epochs.epoch
    )""",
    "ALTER TABLE attempts ADD COLUMN step BIGINT NOT NULL DEFAULT 1",
    "ALTER TABLE attempts ADD COLUMN cause TEXT",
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

_MIGRATIONS = (_VERSION_1, _VERSION_2)
VERSION = len(_MIGRATIONS)


def version(tx: Tx, tables: list[str], name: str) -> int:
    """The version of the store that has these tables. Raises if it is not ours to open."""
    if not tables:
        return 0
    row = tx.one("SELECT version FROM spectre_schema") if "spectre_schema" in tables else None
    if row is None or not isinstance(row[0], int):
        raise StoreError(
            "store_invalid", f"{name} is a database, but not a Spectre store: choose another"
        )
    if row[0] > VERSION:
        raise StoreError(
            "store_too_new",
            f"{name} has schema version {row[0]}, and this Spectre reads up to {VERSION}: "
            "upgrade Spectre",
        )
    return row[0]


def migrate(tx: Tx, current: int) -> None:
    for statements in _MIGRATIONS[current:]:
        for statement in statements:
            tx.run(statement)
    tx.run("UPDATE spectre_schema SET version = ?", VERSION)
