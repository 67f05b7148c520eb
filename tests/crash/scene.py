"""Two providers, an owner in a child process, and an onlooker that can adopt nothing."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import attrs
import trio

import spectre
from tests.crash import owner
from tests.support import chat
from tests.support.responses import INPUT_TOKENS, Background
from tests.support.server import serve

# The first piece ends inside a hidden block, so seeing its text proves where the checkpoint is.
HIDING = ["Hello,<think>secret ", "secret</thi", "nk> dear", " world"]
PIECES = ["Hello,", " dear", " world"]
ANSWER = "Hello, dear world"

_ROOT = Path(__file__).resolve().parents[2]
_PATIENCE = 60


class Chat(Background):
    """The same jobs as Chat Completions, which gives no way back to them."""

    def frames(self, job):
        frames = [chat.frame(), *map(chat.frame, job.said)]
        if job.status == "completed":
            frames.append(chat.frame(finish="stop", usage=(INPUT_TOKENS, len(job.said))) + chat.END)
        return frames


async def until(look):
    """Poll the store, which tells another process of a change in no other way."""
    while not await look():  # noqa: ASYNC110
        await trio.sleep(0.01)


@attrs.define
class Side:
    """One provider and its Run, as the onlooker sees them."""

    name: str
    provider: Background
    user: spectre.Instance
    seen: list = attrs.Factory(list)

    @property
    def run(self):
        return self.user.run(self.name)

    def follow(self):
        return self.run.follow(self.seen[-1].cursor if self.seen else None)

    async def hear(self, kind):
        """Follow up to the next event of a kind."""
        async with self.follow() as follower:
            async for event in follower:
                self.seen.append(event)
                if event.kind == kind:
                    return event
        raise AssertionError(f"no {kind} in {self.seen}")

    async def say_first_piece(self):
        job = await self.provider.job()
        job.advance()
        assert (await self.hear("delta")).text == "Hello,"
        return job

    async def money(self):
        spending = await self.user.spending()
        return spending.spent.cost, spending.held.cost

    async def outcome(self):
        """Follow to the end, and check what must hold of every Run."""
        async with self.follow() as follower:
            self.seen += [event async for event in follower]
        *earlier, last = self.seen
        assert {event.kind for event in earlier} <= {"delta", "inference_completed", "superseded"}
        [status] = await self.user.runs()
        assert status.state == ("completed" if last.kind == "result" else last.kind)
        sent = [attempt for attempt in status.attempts if attempt.dispatch != "not_sent"]
        assert self.provider.generations == len(sent)
        spent, held = await self.money()
        assert spent == sum(a.usage.cost or 0 for a in status.attempts if not a.held)
        assert bool(held) == any(attempt.held for attempt in status.attempts)
        for event in self.seen:
            assert "secret" not in getattr(event, "text", getattr(event, "partial_text", ""))
        if last.kind == "result":
            deltas = [e.text for e in earlier if e.kind == "delta" and e.epoch == last.epoch]
            assert "".join(deltas) == last.result.text == ANSWER
        return last


@attrs.define
class Scene:
    resumable: Side
    plain: Side
    child: trio.Process
    store: str
    urls: list
    guarded: list = attrs.Factory(list)

    @property
    def sides(self):
        return self.resumable, self.plain

    async def freeze(self):
        """Stop the child at a moment when it cannot be holding SQLite's write lock."""

        def stop():
            with contextlib.ExitStack() as stack:
                if not self.store.startswith("postgresql://"):
                    file = sqlite3.connect(self.store, timeout=_PATIENCE)
                    stack.enter_context(contextlib.closing(file)).execute("BEGIN IMMEDIATE")
                self.child.send_signal(signal.SIGSTOP)
                os.waitpid(self.child.pid, os.WUNTRACED)

        await trio.to_thread.run_sync(stop)

    async def kill(self):
        """A crash alone frees no reservation."""
        before = [await side.money() for side in self.sides]
        self.child.kill()
        assert await self.child.wait() == -signal.SIGKILL
        assert [await side.money() for side in self.sides] == before
        assert all(held > 0 for _, held in before)

    def restart(self):
        return spectre.open_runtime(
            providers=owner.providers(*self.urls),
            store=self.store,
            limits=owner.LIMITS,
            guards={"gate": self.guarded.append},
        )


@contextlib.asynccontextmanager
async def stage(store, plan="start", *, pieces=PIECES, gated=True, refusals=()):
    providers = Background(pieces, gated=gated), Chat(pieces, gated=gated)
    for provider in providers:
        provider.refusals.update(refusals)
    with trio.fail_after(_PATIENCE):
        async with (
            serve(providers[0].handle) as first,
            serve(providers[1].handle) as second,
            spectre.open_runtime(store=store) as onlooker,
            _child(store, plan, *(urls := [f"{first.url}/v1", f"{second.url}/v1"])) as child,
        ):
            sides = map(Side, owner.NAMES, providers, map(onlooker.instance, owner.NAMES))
            yield Scene(*sides, child, store, urls)


@contextlib.asynccontextmanager
async def _child(*arguments):
    command = [sys.executable, "-m", owner.__name__, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child = await trio.lowlevel.open_process(command, cwd=_ROOT, **pipes)
    try:
        assert (await child.stdout.receive_some()).startswith(b"b"), "the owner did not start"
        yield child
    finally:
        child.kill()
        with trio.CancelScope(shield=True):
            await child.wait()
            await child.stdio.aclose()
