"""Marks for what the wire wants back and a `Reasoning` has no field for.

They travel as its signature, which is opaque and returns only to the model that made it.
"""

VERBATIM = "responses:reasoning_text"
"""The trace's text is the reasoning itself, and not a summary."""
COMMENTARY = "responses:commentary"
"""The turn's text was a remark on the way to the answer. The trace holds nothing else."""
