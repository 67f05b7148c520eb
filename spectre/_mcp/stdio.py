"""A server as a child process.

The SDK's own transport reads a line of any length, cannot say whether a request was written, and
leaves the process running if ours is killed.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import anyio
import mcp_types as types
import trio
from anyio.streams.memory import MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from spectre import _threads
from spectre._mcp.declaration import Declaration, Down, expanded
from spectre._mcp.delivery import DELIVERY, MOST_MESSAGE_BYTES, TOO_LARGE, Delivery
from spectre._values.text import valid

_GRACE = 1.0
_STDERR_BYTES_KEPT, _STDERR_SHOWN = 8000, 500
_MOST_UNREAD_MESSAGES = 10_000
_SHORTEST_SECRET = 6
# Its input closes when our process ends, however that happens. `$0` is the server's process group.
_WATCHDOG = 'read _; sleep 1; kill -s TERM -- "-$0" && sleep 1 && kill -s KILL -- "-$0"'

_log = logging.getLogger("spectre")


class _Outbox:
    """The SDK's write stream. A task of its own writes, so that no cancel leaves half a line."""

    def __init__(self) -> None:
        self.lines, self.to_write = trio.open_memory_channel[tuple[bytes, Delivery | None]](0)

    async def send(self, item: SessionMessage, /) -> None:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
        is_call = getattr(item.message, "method", None) == "tools/call"
        delivery = DELIVERY.get() if is_call else None
        try:
            await self.lines.send((line, delivery))
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            raise anyio.BrokenResourceError from None
        if delivery is not None:
            delivery.left = True

    async def aclose(self) -> None:
        self.lines.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.lines.close()


class Stdio:
    """Owns one run of the server's program, and every process in its group."""

    def __init__(self, server: Declaration) -> None:
        self._server = server
        self._secrets: set[str] = set()
        self._stderr = b""
        self._trouble: str | None = None

    @property
    def trouble(self) -> str | None:
        """Why the connection ended, if the server was the cause."""
        text = self._stderr.decode(errors="replace")
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "[redacted]") if len(secret) >= _SHORTEST_SECRET else text
        last = "".join(c for c in " ".join(text.split())[-_STDERR_SHOWN:] if c.isprintable())
        return self._trouble and self._trouble + (f", after writing: {last}" if last else "")

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Any, Any]]:
        own = expanded(self._server.env, self._secrets)
        self._secrets.update(own.values())
        outbox = _Outbox()
        arrivals, inbox = anyio.create_memory_object_stream[SessionMessage | Exception](0)
        with arrivals, inbox:
            async with (
                self._running(get_default_environment() | own) as process,
                trio.open_nursery() as nursery,
            ):
                nursery.start_soon(self._read, process, arrivals, outbox)
                nursery.start_soon(self._write, process, arrivals, outbox)
                nursery.start_soon(self._watch, process, arrivals)
                yield inbox, outbox
                nursery.cancel_scope.cancel()

    @contextlib.asynccontextmanager
    async def _running(self, environment: Mapping[str, str]) -> AsyncIterator[trio.Process]:
        command, pipe, nowhere = self._server.command or (), subprocess.PIPE, subprocess.DEVNULL
        # In a session of its own, it does not get the Ctrl-C that stops one answer in a chat.
        try:
            process = await trio.lowlevel.open_process(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=environment,
                cwd=self._server.cwd,
                start_new_session=True,
            )
        except OSError as error:
            why = f"{error.filename or command[0]}: {str(error.strerror).lower()}"
            raise Down(f"could not be started ({why}): check its command") from None
        watchdog, listening = None, trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_stderr, process, listening)
            try:
                # Without a shell there is no watchdog, and the server still sees its input close.
                with trio.CancelScope(shield=True), contextlib.suppress(OSError):
                    watchdog = await trio.lowlevel.open_process(
                        ["/bin/sh", "-c", _WATCHDOG, str(process.pid)],
                        stdin=pipe,
                        stdout=nowhere,
                        stderr=nowhere,
                        start_new_session=True,
                        env={"PATH": os.defpath},
                    )
                yield process
            finally:
                with trio.CancelScope(shield=True):
                    await self._stop(process)
                    if watchdog is not None:
                        watchdog.kill()
                        await watchdog.wait()
                        await _close(watchdog.stdin)
                listening.deadline = trio.current_time() + _GRACE

    async def _stop(self, process: trio.Process) -> None:
        await _close(process.stdin)
        for harder in (signal.SIGTERM, signal.SIGKILL):
            with trio.move_on_after(_GRACE):
                await process.wait()
            _signal_group(process, harder)
        with trio.move_on_after(_GRACE):
            await process.wait()
        await _close(process.stdout)

    async def _watch(self, process: trio.Process, arrivals: MemoryObjectSendStream[Any]) -> None:
        """A child of the server may keep its output open after it has died."""
        await self._note_exit(process)
        await trio.sleep(_GRACE)
        arrivals.close()

    async def _note_exit(self, process: trio.Process) -> None:
        code = await process.wait()
        self._trouble = f"exited with status {code}" if code >= 0 else f"got signal {-code}"

    async def _read(
        self, process: trio.Process, arrivals: MemoryObjectSendStream[Any], outbox: _Outbox
    ) -> None:
        assert process.stdout is not None
        line = bytearray()
        with arrivals, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for chunk in process.stdout:
                for number, piece in enumerate(bytes(chunk).split(b"\n")):
                    if number:
                        whole, line = bytes(line), bytearray()
                        if message := await _threads.by_size(whole, _parsed, whole):
                            await arrivals.send(SessionMessage(message))
                    line += piece
                    if len(line) > MOST_MESSAGE_BYTES:
                        self._trouble = TOO_LARGE
                        return
                if outbox.lines.statistics().tasks_waiting_send > _MOST_UNREAD_MESSAGES:
                    self._trouble = "stopped reading its input"
                    return
            outbox.to_write.close()
            self._trouble = self._trouble or "closed its output"
            with trio.move_on_after(_GRACE):  # Its exit status says more.
                await self._note_exit(process)

    async def _write(
        self, process: trio.Process, arrivals: MemoryObjectSendStream[Any], outbox: _Outbox
    ) -> None:
        assert process.stdin is not None
        with outbox.to_write, contextlib.suppress(trio.ClosedResourceError):
            async for line, delivery in outbox.to_write:
                try:
                    await process.stdin.send_all(line)
                except trio.BrokenResourceError:
                    if delivery is not None:
                        delivery.bounced = True
                    self._trouble = self._trouble or "closed its input"
                    break
        await trio.sleep(_GRACE)  # It may still have answers to earlier calls to give.
        arrivals.close()

    async def _keep_stderr(self, process: trio.Process, listening: trio.CancelScope) -> None:
        assert process.stderr is not None
        with listening:
            async for chunk in process.stderr:
                self._stderr = (self._stderr + chunk)[-_STDERR_BYTES_KEPT:]
                _log.debug('MCP server "%s" wrote: %r', self._server.name, chunk)
        await _close(process.stderr)


async def _close(pipe: trio.abc.AsyncResource | None) -> None:
    if pipe is not None:
        await trio.aclose_forcefully(pipe)


def _signal_group(process: trio.Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _parsed(line: bytes) -> types.JSONRPCMessage | None:
    """Many servers print other things too, which are skipped."""
    try:
        value = json.loads(line.decode(errors="replace"))
        if b"\\ud" in line.lower():  # JavaScript cuts strings in the middle of a character.
            value = json.loads(valid(json.dumps(value, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None
    try:
        return types.jsonrpc_message_adapter.validate_python(value, by_name=False)
    except ValueError:
        match value:
            case {"jsonrpc": _, "id": int(number)} if "method" not in value:
                error = types.ErrorData(code=types.PARSE_ERROR, message="The answer is malformed")
                return types.JSONRPCError(jsonrpc="2.0", id=int(number), error=error)
        return None
