"""Every statement that changes the store. Both databases run these, and no others.

They hold guards and writes, and no rules. A guard is a statement that must find a row. If it finds
none, its whole change is undone, and the operation reads again.

Whatever order an operation lists them in, they run by `Rank`, and within a rank by the row that
they lock. So writers wait for each other in one order, even when several changes share a commit.

A value is written `:name`, and the store's clock `:now`.
"""

import re
from enum import IntEnum, auto

import attrs


class Rank(IntEnum):
    CONVERSATION = auto()
    RUN = auto()
    NEW_RUN = auto()
    PART_OF_RUN = auto()
    TURN = auto()
    LEASE = auto()
    LIMIT = auto()
    KEY_BALANCE = auto()
    KEY_LIMIT = auto()  # Read under that lock too, so that no Run slips past `forget`.
    PROMPT = auto()  # A key's prompts are changed only under the lock of its balance.
    LABEL_STRIPE = auto()
    LABEL_BALANCE = auto()
    STORE_STRIPE = auto()
    STORE_BALANCE = auto()
    BUDGET = auto()
    RATE = auto()


_NAMES = {
    "bigint": """epoch step attempt fence version detached sanitized joined resolved wanted
        fruitless_adoptions receipt_count number started input_tokens output_tokens cost saved
        steered kept_from position stop pending required tokens stamp spent_cost spent_tokens
        reserved_cost reserved_tokens unknown_cost unknown_tokens unpriced estimated cap
        has_whole_prompt background awaits_reader rank requests most_requests most_tokens
        most_calls has_children has_budget children calls open_input open_output open_cost
        open_calls most_input most_output most_cost turns turns_before is_deleted
        replaced_by""",
    "float8": """now reuse_for deadline created_at run_created_at updated_at due_at paused_at
        seconds queued_at queued_seconds until""",
    "bytea": """receipts usage reservation mark answered answer ending text reasoning body data
        command verdict receipt payload call_id counted budget title""",
}
TYPES = {name: kind for kind, names in _NAMES.items() for name in names.split()}
"""The type of each value that is not text."""
VALUE = re.compile(r"(?<![\w']):([a-z_]+)")

WHOLE_STORE = "store"
STRIPES = tuple(f":{number}" for number in range(8))


def striped(scope: str, stripe: str) -> str:
    """The balance of a label or of the store is the sum of its own row and of its stripes.

    Each Runtime adds to one stripe, so that they do not all queue for one row. Only a reservation
    under an allowance goes to the scope's own row, since those must see each other.
    """
    return scope + stripe if scope == WHOLE_STORE else stripe + scope


@attrs.frozen(eq=False)
class Statement:
    """With `locks`, it is a SELECT that keeps its row from other writers until the commit.

    `names` are those of its values, in the order in which they first appear.
    """

    number: int
    rank: Rank
    sql: str
    guard: bool
    locks: bool
    names: tuple[str, ...]
    blobs: tuple[str, ...]


ALL: list[Statement] = []


def _write(rank: Rank, sql: str, *, guard: bool = False, locks: bool = False) -> Statement:
    names = tuple(dict.fromkeys(VALUE.findall(sql)))
    blobs = tuple(name for name in names if TYPES.get(name) == "bytea")
    ALL.append(Statement(len(ALL), rank, " ".join(sql.split()), guard, locks, names, blobs))
    return ALL[-1]


def _guard(rank: Rank, sql: str, *, locks: bool = False) -> Statement:
    return _write(rank, sql, guard=True, locks=locks)


def _insert(table: str, columns: str) -> str:
    names = columns.split()
    return f"INSERT INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)})"


def _set(columns: str) -> str:
    return "SET " + ", ".join(f"{name} = :{name}" for name in columns.split())


# A Run. Every write but a checkpoint raises its version, so the version guards the fence too.
RUN_FIXED = """uid instance digest operation reuse_for sanitized wanted tools receipts created_at
    labels background parent ancestors budgets conversation"""
RUN_CHANGING = """provider model profile phase state epoch step attempt owner detached receipt_count
    receipt_id updated_at awaits_reader"""
# Most Runs never change these. Writing one costs time, and more if it is in an index.
RUN_SELDOM_CHANGING = """run_id fence joined resolved deadline due_at paused_at prompt
    has_whole_prompt waits_for lines queued_at queued_seconds has_children has_budget"""
INSERT_RUN = _guard(
    Rank.NEW_RUN,
    _insert("runs", f"{RUN_FIXED} {RUN_CHANGING} {RUN_SELDOM_CHANGING}")
    + " ON CONFLICT DO NOTHING",
)
UPDATE_RUN = _guard(
    Rank.RUN,
    f"""UPDATE runs {_set(RUN_CHANGING)},
    fruitless_adoptions = COALESCE(:fruitless_adoptions, fruitless_adoptions),
    version = version + 1 WHERE uid = :uid AND version = :version""",
)
UPDATE_REST_OF_RUN = _write(Rank.RUN, f"UPDATE runs {_set(RUN_SELDOM_CHANGING)} WHERE uid = :uid")
DELETE_RUN = _guard(Rank.RUN, "DELETE FROM runs WHERE uid = :uid AND version = :version")
RELEASE_RUNS = _write(
    Rank.RUN, "UPDATE runs SET owner = '', version = version + 1 WHERE owner = :owner"
)

# The ledger.
ATTEMPT_CHANGING = """run_id started standing input_tokens output_tokens cost dispatch error usage
    mark estimated unpriced response_id served_model counted"""
INSERT_ATTEMPT = _write(
    Rank.PART_OF_RUN,
    _insert(
        "attempts",
        f"""uid number instance epoch step model profile day cause reservation run_created_at cap
        labels ancestors {ATTEMPT_CHANGING}""",
    ),
)
UPDATE_ATTEMPT = _guard(
    Rank.PART_OF_RUN,
    f"""UPDATE attempts {_set(ATTEMPT_CHANGING)}
    WHERE uid = :uid AND number = :number AND standing = :was""",
)
_PAST_SUMS = ("attempts", "input_tokens", "output_tokens", "cost", "unpriced")
_ADD_TO_PAST = f"""INSERT INTO past_attempts {{}}
    ON CONFLICT (instance, labels, model, day, estimated)
    DO UPDATE SET {", ".join(f"{n} = past_attempts.{n} + excluded.{n}" for n in _PAST_SUMS)}"""


_SETTLED_AND_ALONE = """uid = :uid AND standing = 'settled'
    AND NOT EXISTS (SELECT 1 FROM runs WHERE uid = :uid)"""


def _sum_up_attempts(rank: Rank, instance: str) -> tuple[Statement, Statement]:
    """Move a deleted Run's settled attempts from the ledger to its sums."""
    settled = f"FROM attempts WHERE {_SETTLED_AND_ALONE} AND instance <> ''"
    sums = f"""SELECT {instance}, labels, model, day, estimated, COUNT(*), SUM(input_tokens),
        SUM(output_tokens), SUM(cost), SUM(unpriced) {settled}
        AND dispatch NOT IN ('not_sent', 'refused')
        GROUP BY instance, labels, model, day, estimated"""
    return _write(rank, _ADD_TO_PAST.format(sums)), _write(rank, f"DELETE {settled}")


SUM_UP_ATTEMPTS = _sum_up_attempts(Rank.PART_OF_RUN, "instance")
DELETE_QUEUED_ATTEMPT = _write(
    Rank.PART_OF_RUN, "DELETE FROM attempts WHERE uid = :uid AND standing = 'queued'"
)

# A checkpoint. It leaves the version alone, so that it cannot starve a cancel from far away.
STILL_STREAMING = _guard(
    Rank.RUN,
    """SELECT 1 FROM runs WHERE uid = :uid AND owner = :owner AND fence = :fence
    AND phase = 'dispatched' AND epoch = :epoch AND attempt = :attempt""",
    locks=True,
)
SAVE_PROGRESS = _guard(
    Rank.PART_OF_RUN,
    f"""UPDATE attempts {_set("dispatch usage mark saved")}
    WHERE uid = :uid AND number = :attempt AND saved < :saved""",
)
TAKE_PROGRESS = _guard(
    Rank.PART_OF_RUN,
    "UPDATE attempts SET saved = 0 WHERE uid = :uid AND number = :attempt AND saved = :saved",
)
CLEAR_ADOPTIONS = _write(
    Rank.PART_OF_RUN,
    "UPDATE runs SET fruitless_adoptions = 0 WHERE uid = :uid AND fruitless_adoptions > 0",
)
STILL_OWNED = _guard(
    Rank.RUN,
    """SELECT 1 FROM runs WHERE uid = :uid AND owner = :owner AND fence = :fence
    AND state <> 'cancelled'""",
    locks=True,
)
SAVE_TOOL_PROGRESS = _write(
    Rank.PART_OF_RUN,
    _insert("tool_progress", "uid call_id data")
    + " ON CONFLICT (uid, call_id) DO UPDATE SET data = excluded.data",
)
DELETE_TOOL_PROGRESS = _write(Rank.PART_OF_RUN, "DELETE FROM tool_progress WHERE uid = :uid")
INSERT_CHUNK = _write(
    Rank.PART_OF_RUN, _insert("chunks", "uid lane stop data") + " ON CONFLICT DO NOTHING"
)

# The other parts of a Run.
BEGIN_EPOCH = _write(
    Rank.PART_OF_RUN,
    """INSERT INTO epochs (uid, epoch, steered, token_digest) VALUES (:uid, :epoch, :steered,
    COALESCE(:token_digest, (SELECT token_digest FROM epochs
        WHERE uid = :uid AND epoch = :kept_from)))""",
)
_EPOCH = "WHERE uid = :uid AND epoch = :epoch"
STORE_ANSWER = _write(Rank.PART_OF_RUN, f"UPDATE epochs {_set('answer answered')} {_EPOCH}")
END_EPOCH = _write(
    Rank.PART_OF_RUN,
    f"""UPDATE epochs {_set("ending text reasoning")}, answer = NULL,
    answered = COALESCE(:answered, answered) {_EPOCH}""",
)
AMEND_ENDING = _write(Rank.PART_OF_RUN, f"UPDATE epochs {_set('ending')} {_EPOCH}")
INSERT_ENTRY = _write(
    Rank.PART_OF_RUN, _insert("entries", "uid position epoch step kind call_id body")
)
REPLACE_ENTRY = _write(
    Rank.PART_OF_RUN, "UPDATE entries SET body = :body WHERE uid = :uid AND position = :position"
)
INSERT_LABEL = _write(Rank.PART_OF_RUN, _insert("run_labels", "uid scope created_at"))
DELETE_LABELS = _write(Rank.PART_OF_RUN, "DELETE FROM run_labels WHERE uid = :uid")
INSERT_COMMAND = _write(Rank.PART_OF_RUN, _insert("run_commands", "uid id pending command"))
DECIDE_COMMAND = _write(
    Rank.PART_OF_RUN,
    "UPDATE run_commands SET pending = 0, verdict = :verdict WHERE uid = :uid AND id = :id",
)
DELETE_CHUNKS, *DELETE_OTHER_PARTS = (
    _write(Rank.PART_OF_RUN, f"DELETE FROM {table} WHERE uid = :uid")
    for table in ("chunks", "entries", "epochs", "run_commands")
)

# Receipts.
INSERT_RECEIPT = _write(
    Rank.PART_OF_RUN,
    """INSERT INTO outbox (uid, position, instance, owner, required, retry_at, receipt, payload)
    VALUES (:uid, :position, :instance, :owner, :required, 0, :receipt, :payload)""",
)
_RECEIPT = "WHERE uid = :uid AND position = :position"
DELETE_RECEIPT = _write(Rank.PART_OF_RUN, f"DELETE FROM outbox {_RECEIPT}")
PUT_OFF_RECEIPT = _write(
    Rank.PART_OF_RUN, f"UPDATE outbox SET retry_at = :now + :seconds {_RECEIPT}"
)

# Leases. One that was only just extended is left alone, so that admissions do not queue for it.
EXTEND_LEASE = _write(
    Rank.LEASE,
    """INSERT INTO leases (id, expires_at) SELECT :owner, :now + :seconds WHERE NOT EXISTS (
        SELECT 1 FROM leases WHERE id = :owner
        AND expires_at BETWEEN :now + :seconds * 0.9 AND :now + :seconds * 1.1
    ) ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at""",
)
LEASE_HAS_LAPSED = _guard(
    Rank.LEASE, "SELECT 1 FROM leases WHERE id = :owner AND expires_at < :now", locks=True
)
DELETE_LEASE = _write(Rank.LEASE, "DELETE FROM leases WHERE id = :owner")
DELETE_IDLE_LEASES = _write(
    Rank.LEASE,
    """DELETE FROM leases WHERE expires_at < :now - :seconds
    AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.owner = leases.id)""",
)

# Allowances. Each setting of them has a random `stamp`, so a sum of stamps shows any change.
SET_LIMIT = _write(
    Rank.LIMIT,
    _insert("spending_limits", "scope per cost tokens stamp")
    + """ ON CONFLICT (scope, per) DO UPDATE
    SET cost = excluded.cost, tokens = excluded.tokens, stamp = excluded.stamp""",
)
DECLARE_LIMIT = _write(
    Rank.LIMIT,
    _insert("spending_limits", "scope per cost tokens stamp declared")
    + """ ON CONFLICT (scope, per) DO UPDATE SET cost = excluded.cost, tokens = excluded.tokens,
    stamp = excluded.stamp, declared = excluded.declared
    WHERE spending_limits.declared <> excluded.declared""",
)
_SAME_LIMITS = """SELECT 1 WHERE :stamp = (SELECT COALESCE(SUM(stamp), 0) FROM spending_limits
    WHERE scope IN ({}))"""
LIMITS_ARE_THE_SAME = _guard(
    Rank.KEY_LIMIT, _SAME_LIMITS.format(f":scope, 'default', '{WHOLE_STORE}'")
)
LABEL_LIMITS_ARE_THE_SAME = _guard(Rank.LIMIT, _SAME_LIMITS.format(":scope"))

# Balances. A reservation is added first, which locks the rows, and then checked.
SUMS = (
    *("spent_cost", "spent_tokens", "reserved_cost", "reserved_tokens"),
    *("unknown_cost", "unknown_tokens", "unpriced"),
)
_ADD = f"""INSERT INTO balances (scope, period, {", ".join(SUMS)}) VALUES
    {", ".join(f"(:scope, {period}, :{', :'.join(SUMS)})" for period in ("''", ":month", ":day"))}
    ON CONFLICT (scope, period) DO UPDATE
    SET {", ".join(f"{name} = balances.{name} + excluded.{name}" for name in SUMS)}"""
_FITS = """SELECT 1 FROM (
        SELECT SUM(spent_cost + reserved_cost) AS cost,
        SUM(spent_tokens + reserved_tokens) AS tokens
        FROM balances WHERE scope IN ({}) AND period = :period
    ) AS used WHERE cost <= COALESCE(:cost, cost) AND tokens <= COALESCE(:tokens, tokens)"""
ADD_TO_KEY = _write(Rank.KEY_BALANCE, _ADD)
KEY_FITS = _guard(Rank.KEY_BALANCE, _FITS.format(":scope"))
_ROWS_OF_LABEL = ", ".join([":scope", *(f"'{stripe}' || :scope" for stripe in STRIPES)])
_ROWS_OF_STORE = ", ".join(repr(striped(WHOLE_STORE, stripe)) for stripe in ("", *STRIPES))
ADD_TO_LABEL_STRIPE = _write(Rank.LABEL_STRIPE, _ADD)
ADD_TO_LABEL = _write(Rank.LABEL_BALANCE, _ADD)
LABEL_FITS = _guard(Rank.LABEL_BALANCE, _FITS.format(_ROWS_OF_LABEL))
ADD_TO_STRIPE = _write(Rank.STORE_STRIPE, _ADD)
ADD_TO_STORE = _write(Rank.STORE_BALANCE, _ADD)
STORE_FITS = _guard(Rank.STORE_BALANCE, _FITS.format(_ROWS_OF_STORE))
LOCK_KEY = _write(
    Rank.KEY_BALANCE, "UPDATE balances SET unpriced = unpriced WHERE scope = :scope AND period = ''"
)

# Children, and the budgets that they share with their ancestors.

HAS_THESE_CHILDREN = _guard(
    Rank.PART_OF_RUN, "SELECT 1 WHERE :children = (SELECT COUNT(*) FROM runs WHERE parent = :uid)"
)
BUDGET_SUMS = (
    *("input_tokens", "output_tokens", "cost", "calls"),
    *("open_input", "open_output", "open_cost", "open_calls"),
)
INSERT_BUDGET = _write(Rank.BUDGET, _insert("budgets", f"uid budget {' '.join(BUDGET_SUMS)}"))
ADD_TO_BUDGET = _write(
    Rank.BUDGET,
    f"UPDATE budgets SET {', '.join(f'{n} = {n} + :{n}' for n in BUDGET_SUMS)} WHERE uid = :uid",
)
BUDGET_FITS = _guard(
    Rank.BUDGET,
    """SELECT 1 FROM budgets WHERE uid = :uid
    AND COALESCE(input_tokens + open_input <= :most_input, TRUE)
    AND COALESCE(output_tokens + open_output <= :most_output, TRUE)
    AND COALESCE(input_tokens + open_input + output_tokens + open_output <= :most_tokens, TRUE)
    AND COALESCE(cost + open_cost <= :most_cost, TRUE)
    AND COALESCE(calls + open_calls <= :most_calls, TRUE)""",
)
DELETE_BUDGET = _write(Rank.BUDGET, "DELETE FROM budgets WHERE uid = :uid")

# Conversations. Every new turn, and a deletion, is guarded by the count of turns.

INSERT_CONVERSATION = _guard(
    Rank.CONVERSATION,
    _insert("conversations", "uid instance name title turns is_deleted created_at updated_at")
    + " ON CONFLICT DO NOTHING",
)
UPDATE_CONVERSATION = _guard(
    Rank.CONVERSATION,
    f"""UPDATE conversations {_set("title turns is_deleted updated_at")}
    WHERE uid = :uid AND turns = :turns_before AND is_deleted = 0""",
)
DELETE_CONVERSATION = _write(
    Rank.CONVERSATION,
    """DELETE FROM conversations WHERE uid = :uid
    AND NOT EXISTS (SELECT 1 FROM turns WHERE conversation = :uid)""",
)
INSERT_TURN = _write(Rank.TURN, _insert("turns", "conversation number uid standing"))
REPLACE_TURNS = _write(
    Rank.TURN,
    """UPDATE turns SET replaced_by = :replaced_by
    WHERE conversation = :conversation AND number >= :number AND replaced_by IS NULL""",
)
RESTORE_TURN = _write(
    Rank.TURN,
    "UPDATE turns SET number = :number, replaced_by = NULL, is_restored = 1 WHERE uid = :uid",
)
END_TURN = _write(Rank.TURN, "UPDATE turns SET standing = :standing WHERE uid = :uid")
DELETE_TURN = _write(Rank.TURN, "DELETE FROM turns WHERE uid = :uid")

# Forgetting. Spending stays in the sums that reports read, under no name.

_KEY_IS_UNUSED = """NOT EXISTS (SELECT 1 FROM runs WHERE instance = :instance)
    AND NOT EXISTS (SELECT 1 FROM attempts WHERE instance = :instance AND standing = 'held')"""
_HAS_NO_ALLOWANCE = """NOT EXISTS (SELECT 1 FROM spending_limits
    WHERE scope IN ({}) AND COALESCE(cost, tokens) IS NOT NULL)"""
DELETE_LIMITS = _write(Rank.LIMIT, "DELETE FROM spending_limits WHERE scope = :scope")
KEY_IS_UNUSED = _guard(Rank.KEY_BALANCE, f"SELECT 1 WHERE {_KEY_IS_UNUSED}")
DELETE_BALANCE = _write(Rank.KEY_BALANCE, "DELETE FROM balances WHERE scope = :scope")
DELETE_IDLE_BALANCE = _write(
    Rank.KEY_BALANCE,
    f"""DELETE FROM balances WHERE scope = :scope AND {_KEY_IS_UNUSED}
    AND {_HAS_NO_ALLOWANCE.format(":scope, 'default'")}""",
)
DELETE_IDLE_LABEL = _write(
    Rank.LABEL_STRIPE,
    f"""DELETE FROM balances WHERE scope IN ({_ROWS_OF_LABEL})
    AND {_HAS_NO_ALLOWANCE.format(":scope")} AND 0 = (
        SELECT SUM(reserved_cost + reserved_tokens) FROM balances
        WHERE scope IN ({_ROWS_OF_LABEL}) AND period = ''
    )""",
)


def _move_past_sums(rank: Rank, to: str, which: str) -> tuple[Statement, Statement]:
    kept = f"SELECT {to}, model, day, estimated, {', '.join(_PAST_SUMS)} FROM past_attempts"
    return (
        _write(rank, _ADD_TO_PAST.format(f"{kept} WHERE {which}")),
        _write(rank, f"DELETE FROM past_attempts WHERE {which}"),
    )


# The attempts of a child stay, under no name, while another key's Run counts them in its usage.
_UNNAME_ATTEMPTS = _write(
    Rank.PART_OF_RUN,
    f"""UPDATE attempts SET instance = '', run_id = '', response_id = NULL
    WHERE {_SETTLED_AND_ALONE}
    AND EXISTS (SELECT 1 FROM runs WHERE runs.uid = substr(attempts.ancestors, 1, length(:uid)))""",
)
FORGET_ATTEMPTS = (_UNNAME_ATTEMPTS, *_sum_up_attempts(Rank.KEY_BALANCE, "''"))
FORGET_NAME = _move_past_sums(
    Rank.KEY_BALANCE,
    "'', labels",
    "instance = :instance AND NOT EXISTS (SELECT 1 FROM balances WHERE scope = :scope)",
)
FORGET_LABELS = _move_past_sums(Rank.LABEL_STRIPE, "instance, ''", "labels = :labels")
DELETE_RECEIPTS = _write(Rank.PART_OF_RUN, "DELETE FROM outbox WHERE instance = :instance")

# The queue. `queue.py` explains a line, and the order in it.

OWNER_IS_LIVE = """EXISTS (SELECT 1 FROM runs WHERE runs.uid = {0}.uid AND (runs.owner = {1}
    OR (SELECT expires_at FROM leases WHERE id = runs.owner) >= {2}))"""
# With `=` in place of BETWEEN, PostgreSQL may walk the whole line to find the key's last Run.
JOIN_LINE = _write(
    Rank.PART_OF_RUN,
    """INSERT INTO queue (uid, line, instance, rank, round, cost, tokens)
    VALUES (:uid, :line, :instance, :rank, COALESCE(
        (SELECT round + 2 FROM queue WHERE line = :line AND rank = :rank
            AND instance BETWEEN :instance AND :instance
            ORDER BY instance DESC, round DESC LIMIT 1),
        (SELECT round + 1 FROM queue WHERE line = :line AND rank = :rank ORDER BY round LIMIT 1),
        0
    ), :cost, :tokens)
    ON CONFLICT (uid, line) DO UPDATE SET cost = excluded.cost, tokens = excluded.tokens""",
)
LEAVE_LINE = _write(Rank.PART_OF_RUN, "DELETE FROM queue WHERE uid = :uid AND line = :line")
NOBODY_IS_AHEAD = _guard(
    Rank.LIMIT,
    f"""SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM pauses WHERE line = :line AND until > :now)
    AND NOT EXISTS (SELECT 1 FROM queue WHERE line = :line AND rank <= :rank
        AND {OWNER_IS_LIVE.format("queue", ":owner", ":now")})""",
)

# Rates. A rate's row in `pauses` is also the lock on all that it has counted.

LOCK_RATE = _write(
    Rank.RATE,
    """INSERT INTO pauses (line, until) VALUES (:line, 0)
    ON CONFLICT (line) DO UPDATE SET until = pauses.until""",
)
PAUSE = _write(
    Rank.RATE,
    """INSERT INTO pauses (line, until) VALUES (:line, :now + :seconds)
    ON CONFLICT (line) DO UPDATE SET until = excluded.until WHERE excluded.until > pauses.until""",
)
DELETE_OLD_COUNTS = _write(
    Rank.RATE, "DELETE FROM rate_counts WHERE line = :line AND until <= :now"
)
RATE_HAS_ROOM = _guard(
    Rank.RATE,
    """SELECT 1 FROM (
        SELECT COALESCE(SUM(requests), 0) AS requests, COALESCE(SUM(tokens), 0) AS tokens
        FROM rate_counts WHERE line = :line AND until > :now
    ) AS used WHERE requests <= COALESCE(:most_requests, requests)
    AND tokens <= COALESCE(:most_tokens, tokens)""",
)
ADD_TO_COUNT = _write(
    Rank.RATE,
    """INSERT INTO rate_counts (line, until, requests, tokens)
    SELECT :line, :until, :requests, :tokens WHERE :until > :now
    ON CONFLICT (line, until) DO UPDATE SET requests = rate_counts.requests + excluded.requests,
    tokens = rate_counts.tokens + excluded.tokens""",
)
FEW_ARE_CALLING = _guard(
    Rank.RATE,
    f"""SELECT 1 WHERE :most_calls >= (SELECT COUNT(*) FROM rate_calls
    WHERE line = :line AND {OWNER_IS_LIVE.format("rate_calls", ":owner", ":now")})""",
)
BEGIN_CALL = _write(Rank.RATE, _insert("rate_calls", "line uid"))
END_CALL = _write(Rank.RATE, "DELETE FROM rate_calls WHERE line = :line AND uid = :uid")

# Prompts.
_LINK_IS_USED = """(EXISTS (SELECT 1 FROM runs WHERE prompt = :link)
    OR EXISTS (SELECT 1 FROM links AS child WHERE child.parent = :link))"""
LINK_EXISTS = _guard(Rank.PROMPT, "SELECT 1 FROM links WHERE id = :link")
INSERT_PIECE = _write(Rank.PROMPT, _insert("pieces", "digest data") + " ON CONFLICT DO NOTHING")
INSERT_LINK = _write(Rank.PROMPT, _insert("links", "id parent piece") + " ON CONFLICT DO NOTHING")
DELETE_LINK = _guard(Rank.PROMPT, f"DELETE FROM links WHERE id = :link AND NOT {_LINK_IS_USED}")
LINK_IS_USED = _guard(Rank.PROMPT, f"SELECT 1 WHERE {_LINK_IS_USED}")
DELETE_PIECE_IF_UNUSED = _write(
    Rank.PROMPT,
    """DELETE FROM pieces WHERE digest = :digest
    AND NOT EXISTS (SELECT 1 FROM links WHERE piece = :digest)""",
)
