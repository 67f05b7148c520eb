"""From what a caller asked for to what each target would be sent. Nothing here does I/O."""
