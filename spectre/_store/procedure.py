"""The stored procedure through which PostgreSQL makes every write. It is made from `statements`.

It is given the steps of several changes, in their lock order. If a guard fails, it undoes
everything and goes again without that change. It commits by itself, so that its locks are gone
before the Runtime has anything more to say. Its name has a digest of its text, so two versions of
Spectre that share a store each call their own.
"""

import hashlib
import re
from collections.abc import Sequence

import msgspec

from spectre._store import statements
from spectre._store.database import Change, Step, lock_order


def _value(match: re.Match[str]) -> str:
    name = match[1]
    text, kind = f"(given ->> '{name}')", statements.TYPES.get(name, "text")
    if name == "now":
        return "moment"
    return f"decode({text}, 'base64')" if kind == "bytea" else f"{text}::{kind}"


def _branch(statement: statements.Statement) -> str:
    sql = re.sub("^SELECT", "PERFORM", statements.VALUE.sub(_value, statement.sql))
    lock = " FOR NO KEY UPDATE" if statement.locks else ""
    check = " passed := FOUND;" if statement.guard else ""
    return f"WHEN {statement.number} THEN {sql}{lock};{check}"


_BRANCHES = "\n".join(map(_branch, statements.ALL))
# Each statement must see what was committed while an earlier one waited for a lock. Plans are
# kept, and one made while a table was empty must still use its index. An intent to dispatch must be
# on disk before the request leaves, whatever the database's default is. A batch waits long for a
# lock only once, so that another program's open transaction costs the rest of the batch little.
_BODY = f"""(steps jsonb, moment float8, INOUT refused int[]) LANGUAGE plpgsql AS $$
DECLARE
    item jsonb; given jsonb; change int; passed bool; known int;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    PERFORM set_config('search_path', 'spectre', true), set_config('jit', 'off', true),
        set_config('enable_seqscan', 'off', true), set_config('lock_timeout', '2s', true),
        set_config('enable_bitmapscan', 'off', true),
        set_config('plan_cache_mode', 'force_generic_plan', true),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END;
    moment := COALESCE(moment, extract(epoch FROM clock_timestamp()));
    LOOP
        known := cardinality(refused);
        BEGIN
            FOR item IN SELECT jsonb_array_elements(steps) LOOP
                change := item -> 0;
                CONTINUE WHEN change = ANY (refused);
                given := item -> 2;
                passed := true;
                CASE (item -> 1)::int
{_BRANCHES}
                END CASE;
                IF NOT passed THEN refused := refused || change; END IF;
            END LOOP;
            EXIT WHEN cardinality(refused) = known;
            RAISE raise_exception;
        EXCEPTION
            WHEN raise_exception THEN NULL;
            WHEN deadlock_detected OR lock_not_available THEN
                refused := refused || change;
                PERFORM set_config('lock_timeout', '5ms', true);
        END;
    END LOOP;
    COMMIT;
END $$"""
_NAME = f"write_{hashlib.sha256(_BODY.encode()).hexdigest()[:16]}"

CREATE = f"CREATE PROCEDURE spectre.{_NAME}{_BODY}"
FIND = f"""SELECT 1 FROM pg_catalog.pg_proc
    WHERE proname = '{_NAME}' AND pronamespace = 'spectre'::regnamespace"""
CALL = f"CALL spectre.{_NAME}(%s::jsonb, %s::float8, '{{}}')".encode()


def argument(changes: Sequence[Change]) -> str:
    steps = [(index, step) for index, change in enumerate(changes) for step in change.steps]
    steps.sort(key=lambda pair: lock_order(pair[1]))
    listed = [(index, step.statement.number, _named(step)) for index, step in steps]
    return msgspec.json.encode(listed).decode()


def _named(step: Step) -> dict[str, object]:
    return {name: step.values[name] for name in step.statement.names if name != "now"}
