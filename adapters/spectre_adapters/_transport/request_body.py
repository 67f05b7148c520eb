"""A request body that is safe to abandon."""

from collections.abc import AsyncIterator

import httpx


class RequestBody(httpx.ByteStream):
    """httpx's own is a generator, which a failed or cancelled write leaves unfinalized."""

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _Pieces(self)


class _Pieces(AsyncIterator[bytes]):
    def __init__(self, body: RequestBody) -> None:
        self._pieces = iter(body)

    async def __anext__(self) -> bytes:
        for piece in self._pieces:
            return piece
        raise StopAsyncIteration
