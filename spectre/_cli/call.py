"""One call in the foreground, which a signal or a closed pipe stops promptly."""

import contextlib
import os
import signal
from collections.abc import AsyncIterator

import trio

from spectre import (
    Committed,
    Delta,
    Hypothesis,
    InferenceCompleted,
    Options,
    ReasoningDelta,
    Run,
    RunState,
    RunStatus,
    SpectreError,
    Stream,
    UsageUpdate,
)
from spectre._cli.answer import Answer
from spectre._cli.exits import Exit
from spectre._cli.setup import Setup

_SIGNALS: dict[int, Exit] = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.TERMINATED}
_CANCEL_TIMEOUT = 5.0
_GRACE = 0.5


def call(setup: Setup, prompt: str, options: Options, *, as_json: bool) -> Exit:
    async def run() -> Answer:
        return await _Call(as_json).run(setup, prompt, options)

    return trio.run(run).conclude()


class _Call:
    def __init__(self, as_json: bool) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._answer = Answer(as_json=as_json, on_unwritable=self._stop_from_thread)
        self._stop = trio.Event()
        self._admitted = trio.Event()
        self._run: Run | None = None

    async def run(self, setup: Setup, prompt: str, options: Options) -> Answer:
        with trio.open_signal_receiver(*_SIGNALS) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch, signals)
                nursery.start_soon(self._stop_when_asked)
                try:
                    async with setup.open() as runtime:
                        instance = runtime.instance()
                        async with await instance.stream(prompt, **options) as stream:
                            self._run = instance.run(stream.run_id)
                            self._answer.run_id = stream.run_id
                            self._admitted.set()
                            await self._read(stream)
                except SpectreError as error:
                    self._answer.fail(error)
                nursery.cancel_scope.cancel()
        return self._answer

    async def _read(self, stream: Stream) -> None:
        async for event in stream:
            match event:
                case Delta(text=text):
                    self._answer.add(text)
                case UsageUpdate(usage=usage) | InferenceCompleted(usage=usage):
                    self._answer.usage = usage
                case ReasoningDelta() | Hypothesis():
                    pass
                case Committed(result=result):
                    self._answer.approve(result)
                case ending:
                    self._answer.fail(ending.error)

    async def _watch(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            self._answer.stopped = _SIGNALS[number]
            self._stop.set()

    def _stop_from_thread(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._stop.set)

    async def _stop_when_asked(self) -> None:
        """Commit a cancel. The Stream then ends, and `run` normally returns within the grace."""
        await self._stop.wait()
        with trio.move_on_after(_CANCEL_TIMEOUT), contextlib.suppress(SpectreError):
            await self._admitted.wait()
            assert self._run is not None
            usage = (await _commit_cancel(self._run)).usage
            if self._answer.usage is None or usage.total_tokens is not None:
                self._answer.usage = usage
        await trio.sleep(_GRACE)
        # A local engine cannot be stopped while it reads a prompt, and both the Runtime and the
        # interpreter would wait for its thread.
        os._exit(self._answer.conclude())


async def _commit_cancel(run: Run) -> RunStatus:
    """`Run.cancel` also waits for the provider to stop, which is not needed here."""
    while True:
        with trio.move_on_after(_GRACE) as wait:
            await run.cancel("the command was stopped")
        status = await run.status()
        if status.state is RunState.CANCELLED or not wait.cancelled_caught:
            return status
