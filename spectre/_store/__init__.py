"""Runs, their output and the ledger, in memory, in SQLite or in PostgreSQL.

An operation is an async function of a `Tx`. It reads, decides in Python, and lists the
`statements` of one guarded write. `store` makes that write, and runs the operation again if a guard
fails. So the rules are written once, and no database holds a lock while Python thinks.
"""
