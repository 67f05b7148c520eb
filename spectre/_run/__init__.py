"""One live Run: its task, the plan that the task follows, and the log of its output."""
