"""Checkpoints and the ledger. An operation is plain SQL in a `Tx`.

`store` runs the operations, on `sqlite` or `postgres`.
"""
