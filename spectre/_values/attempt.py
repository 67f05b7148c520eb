"""One provider call, as the ledger records it."""

import attrs

from spectre._values.errors import Dispatch
from spectre._values.usage import Usage


@attrs.frozen(kw_only=True)
class Attempt:
    """`error` is the code that ended it. `held` means that its bill is unknown: see `resolve`."""

    number: int
    epoch: int
    model: str
    dispatch: Dispatch
    usage: Usage
    error: str | None = None
    held: bool = False
