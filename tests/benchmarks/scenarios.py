"""The loads, and the text that every client must receive under them."""

import itertools

import attrs

_WORDS = (
    *("The", " ferry", " leaves", " at", " noon", ",", " weather", " permitting", "."),
    *(" The", " café", " on", " board", " sells", ' "', "tea", '"', " for", " €", "2", ".\n\n"),
)


@attrs.frozen(kw_only=True)
class Scenario:
    """`streams` replies at once, written `per_write` tokens at a time, `interval` seconds apart."""

    streams: int
    tokens: int
    per_write: int
    interval: float = 0


SCENARIOS = {
    "bursts": Scenario(streams=4, tokens=10_000, per_write=10_000),
}


def reply(tokens):
    """Ends in a word, since a client may rightly trim trailing white space."""
    return [*itertools.islice(itertools.cycle(_WORDS), tokens - 1), " End"]
