"""Telling others what Runs do: observers, OpenTelemetry and a sink's receipts."""
