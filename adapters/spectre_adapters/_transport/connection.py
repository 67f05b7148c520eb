"""One non-blocking socket, plain or TLS.

`trio.SSLStream` gives one TLS record per checkpoint, and a provider sends one record per token.
It also keeps buffers as large as its largest read. So Trio connects and waits, and the reads go
straight to the socket.
"""

import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Self

import trio
from trio.lowlevel import wait_readable, wait_writable

from spectre_adapters._transport import poller
from spectre_adapters._transport.keepalive import keep_alive

_READ_BYTES = 65_536
# A read has room for the largest TLS record. Bytes left inside OpenSSL would not wake us.
_RECORD_BYTES = 16_384
# At a model's own pace each wake-up finds one record, so we seldom check for a second.
_READS_BETWEEN_LOOKS = 3
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    """Reads and writes never wait, and fail with `OSError`."""

    __slots__ = ("_error", "_unlooked", "ended", "socket")

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.ended = False  # TLS can end while the socket shows nothing to read.
        self._error: OSError | None = None
        self._unlooked = 0  # reads to go before the next look for more than one record

    @classmethod
    async def open(cls, host: bytes, port: int, context: ssl.SSLContext | None) -> Self:
        stream = await trio.open_tcp_stream(host, port)
        self = cls(socket.socket(fileno=stream.socket.detach()))
        try:
            self.socket.setblocking(False)
            keep_alive(self.socket)
            if context is not None:
                await self._start_tls(context, host.decode("ascii"))
        except BaseException:
            self.close()
            raise
        return self

    async def _start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self.socket = tls = context.wrap_socket(
            self.socket, server_hostname=host.rstrip("."), do_handshake_on_connect=False
        )
        while True:
            try:
                return tls.do_handshake()
            except ssl.SSLWantReadError:
                wait = wait_readable
            except ssl.SSLWantWriteError:
                wait = wait_writable
            await wait(tls)

    def readable(self) -> Awaitable[None]:
        """Wait until `read` may return data. It is not `async`, to save a stack frame per token."""
        return trio.lowlevel.checkpoint() if self.ended else wait_readable(self.socket)  # noqa: ASYNC105

    def while_readable(self, callback: Callable[[], bool]) -> Awaitable[None]:
        """See `poller.while_readable`."""
        if self.ended or self.socket.fileno() == -1:
            return trio.lowlevel.checkpoint()  # noqa: ASYNC105
        return poller.while_readable(self.socket.fileno(), callback)

    async def writable(self, *, or_readable: bool) -> None:
        async def wake_on(wait: Callable[[socket.socket], Awaitable[None]]) -> None:
            # If the socket was closed, the next write raises that, outside any exception group.
            with contextlib.suppress(trio.ClosedResourceError, OSError, ValueError):
                await wait(self.socket)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wake_on, wait_writable)
            if or_readable:
                nursery.start_soon(wake_on, wait_readable)

    def read(self) -> bytes | None:
        """What has arrived: `None` if nothing has, and `b""` at the end."""
        sock = self.socket
        if type(sock) is not socket.socket:
            return self._read_records()
        try:
            return sock.recv(_READ_BYTES)
        except BlockingIOError:
            return None

    def _read_records(self) -> bytes | None:
        records = []
        room = _READ_BYTES
        try:
            while room > 0 and not self.ended:
                if record := self.socket.recv(_RECORD_BYTES):
                    records.append(record)
                    room -= len(record)
                    if not self._has_more(is_first=len(records) == 1):
                        break
                else:
                    self.ended = True
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self.ended, self._error = True, error
        # An ending that came with data is reported by the next read.
        if records:
            return b"".join(records)
        if self._error is not None:
            raise self._error
        return b"" if self.ended else None

    def _has_more(self, *, is_first: bool) -> bool:
        """Whether the socket has more to read.

        This asks the kernel, since OpenSSL keeps a 16 kB buffer after a read that finds nothing. A
        wrong "no" loses nothing, because the socket stays readable.
        """
        if self._unlooked:
            self._unlooked -= 1
            return False
        try:
            socket.socket.recv(self.socket, 1, socket.MSG_PEEK)
        except BlockingIOError:
            self._unlooked = _READS_BETWEEN_LOOKS if is_first else 0
            return False
        return True

    def write(self, data: memoryview) -> int:
        """Return how many bytes the socket took, which is none when it is full."""
        try:
            return self.socket.send(data)
        except _WOULD_BLOCK:
            return 0

    def free_write_buffer(self) -> None:
        """OpenSSL takes 16 kB for writing when it reads a session ticket, until the next write."""
        if type(self.socket) is not socket.socket:
            with contextlib.suppress(OSError):
                self.socket.send(b"")

    def is_quiet(self) -> bool:
        """False if the server has closed this idle connection, or has sent bytes unasked."""
        try:
            return self.read() is None
        except OSError:
            return False

    def close(self) -> None:
        if self.socket.fileno() != -1:
            trio.lowlevel.notify_closing(self.socket)
            poller.notify_closing(self.socket.fileno())
            # A forked child may hold the socket too, and then closing it would not hang up.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)
            self.socket.close()
