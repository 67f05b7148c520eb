"""Which Runs a Runtime drives: its lease, their checkpoints, and adoption."""
