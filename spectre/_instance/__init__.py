"""The supervisors of keys, which own the tasks of their Runs."""
