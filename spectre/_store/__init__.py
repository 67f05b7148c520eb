"""Checkpoints and the ledger. Every module but `store` and `sqlite` is plain SQL in a `Tx`."""
