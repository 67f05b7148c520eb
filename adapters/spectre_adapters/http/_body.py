"""The body of an httpx response as a pull transport."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import cast

import httpx
import trio

from spectre import SpectreError
from spectre.adapter import Transport
from spectre_adapters._transport import Exchange
from spectre_adapters.http._failures import truncated
from spectre_adapters.http._inflate import Inflater, Slicer, compression_of

_CLOSE_SECONDS = 1.0
# This is more HTTP chunks than fit in one read of httpx's stock transport.
_MAX_BUFFERED_CHUNKS = 16_384


class FirstChunk(bytes):
    """The first bytes of a body. They take its headers to the decoder, which does no I/O."""

    headers: Mapping[str, str]


class Body(Transport):
    """Yields non-empty `bytes` of at most `limit`, with any content encoding undone."""

    def __init__(
        self, response: httpx.Response, limit: int, provider: str, *, with_headers: bool = False
    ) -> None:
        stream = cast(httpx.AsyncByteStream, response.stream)
        encoding = compression_of(response.headers.get("content-encoding", ""))
        if not isinstance(stream, Exchange):
            with contextlib.suppress(httpx.ResponseNotRead):
                # A mock transport or an event hook may have read it, which also inflates it.
                stream, encoding = httpx.ByteStream(response.content), ""
        # A provider's headers take kilobytes, so they are not kept for the length of a stream.
        self._closable = stream if isinstance(stream, Exchange) else response
        self._limit = limit
        self._provider = provider
        self._chunks = aiter(stream)
        self._foreign = isinstance(self._chunks, AsyncGenerator)
        self._plain = not encoding
        self._pieces = Slicer(limit) if self._plain else Inflater(limit, encoding)
        self._holding = False
        self._owed_headers = response.headers if with_headers else None

    def _with_headers(self, chunk: bytes) -> bytes:
        if self._owed_headers is None:
            return chunk
        first = FirstChunk(chunk)
        first.headers, self._owed_headers = self._owed_headers, None
        return first

    async def receive(self) -> bytes | None:
        while True:
            # Our own transport yields to other tasks at each read. A user's transport may not.
            if self._holding or self._foreign:
                await trio.lowlevel.checkpoint()
            if self._holding:
                if piece := self._pieces.take():
                    return self._with_headers(piece)
                self._holding = False
            try:
                chunk = await anext(self._chunks)
            except StopAsyncIteration:
                if self._pieces.is_whole():
                    return None
                raise truncated(self._provider, "its compressed data stops short") from None
            except (httpx.RequestError, OSError) as error:
                raise truncated(self._provider, error) from error
            if self._plain and 0 < len(chunk) <= self._limit:
                return self._with_headers(chunk)
            self._pieces.feed(chunk)
            self._holding = True
            del chunk

    async def _relay_to(self, take: Callable[[bytes], bool]) -> None:
        is_as_it_came = self._plain and not self._holding and self._owed_headers is None
        if is_as_it_came and isinstance(self._chunks, Exchange):
            await self._chunks.relay_to(take, self._limit)

    @property
    def _is_closed(self) -> bool:
        return isinstance(self._closable, Exchange) and self._closable.is_closed

    async def read_into(self, buffer: bytearray, limit: int) -> None:
        """Read to the end, or until `buffer` holds more than `limit` bytes."""
        while len(buffer) <= limit and (item := await self.receive()):
            buffer += item

    async def drain(self) -> None:
        # The answer is already whole, so a failure here costs only the connection.
        with contextlib.suppress(SpectreError):
            while await self.receive():
                pass

    async def aclose(self) -> None:
        if isinstance(self._closable, Exchange):
            self._closable.close()
            return
        with trio.move_on_after(_CLOSE_SECONDS, shield=True):
            try:
                if isinstance(self._chunks, AsyncGenerator):
                    await _unwind(self._chunks)
            finally:
                await self._closable.aclose()


async def _unwind(chunks: AsyncGenerator[bytes, None]) -> None:
    """Finish httpx's nest of generators.

    `aclose` would reach only the outermost, and leave the rest to the garbage collector and its
    warnings. A cancellation raised in the innermost passes through them all.
    """
    with trio.CancelScope() as scope, contextlib.suppress(httpx.RequestError, OSError):
        scope.cancel()
        for _ in range(_MAX_BUFFERED_CHUNKS):
            if await anext(chunks, None) is None:
                break
    await chunks.aclose()
