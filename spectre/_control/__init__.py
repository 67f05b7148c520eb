"""What callers do with Runs that exist: reading, steering, approving, settling and deleting."""
