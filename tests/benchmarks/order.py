"""What a client asks the server for, in its prompt, and the text that it must then receive."""

import itertools
import json
from typing import NamedTuple

_WORDS = (
    *("The", " ferry", " leaves", " at", " noon", ",", " weather", " permitting", "."),
    *(" The", " café", " on", " board", " sells", ' "', "tea", '"', " for", " €", "2", ".\n\n"),
)


class Order(NamedTuple):
    """Write number n of `per_write` tokens is due at `start + n * interval`, on the machine's
    monotonic clock. A `start` of 0 is when the request arrives."""

    tokens: int
    per_write: int
    interval: float = 0
    start: float = 0

    def prompt(self):
        return f"order={json.dumps(self)}"

    @classmethod
    def within(cls, body):
        return cls(*json.loads(body.partition(b"order=")[2].partition(b"]")[0] + b"]"))


def reply(tokens):
    """Ends in a word, since a client may rightly trim trailing white space."""
    return [*itertools.islice(itertools.cycle(_WORDS), tokens - 1), " End"]
