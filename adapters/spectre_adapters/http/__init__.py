"""What HTTP dialects share."""
