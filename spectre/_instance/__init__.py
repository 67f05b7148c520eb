"""The supervisor, which owns the tasks of every key's Runs."""
