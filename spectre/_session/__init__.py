"""One epoch of one Run, from its first demand to its committed ending."""
