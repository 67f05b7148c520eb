"""Questions that are put to a server before a call, and that generate nothing."""

from typing import Any

from spectre import Dispatch, SpectreError, TokenCount
from spectre.adapter import Bounds
from spectre_adapters.http._adapter import HttpAdapter
from spectre_adapters.http._lowering import Json

_NO_SUCH_ENDPOINT = (404, 405, 501)


async def ask(adapter: HttpAdapter, path: str, body: Json | None, bounds: Bounds) -> Any:
    try:
        return await adapter.fetch("GET" if body is None else "POST", path, body, bounds)
    except SpectreError as error:
        # Whatever became of the question, the call itself has not left.
        if error.dispatch is not Dispatch.REFUSED:
            error.dispatch = Dispatch.NOT_SENT
        raise


async def count(
    adapter: HttpAdapter, path: str, body: Json, field: str, bounds: Bounds
) -> TokenCount | None:
    """The count in the reply's `field`, or `None` from a server that does not count."""
    try:
        reply = await ask(adapter, path, body, bounds)
    except SpectreError as error:
        if error.status in _NO_SUCH_ENDPOINT:
            return None
        raise
    # Some servers answer a path that they do not know with status 200.
    tokens = reply.get(field) if isinstance(reply, dict) else None
    return TokenCount(tokens) if type(tokens) is int and tokens > 0 else None
