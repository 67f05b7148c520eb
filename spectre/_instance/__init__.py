"""Supervision, control and recovery: the tasks that own Runs, and the handles on them."""
