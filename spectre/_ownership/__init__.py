"""Which Runs a Runtime drives: its room for them, its lease, their checkpoints, and adoption."""
