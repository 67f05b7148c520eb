"""Turns what a caller asked for into what each target would be sent. Nothing here does I/O."""
