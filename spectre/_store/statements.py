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
    RUN = auto()
    NEW_RUN = auto()
    PART_OF_RUN = auto()
    LEASE = auto()
    LIMIT = auto()
    KEY_BALANCE = auto()
    PROMPT = auto()  # A key's prompts are changed only under the lock of its balance.
    STORE_STRIPE = auto()
    STORE_BALANCE = auto()


_NAMES = {
    "bigint": """epoch step attempt fence version detached sanitized joined resolved wanted
        fruitless_adoptions receipt_count number started input_tokens output_tokens cost saved
        steered kept_from position stop pending required tokens stamp spent_cost spent_tokens
        reserved_cost reserved_tokens unknown_cost unknown_tokens unpriced estimated cap
        has_whole_prompt""",
    "float8": """now reuse_for deadline created_at run_created_at updated_at due_at paused_at
        seconds""",
    "bytea": """receipts usage reservation mark answered answer ending text reasoning body data
        command verdict receipt payload call_id""",
}
TYPES = {name: kind for kind, names in _NAMES.items() for name in names.split()}
"""The type of each value that is not text."""
VALUE = re.compile(r"(?<![\w']):([a-z_]+)")

# Without an allowance for the whole store, its balance is kept in stripes, so that Runtimes do not
# queue for one row. The balance is the sum of all these scopes.
WHOLE_STORE = "store"
STRIPES = tuple(f"store:{number}" for number in range(8))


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
RUN_FIXED = "uid instance digest operation reuse_for sanitized wanted tools receipts created_at"
RUN_CHANGING = """run_id provider model profile phase state epoch step attempt owner fence detached
    joined resolved deadline due_at paused_at prompt has_whole_prompt receipt_count receipt_id
    updated_at"""
INSERT_RUN = _guard(
    Rank.NEW_RUN, _insert("runs", f"{RUN_FIXED} {RUN_CHANGING}") + " ON CONFLICT DO NOTHING"
)
UPDATE_RUN = _guard(
    Rank.RUN,
    f"""UPDATE runs {_set(RUN_CHANGING)},
    fruitless_adoptions = COALESCE(:fruitless_adoptions, fruitless_adoptions),
    version = version + 1 WHERE uid = :uid AND version = :version""",
)
DELETE_RUN = _guard(Rank.RUN, "DELETE FROM runs WHERE uid = :uid AND version = :version")
RELEASE_RUNS = _write(
    Rank.RUN, "UPDATE runs SET owner = '', version = version + 1 WHERE owner = :owner"
)

# The ledger.
ATTEMPT_CHANGING = """run_id started standing input_tokens output_tokens cost dispatch error usage
    mark estimated unpriced response_id served_model"""
INSERT_ATTEMPT = _write(
    Rank.PART_OF_RUN,
    _insert(
        "attempts",
        f"""uid number instance epoch step model profile day cause reservation run_created_at cap
        {ATTEMPT_CHANGING}""",
    ),
)
UPDATE_ATTEMPT = _guard(
    Rank.PART_OF_RUN,
    f"""UPDATE attempts {_set(ATTEMPT_CHANGING)}
    WHERE uid = :uid AND number = :number AND standing = :was""",
)
_PAST_SUMS = ("attempts", "input_tokens", "output_tokens", "cost", "unpriced")
_ADD_TO_PAST = f"""INSERT INTO past_attempts {{}} ON CONFLICT (instance, model, day, estimated)
    DO UPDATE SET {", ".join(f"{n} = past_attempts.{n} + excluded.{n}" for n in _PAST_SUMS)}"""
SUM_UP_ATTEMPTS = _write(
    Rank.PART_OF_RUN,
    _ADD_TO_PAST.format(
        """SELECT instance, model, day, estimated, COUNT(*), SUM(input_tokens), SUM(output_tokens),
        SUM(cost), SUM(unpriced) FROM attempts WHERE uid = :uid AND standing = 'settled'
        AND dispatch NOT IN ('not_sent', 'refused') GROUP BY instance, model, day, estimated"""
    ),
)
DELETE_SETTLED_ATTEMPTS = _write(
    Rank.PART_OF_RUN, "DELETE FROM attempts WHERE uid = :uid AND standing = 'settled'"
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
LIMITS_ARE_THE_SAME = _guard(
    Rank.LIMIT,
    f"""SELECT 1 WHERE :stamp = (SELECT COALESCE(SUM(stamp), 0) FROM spending_limits
    WHERE scope IN (:scope, 'default', '{WHOLE_STORE}'))""",
)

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
ADD_TO_STRIPE = _write(Rank.STORE_STRIPE, _ADD)
ADD_TO_STORE = _write(Rank.STORE_BALANCE, _ADD)
STORE_FITS = _guard(Rank.STORE_BALANCE, _FITS.format(", ".join(map(repr, (WHOLE_STORE, *STRIPES)))))
LOCK_KEY = _write(
    Rank.KEY_BALANCE, "UPDATE balances SET unpriced = unpriced WHERE scope = :scope AND period = ''"
)
FORGET_BALANCE = _write(
    Rank.KEY_BALANCE,
    """DELETE FROM balances WHERE scope = :scope
    AND NOT EXISTS (SELECT 1 FROM spending_limits
        WHERE scope IN (:scope, 'default') AND COALESCE(cost, tokens) IS NOT NULL)
    AND NOT EXISTS (SELECT 1 FROM runs WHERE instance = :instance)
    AND NOT EXISTS (SELECT 1 FROM attempts WHERE instance = :instance AND standing = 'held')""",
)
_OF_A_FORGOTTEN_KEY = """FROM past_attempts WHERE instance = :instance
    AND NOT EXISTS (SELECT 1 FROM balances WHERE scope = :scope)"""
FORGET_NAME = (
    _write(
        Rank.KEY_BALANCE,
        _ADD_TO_PAST.format(
            f"SELECT '', model, day, estimated, {', '.join(_PAST_SUMS)} {_OF_A_FORGOTTEN_KEY}"
        ),
    ),
    _write(Rank.KEY_BALANCE, f"DELETE {_OF_A_FORGOTTEN_KEY}"),
)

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
