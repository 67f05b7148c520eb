"""Three workers under load, behind a stand-in for a load balancer, while things break."""

import contextlib
import functools
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from decimal import Decimal
from pathlib import Path

import attrs
import trio

import spectre
from tests.mcp.effects_server import records
from tests.mcp.trial import is_alive, until
from tests.ownership.dialogue import Dialogue, Listed, Page, Sent
from tests.postgres.faults import scripts
from tests.postgres.faults import worker as program
from tests.postgres.faults.history import PIECES, TRIGGERS, History, Reading
from tests.postgres.faults.provider import Provider
from tests.support.postgres import query
from tests.support.relay import Relay
from tests.support.server import serve

_AT_ONCE = 24
_BUSY = 10  # answers under way
_CUTS = 10
_KEYS = 10
_ROUND_TRIP = 0.005  # to the database
_PATIENCE = 100  # for one Run, or one fault
_SCRIPTS = ["turn"] * 3 + ["call"] * 6 + ["family", "question", "remote"]
_CHATS, _TABS = 3, 3  # conversations at once, and those who write to each
_MESSAGES = 90  # in one conversation
_CHAT_SCRIPTS = ["call"] * 7 + ["turn"] * 2 + ["bad"]
_BUDGETS = ["0.07", "0.1", "0.3"]  # Each call reserves 0.04, and costs 0.008.
_HAS = "EXISTS (SELECT 1 FROM spectre.entries WHERE uid = r.uid AND (kind, call_id) = ('{}', '{}'))"
AIMS = {
    "family": (
        "with a child's call under way",
        "EXISTS (SELECT 1 FROM spectre.runs WHERE parent = r.uid AND phase = 'dispatched')",
    ),
    "question": ("just after an answer", f"step < 3 AND {_HAS.format('returned', 'ask')}"),
    "remote": (
        "in an MCP call that had its effect",
        f"{_HAS.format('started', 'bank_pay')} AND NOT {_HAS.format('returned', 'bank_pay')}",
    ),
    "chat": (
        "in a turn that has another queued behind it",
        """phase IN ('dispatched', 'tools') AND EXISTS (SELECT 1 FROM spectre.runs
        WHERE conversation = r.conversation AND waits_for = 'conversation')""",
    ),
}
"""For each script, the moment at which a kill should find a Run, and how the store shows it."""


@attrs.define(eq=False)
class Worker:
    process: trio.Process
    port: int
    owner: str


class Trial:
    """`tally` counts the faults, the Runs that each one hit, and the answers to orders."""

    def __init__(self, server):
        self.history, self.tally = History(), Counter()
        self._server = server
        self._database = server.new_database()
        self._url = server.url(self._database)
        self._relay = Relay(server.port, _ROUND_TRIP)
        self._random = random.Random(1)
        self._processes, self._healthy = [], []

    async def run(self, runs, rounds):
        """Each round has each fault once. The load goes on while a fault lasts."""
        with tempfile.TemporaryDirectory() as folder, self._relay:
            self._folder = Path(folder)
            self._release = self._folder / "release"  # MCP calls answer only while it is there.
            self._release.touch()
            (self._folder / "journal").touch()
            await self._run(runs, rounds)
            servers = [server["pid"] for server in records(folder, "start")]
            await until(lambda: not any(map(is_alive, servers)))
            self.history.read_effects(self._folder)
        self.history.read_store(self._url)

    async def _run(self, runs, rounds):
        async with spectre.open_runtime(store=self._url) as runtime:
            # One key can pay for about half of its Runs, and so can the tenant of two others.
            tokens = runs // _KEYS // 2 * PIECES + program.CAP
            allowance = spectre.Allowance(cost=Decimal(tokens) / 1000)
            await runtime.instance("key-0").set_allowance(allowance)
            allowance = spectre.Allowance(cost=2 * allowance.cost)
            await runtime.labelled(tenant="capped").set_allowance(allowance)
        query(self._url, TRIGGERS)
        async with trio.open_nursery() as scenery:
            async with serve(Provider(self.history, scenery).handle) as self._provider:
                try:
                    async with trio.open_nursery() as nursery:
                        for _ in range(3):
                            nursery.start_soon(self._hire)
                    await self._load(runs, rounds)
                    for worker in self._healthy:
                        await worker.process.stdin.aclose()
                        assert await worker.process.wait() == 0
                finally:
                    with trio.CancelScope(shield=True):
                        for process in self._processes:
                            process.kill()
                            await process.wait()
                            await process.stdio.aclose()
            scenery.cancel_scope.cancel()

    async def _hire(self):
        store = self._server.url(self._database, port=self._relay.port)
        process = await trio.lowlevel.open_process(
            [
                *(sys.executable, "-m", program.__name__),
                f"{store}?application_name=worker-{self._random.getrandbits(48):x}",
                f"{self._provider.url}/v1",
                str(self._folder),
            ],
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._processes.append(process)
        greeting = b""
        while not greeting.endswith(b"\n"):
            data = await process.stdout.receive_some()
            assert data, "a worker did not start"
            greeting += data
        port, owner = greeting.decode().split()
        self._healthy.append(Worker(process, int(port), owner))

    async def _load(self, runs, rounds):
        numbers, seats = iter(range(runs)), trio.Semaphore(_AT_ONCE)
        spare_numbers = (number for number in itertools.count(runs) if 2 < number % _KEYS < 9)
        is_over = trio.Event()
        async with trio.open_nursery() as users:

            def add_user(script):
                if script != "chat":  # Those go on all the time.
                    users.start_soon(self._user, next(spare_numbers), script)

            async def chat_meanwhile():
                while not is_over.is_set():
                    await self._chat(spare_numbers, is_over)

            async def seated_user(number):
                await self._user(number)
                seats.release()

            async def admit(count):
                for number in itertools.islice(numbers, count):
                    await seats.acquire()
                    users.start_soon(seated_user, number)

            for _ in range(_CHATS):
                users.start_soon(chat_meanwhile)
            kill = functools.partial(self._kill, add_user)
            faults = [kill, self._close, self._stop, self._cut, self._restart] * rounds
            share = runs // len(faults)
            for fault in faults:
                await admit(share // 2)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(admit, share // 2)
                    with trio.fail_after(_PATIENCE):
                        await fault()
            await admit(runs)
            is_over.set()

    async def _live_runs(self):
        sql = "SELECT owner FROM spectre.runs WHERE owner IS NOT NULL"
        return Counter(owner for (owner,) in await trio.to_thread.run_sync(query, self._url, sql))

    async def _take_the_busiest(self, name):
        """Wait first for answers to be under way, so that the fault has some to cut off."""
        sql = "SELECT 1 FROM spectre.runs WHERE phase = 'dispatched'"
        with trio.move_on_after(10):
            while len(await trio.to_thread.run_sync(query, self._url, sql)) < _BUSY:  # noqa: ASYNC110
                await trio.sleep(0.05)
        live = await self._live_runs()
        victim = max(self._healthy, key=lambda worker: live[worker.owner])
        self._healthy.remove(victim)
        self.tally[f"workers {name}"] += 1
        return victim, live[victim.owner]

    async def _owners_at(self, script):
        """How many Runs each owner has at that script's moment. Guests leave nothing to check."""
        sql = f"""SELECT owner, run_id FROM spectre.runs r
            WHERE owner IS NOT NULL AND starts_with(instance, 'key') AND {AIMS[script][1]}"""
        found = await trio.to_thread.run_sync(query, self._url, sql)
        if script == "remote":
            effects = scripts.effects(self._folder)
            found = [row for row in found if (row[1], "bank_pay") in effects]
        return Counter(owner for owner, _ in found)

    async def _aim(self, script, add_user):
        """Add such Runs until a worker has one at its moment."""
        while True:
            add_user(script)
            for _ in range(10):
                owners = await self._owners_at(script)
                victim = max(self._healthy, key=lambda worker: owners[worker.owner])
                if owners[victim.owner]:
                    return victim
                await trio.sleep(0.05)

    async def _kill(self, add_user):
        """Kill owners until each moment has been hit. Hits are counted once the owner is dead."""
        hits = Counter()
        async with trio.open_nursery() as hiring:
            while script := next((script for script in AIMS if not hits[script]), None):
                await until(lambda: len(self._healthy) > 1)
                if script == "remote":
                    self._release.unlink()
                victim = await self._aim(script, add_user)
                self._healthy.remove(victim)
                victim.process.kill()
                await victim.process.wait()
                self._release.touch()
                self.tally["workers killed"] += 1
                self.tally["Runs of workers killed"] += (await self._live_runs())[victim.owner]
                for one in AIMS:
                    hits[one] += (await self._owners_at(one))[victim.owner]
                hiring.start_soon(self._hire)
        self.tally.update({f"Runs killed {AIMS[one][0]}": count for one, count in hits.items()})

    async def _close(self):
        victim, runs = await self._take_the_busiest("closed")
        self.tally["Runs of workers closed"] += runs
        await victim.process.stdin.aclose()
        await self._hire()
        assert await victim.process.wait() == 0

    async def _stop(self):
        victim, _ = await self._take_the_busiest("stopped")
        victim.process.send_signal(signal.SIGSTOP)
        self.tally["Runs of workers stopped"] += (await self._live_runs())[victim.owner]
        await trio.sleep(program.LIMITS.lease)
        while (await self._live_runs())[victim.owner]:  # noqa: ASYNC110
            await trio.sleep(0.1)
        victim.process.send_signal(signal.SIGCONT)
        self._healthy.append(victim)

    async def _cut(self):
        """Cuts go on into the next fault, if the load is too light for them to end sooner."""
        self._relay.to_cut += _CUTS
        with trio.move_on_after(5):
            while self._relay.to_cut:  # noqa: ASYNC110
                await trio.sleep(0.05)
        self.tally["commits cut off"] = self._relay.cut

    async def _restart(self):
        self.tally["Runs live at a restart"] += (await self._live_runs()).total()
        await trio.to_thread.run_sync(self._server.stop)
        await trio.to_thread.run_sync(self._server.start)
        self.tally["restarts"] += 1

    async def _chat(self, numbers, is_over):
        """Several tabs write to one conversation, and two pages follow it."""
        count = len(self.history.dialogues)
        chat = {"key": f"key-{3 + count % 6}", "chat": f"chat-{count}"}
        dialogue = self.history.dialogues[chat["chat"]] = Dialogue(pages=[Page(), Page()])

        async def write():
            while len(dialogue.sent) < _MESSAGES and not is_over.is_set():
                number = next(numbers)
                choose = random.Random(-number).choice
                taken = [one.run_id for one in dialogue.sent.values() if "done" in one.verdicts]
                message = dialogue.sent[f"run-{number}"] = Sent(
                    f"run-{number}",
                    text="",
                    if_busy=choose(["queue"] * 6 + ["reject", "cancel"]),
                    replacing=choose([None] * 24 + taken[-4:]),
                )
                await self._user(number, choose(_CHAT_SCRIPTS), chat, message)
                await trio.sleep(choose([0, 0.2, 1, 2]))

        async def watch(page, is_late):
            if is_late:
                await trio.sleep(5)
                page.load((await self._load_chat(chat))[0])
            while not (dialogue.listing and page.agrees_with(dialogue.listing)):
                seconds = self._random.choice([0.1, 0.4, 2])
                terms = {"after": page.cursor, "seconds": seconds, **chat}
                if await self._order("watch", page.hear, **terms) != "done":
                    await trio.sleep(0.1)

        async with trio.open_nursery() as pages:
            for is_late, page in enumerate(dialogue.pages):
                pages.start_soon(watch, page, is_late)
            async with trio.open_nursery() as tabs:
                for _ in range(_TABS):
                    tabs.start_soon(write)
            dialogue.listing, dialogue.messages = await self._load_chat(chat)
            pages.cancel_scope.relative_deadline = _PATIENCE / 2  # to catch up

    async def _load_chat(self, chat):
        loaded = {}
        assert await self._insist(lambda: self._order("load", loaded.update, **chat)) == "done"
        return [Listed(**turn) for turn in loaded["listing"]], [*map(tuple, loaded["messages"])]

    async def _user(self, number, script=None, chat=None, message=None):
        """With a `chat`, the Run is the turn of that `message`."""
        is_guest = number % _KEYS == _KEYS - 1  # It has a key of its own, which is forgotten.
        key = f"guest-{number}" if is_guest else f"key-{number % _KEYS}"
        run = {"key": key, "run": f"run-{number}", **(chat or {})}
        story, choose = self.history.stories[run["run"]], random.Random(number).choice
        story.script = script = script or choose(_SCRIPTS)
        model = choose(["plain/m", "resumable/m"]) if script == "call" else "plain/m"
        again, cut = choose([(False, ""), (True, ""), (True, ""), (True, " cut")])
        terms = {"model": model, "script": script, "trouble": cut, "again": again, "budget": None}
        if script == "family":
            terms["budget"] = choose(_BUDGETS)
            story.budget = int(Decimal(terms["budget"]) * 10**9)
        command, decision = (
            choose(["cancel", "steer", *[""] * 8]),
            choose(["approve"] * 3 + ["deny"]),
        )
        terms["tenant"] = "capped" if key in ("key-1", "key-2") else "open"
        terms["priority"] = choose(["normal"] * 3 + ["background"])
        if model == "plain/m" and choose([True, False, False, False]):
            terms["model"] = "plain/rated"
        if message is not None:
            message.text = f"{run['run']} {script}{cut}"
            message.may_be_cancelled = command == "cancel"
            terms["manner"] = {"if_busy": message.if_busy, "replacing": message.replacing}

        async def start():
            verdict = await self._order("start", **terms, **run)
            if message is not None:
                message.verdicts.append(verdict)
            return verdict

        with trio.move_on_after(_PATIENCE) as patience:
            story.acknowledged = await self._insist(start) == "done"
            async with trio.open_nursery() as nursery:
                if story.acknowledged:
                    story.readings = [Reading(), Reading()]
                    pause = choose([0, 0.6])  # An answer comes before its Run waits, or after.
                    for side, reading in enumerate(story.readings):
                        answer = (run, f"answer-{number}-{side}", pause)
                        nursery.start_soon(self._follow, run, reading, decision, answer)
                    if command:
                        pauses = [0, 0.1, 0.3] if script == "call" else [0, 0.3, 0.7, 1.4]
                        await trio.sleep(choose(pauses))
                        verdict = await self._order(command, **run)
                        if message is not None and (command, verdict) == ("steer", "done"):
                            message.steers.append("Again")
                if is_guest:
                    await trio.sleep(choose([0, 0.3, 1.4]))
                    await self._forget(run, story)
        if patience.cancelled_caught:
            sql = f"SELECT to_jsonb(r) FROM spectre.runs r WHERE run_id = '{run['run']}'"
            raise TimeoutError(terms, command, story, query(self._url, sql), self.tally)

    async def _forget(self, run, story):
        """It is safe to repeat, so it is repeated until a worker says that it is done."""
        while await self._order("forget", **run) != "done":  # noqa: ASYNC110
            await trio.sleep(0.1)
        story.forgotten = run["key"]

    async def _follow(self, run, reading, decision, answer):
        """Both followers decide a call, as a double click would, and each has its own answer."""
        after = None

        async def decide(call):
            if "chat" in run:  # A new message may come first.
                await trio.sleep(answer[-1])
            await self._insist(lambda: self._order(decision, call=call, **run))

        def hear(cursor, call, **event):
            nonlocal after
            after = cursor
            reading.hear(**event)
            if event["kind"] == "approval_needed":
                nursery.start_soon(decide, call)
            elif event["kind"] == "answer_needed":
                nursery.start_soon(self._answer, *answer)

        async with trio.open_nursery() as nursery:
            verdict = await self._insist(lambda: self._order("follow", hear, after=after, **run))
        # Only a guest's Run can be erased while a follower looks up its cursor.
        if verdict == "invalid_cursor" and not run["key"].startswith("guest"):
            self.tally["cursors refused, though their Run was kept"] += 1

    async def _answer(self, run, answer, pause):
        await trio.sleep(pause)
        if await self._insist(lambda: self._order("answer", answer=answer, **run)) == "done":
            self.history.stories[run["run"]].answers.append(answer)

    async def _insist(self, order):
        while (verdict := await order()) in ("no answer", "store_unavailable"):  # noqa: ASYNC110
            await trio.sleep(0.1)
        return verdict

    async def _order(self, verb, hear=None, **fields):
        port, verdict, rest = self._random.choice(self._healthy).port, "no answer", b""
        with contextlib.suppress(OSError, trio.BrokenResourceError):
            async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
                await stream.send_all(json.dumps({"verb": verb, **fields}).encode())
                await stream.send_eof()
                async for data in stream:
                    *lines, rest = (rest + data).split(b"\n")
                    for line in map(json.loads, lines):
                        if "verdict" in line:
                            verdict = line["verdict"]
                        else:
                            hear(**line)
        self.tally[f"{verb}: {verdict}"] += 1
        return verdict
