"""Marks for what the wire wants back and a `Reasoning` has no field for.

They travel as its signature, which is opaque and returns only to the model that made it.
"""

VERBATIM = "responses:reasoning_text"
"""The trace's text is the reasoning itself, and not a summary."""
COMMENTARY = "responses:commentary"
"""The trace's text is commentary, which structured output keeps out of the answer.

With no text, the trace is from a turn that the first release stored, whose text is commentary.
"""
BREAK = "\n\n"
"""What sets commentary apart in an answer's text. It ends the earlier part, and is not replayed."""
