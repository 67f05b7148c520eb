"""Lengths of time as users write them, such as `30s` or `1.5h`."""

import re
from decimal import Decimal

_SECONDS = {"ms": "0.001", "s": "1", "m": "60", "h": "3600", "d": "86400", "w": "604800"}
UNITS = ", ".join(_SECONDS)


def seconds_in(text: str) -> float | None:
    """`None` if the text is not a number followed by a unit."""
    written = re.fullmatch(rf"(\d{{1,15}}(?:\.\d+)?) ?({'|'.join(_SECONDS)})", text.strip())
    return float(Decimal(written[1]) * Decimal(_SECONDS[written[2]])) if written else None
