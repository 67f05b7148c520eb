"""Fills a database from one of the stores that earlier releases wrote.

A file in `stores` is named for its release, and is never changed. It is a dump of SQLite, which
PostgreSQL can load too, unless there is a `.postgres.sql` that the release wrote there itself.
"""

import contextlib
import sqlite3
from pathlib import Path

import psycopg

from tests.support.postgres import query

STORES = Path(__file__).with_name("stores")
HISTORY = "0.1.0-history"
_NAMESPACE = "CREATE SCHEMA spectre; SET search_path = spectre; CREATE DOMAIN blob AS bytea;"
_UIDS = "SELECT run_id, uid FROM runs"


def restore(store, name=HISTORY):
    """Fill an empty store. Returns each Run's uid, by its id."""
    script = (STORES / f"{name}.sql").read_text(encoding="utf-8")
    if "://" not in store:
        with contextlib.closing(sqlite3.connect(store)) as connection:
            connection.executescript(f"BEGIN; {script} COMMIT;")
            return dict(connection.execute(_UIDS))
    if (own := STORES / f"{name}.postgres.sql").exists():
        query(store, own.read_text(encoding="utf-8"))
    else:
        query(store, _NAMESPACE + script.replace("\\", "\\\\"))
    return dict(query(store, _UIDS.replace("runs", "spectre.runs")))


def multiply(store, count):
    """Add copies of a completed Run to a restored store, each with a prompt of its own."""
    changes = {
        "uid": "'f' || n",
        "instance": "'key ' || (n % 1000)",
        "run_id": "'copy ' || n",
        "created_at": "created_at - n",
        "spec": "CAST(replace(CAST(spec AS TEXT), :old, :new || n || '\"') AS BLOB)",
    }
    if on_postgres := "://" in store:
        text = "replace(convert_from(spec, 'UTF8'), :old, :new || n || '\"')"
        changes["spec"] = f"convert_to({text}, 'UTF8')"
    connection = psycopg.connect(store) if on_postgres else sqlite3.connect(store)
    with contextlib.closing(connection):
        if on_postgres:
            connection.execute("SET search_path = spectre")
        ((uid,),) = connection.execute("SELECT uid FROM runs WHERE run_id = 'completed'")
        for table in ("runs", "epochs", "attempts"):
            found = connection.execute(f"SELECT * FROM {table} WHERE 0 = 1")
            columns = ", ".join(changes.get(name, name) for name, *_ in found.description)
            columns = columns.replace(":old", """'"whole"'""").replace(
                ":new", f"'\"{'word ' * 200}'"
            )
            connection.execute(
                f"""WITH RECURSIVE numbers (n) AS (
                    SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}
                ) INSERT INTO {table} SELECT {columns} FROM {table}, numbers WHERE uid = '{uid}'"""
            )
        connection.commit()
