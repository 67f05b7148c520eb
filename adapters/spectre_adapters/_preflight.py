"""Asking a server for the size of a prompt."""

from spectre import SpectreError, TokenCount
from spectre.adapter import Bounds
from spectre_adapters._lowering import Json
from spectre_adapters.http import HttpAdapter

_NO_SUCH_ENDPOINT = (404, 405, 501)


async def count(
    adapter: HttpAdapter, path: str, body: Json, field: str, bounds: Bounds
) -> TokenCount | None:
    """The count in the reply's `field`, or `None` from a server that does not count."""
    try:
        reply = await adapter.preflight(path, body, bounds)
    except SpectreError as error:
        if error.status in _NO_SUCH_ENDPOINT:
            return None
        raise
    # Some servers answer a path that they do not know with status 200.
    tokens = reply.get(field) if isinstance(reply, dict) else None
    return TokenCount(tokens) if type(tokens) is int and tokens > 0 else None
