"""Runs generations one at a time, each in a thread, and keeps the models that they load.

One generation already uses every core. Only the generation whose turn it is may touch the loaded
models.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from spectre import Dispatch, SpectreError
from spectre.adapter import Bounds, Descriptor, PushTransport
from spectre_adapters.local._cache import Location
from spectre_adapters.local._decoder import Began
from spectre_adapters.local._settings import Settings

if TYPE_CHECKING:
    from spectre_adapters.local._engine import Engine

_MAX_LOADED = 2


class Generation(PushTransport):
    """One call. Closing it stops the engine at its next token."""

    def __init__(self, descriptor: Descriptor, bounds: Bounds) -> None:
        super().__init__(bounds)
        self.descriptor = descriptor
        self.closed = False
        self.refusal: SpectreError | None = None
        self.opened = trio.Event()
        self.stopped = trio.Event()

    def emit(self, text: str) -> bool:
        data = text.encode()
        return self.push(data, len(data)) if data else not self.closed

    def end(self, error: SpectreError | None = None) -> None:
        self.closed = True
        super().end(error)


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._turn = trio.Semaphore(1)
        self._current: Generation | None = None
        self._engines: dict[Location, Engine] = {}
        self._closed = False

    @trio.lowlevel.enable_ki_protection
    async def start(self, location: Location, descriptor: Descriptor, bounds: Bounds) -> Generation:
        """Wait for the turn, then until the model is loaded and has taken the prompt."""
        await self._turn.acquire()
        generation = Generation(descriptor, bounds)
        token = trio.lowlevel.current_trio_token()

        def on_loop(function: Callable[[], None]) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(function)

        def run() -> None:
            try:
                self._run(location, generation, lambda: on_loop(generation.opened.set))
            finally:
                on_loop(pass_turn)

        def pass_turn() -> None:
            thread.join()  # The thread ends right after scheduling this call.
            self._current = None
            self._turn.release()
            generation.opened.set()
            generation.stopped.set()

        thread = threading.Thread(target=run, name="spectre-local")
        try:
            if self._closed:
                raise SpectreError(
                    "runtime_closed",
                    "the local adapter is closed: make the call inside open_runtime",
                    dispatch=Dispatch.NOT_SENT,
                )
            thread.start()
        except BaseException:
            self._turn.release()
            raise
        self._current = generation
        try:
            await generation.opened.wait()
        except BaseException:
            generation.end()
            raise
        if generation.refusal is not None:
            raise generation.refusal
        return generation

    async def wait_stopped(self, descriptor: Descriptor) -> None:
        """Return once the engine has left a call whose transport is closed."""
        current = self._current
        if current is not None and current.closed and current.descriptor == descriptor:
            await current.stopped.wait()

    @trio.lowlevel.enable_ki_protection
    async def aclose(self) -> None:
        self._closed = True
        if (current := self._current) is not None:
            current.end()
            with trio.CancelScope(shield=True):
                await current.stopped.wait()
        while self._engines:
            self._engines.popitem()[1].close()

    def _run(self, location: Location, generation: Generation, opened: Callable[[], None]) -> None:
        body = generation.descriptor.body
        try:
            engine = self._engine(location)
            prompt = engine.chat.encode(body["messages"], body.get("prefix", ""))
        except SpectreError as error:
            generation.refusal = error
            return
        except Exception as error:  # noqa: BLE001 - the top of a thread.
            generation.refusal = _crash(error, Dispatch.NOT_SENT)
            return
        if not generation.push(Began(len(prompt))):
            return
        opened()
        try:
            generation.push(engine.generate(prompt, body, generation.emit))
        except Exception as error:  # noqa: BLE001 - the top of a thread.
            generation.end(_crash(error, None))
        generation.end()

    def _engine(self, location: Location) -> "Engine":
        from spectre_adapters.local._engine import Engine

        engine = self._engines.pop(location, None)
        if engine is None:
            if len(self._engines) == _MAX_LOADED:
                self._engines.pop(next(iter(self._engines))).close()
            engine = Engine(location.folder, self._settings)
        self._engines[location] = engine
        return engine


def _crash(error: Exception, dispatch: Dispatch | None) -> SpectreError:
    return SpectreError(
        "provider_error",
        f"the local engine failed ({type(error).__name__}: {error}): check the model's files, "
        "the free memory and the installation of the local extra",
        dispatch=dispatch,
    )
