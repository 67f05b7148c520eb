"""A history that leaves a Run in every state, and samples of the JSON that it stores."""

import contextlib
import json
import math
from collections import defaultdict

import trio

import spectre
from spectre import Message
from spectre._store import pieces
from spectre.receipts import Receipts
from tests.store.kept.identities import EVERY_OPTION, EVERY_PART, MARKUP, WAV
from tests.store.kept.provider import Sink
from tests.store.kept.vendor import PAUSE, Vendor

OPTIONS = {"model": "lab/m", "max_output_tokens": 100}
# What the release removed from a reply by default.
OLD_TEXT = {**OPTIONS, "sanitizer": spectre.Markup()}
RESUMABLE = {**OPTIONS, "model": "lab/resumable"}
JOBS = {
    key: spectre.Job(task="greet", input=script, reuse_for=86_400, **options)
    for key, script, options in [
        ("job in doubt", "silent", OPTIONS),
        ("live job", "stall", RESUMABLE),
    ]
}
# With `OPTIONS`, a call that uses every field of a stored spec but a route's and a job's.
RICH = {
    **{name: value for name, value in EVERY_OPTION.items() if name != "output_schema"},
    "profile": "eu",
    "sanitizer": MARKUP,
    "extensions": {"drop": {"letter": "l"}},
    "guard": {"gate": {"verdict": True}},
    "include_reasoning": True,
    "budget": spectre.Budget(
        input_tokens=9_000, output_tokens=900, total_tokens=9_900, cost=50, attempts=3, duration=900
    ),
    "limits": spectre.Limits(stall_timeout=200),
    "retry": spectre.Retry(max_total_attempts=4, retryable=["timeout"], unknown=True),
}
WIRE = {"metadata_envelope": "metadata"}


class _History:
    """Owns the workers, and the cursors that followers were given on the way."""

    def __init__(self, cluster, nursery):
        self._cluster, self._nursery = cluster, nursery
        self.cursors = defaultdict(list)

    async def _worker(self, **options):
        return await self._cluster.worker(**Vendor(busy=True).options(wire=WIRE), **options)

    def _meanwhile(self, function, *arguments, **options):
        async def call():
            with contextlib.suppress(spectre.SpectreError):
                await function(*arguments, **options)

        self._nursery.start_soon(call)

    async def _follow(self, run):
        async for event in run.follow():
            self.cursors[run.id].append(event.cursor)

    async def _start(self, worker, run_id, prompt, *, follow=False, then=2, **options):
        # On a whole second, so that its stored timings have no rounding error.
        await trio.sleep_until(math.ceil(trio.current_time()))
        run = await worker.start(prompt, run_id=run_id, **{**OLD_TEXT, **options})
        if follow:
            self._meanwhile(self._follow, run)
        await trio.sleep(then)
        return run

    async def end_in_peace(self):
        owner, other = await self._worker(), await self._cluster.worker(providers=[])
        user = owner.user
        await user.set_allowance(spectre.Allowance(cost=100, total_tokens=90_000, per="month"))
        await self._start(owner, "completed", EVERY_PART, follow=True, **RICH)
        await self._start(owner, "unsanitized", "whole", follow=True, sanitizer=False)
        await self._start(owner, "tool calls", "tool", tools=EVERY_OPTION["tools"])
        await self._start(owner, "fell back", "whole", then=4, model=None, route="fallback")
        await self._start(owner, "refused", "refuse")
        schema = EVERY_OPTION["output_schema"]
        await self._start(owner, "rejected", "whole", follow=True, output_schema=schema)
        await self._start(owner, "held", "cut")
        await user.embed("hi", model="lab/vectors", dimensions=2, run_id="embedded")
        await user.transcribe(WAV, model="lab/ears", language="fr", run_id="transcribed")

        await self._start(owner, "steered", "stall", follow=True)
        await other.user.run("steered").steer("whole")
        once = spectre.Budget(attempts=1)
        await self._start(owner, "cancelled", "stall", follow=True, budget=once)
        with contextlib.suppress(spectre.SpectreError):
            await other.user.run("cancelled").steer("whole")
        await other.user.run("cancelled").cancel("enough")
        await trio.sleep(5)
        await owner.close()

    async def crash_and_recover(self):
        owner = await self._worker()
        self._meanwhile(owner.runtime.run_job, JOBS["job in doubt"], key="job in doubt")
        await self._start(owner, "interrupted", "stall", follow=True)
        await self._start(owner, "ambiguous", "silent")
        await self._start(owner, "recovered", "stall", follow=True, **RESUMABLE)
        twice = [Message("user", "twice"), Message("user", "stall")]
        await self._start(owner, "recovered and live", twice, follow=True, **RESUMABLE)
        await owner.crash()
        await trio.sleep(30)
        adopter = await self._worker()
        await trio.sleep(30)
        return adopter

    async def leave_live_runs(self, owner):
        sink = Sink(refuses="attempt_superseded")
        audited = await self._worker(receipts=Receipts(sink, mode="required", include_text=True))
        observed = await self._worker(receipts=Receipts(Sink()))
        leaving, other = await self._worker(), await self._cluster.worker(providers=[])

        self._meanwhile(owner.runtime.run_job, JOBS["live job"], key="live job")
        await self._start(owner, "sent", "silent")
        await self._start(owner, "with a request id", "begun", model="lab/reconcilable")
        await self._start(owner, "with output", "stall", follow=True)
        rich = [*EVERY_PART[:-1], Message("user", "stall")]
        await self._start(owner, "with a cursor", rich, follow=True, **RICH | RESUMABLE)
        await self._start(owner, "answered", "whole", follow=True, guard={"gate": {"slow": True}})
        await self._start(owner, "to cancel", "stall")
        await self._start(owner, "to steer", "stall", follow=True)
        await self._start(leaving, "handed over", "stall", **RESUMABLE)
        await self._start(observed, "observed", "stall", **RESUMABLE)
        await (await self._start(audited, "audited", "stall")).steer("whole")
        await self._start(owner, "to retry", "whole", model=None, route="patient")
        unread = await owner.stream("whole", run_id="unread", **OPTIONS)

        # The last text of these two comes after the last checkpoint, since the crash is at once.
        await self._start(owner, "ahead", "late", follow=True, then=0)
        await self._start(owner, "ahead, resumable", "late", follow=True, then=0, **RESUMABLE)
        await trio.sleep(1 + 5.5 * PAUSE)
        for worker in owner, audited, observed:
            worker.link.down = True
        await leaving.close()
        await other.user.run("to cancel").cancel("enough")
        self._meanwhile(other.user.run("to steer").steer, "whole")
        await trio.sleep(1)
        return unread


@contextlib.asynccontextmanager
async def played(cluster):
    """Holds the store still at the history's end. Gives each followed Run's cursors, by its id."""
    async with trio.open_nursery() as nursery:
        history = _History(cluster, nursery)
        await history.end_in_peace()
        _unread = await history.leave_live_runs(await history.crash_and_recover())
        yield history.cursors
        nursery.cancel_scope.cancel()


_SAMPLES = {
    "epochs.spec": ["completed", "rejected", "fell back", "embedded", "transcribed", "live job"],
    "epochs.answered": ["completed"],
    "epochs.answer": ["answered"],
    "epochs.ending": [
        *("completed", "tool calls", "fell back", "transcribed", "embedded", "refused", "held"),
        *("cancelled", "steered", "interrupted", "ambiguous", "recovered and live"),
    ],
    "attempts.usage": ["completed", "held", "transcribed", "with output"],
    "attempts.reservation": ["with a cursor", "transcribed"],
    "attempts.mark": ["with a cursor", "with a request id"],
    "commands.command": ["to cancel", "to steer"],
    "commands.verdict": ["steered", "cancelled"],
    "runs.receipts": ["audited", "observed"],
}
_FIRST_ROW = {
    "epochs": "found.epoch = 1",
    "attempts": "found.number = 1",
    "commands": "(found.id <> 'cancel' OR found.pending = 1)",
    "runs": "1 = 1",
}


def blobs(cluster):
    """The JSON in each kind of column, for a few Runs that between them use every field."""
    samples = {}
    for place, names in _SAMPLES.items():
        table, column = place.split(".")
        for name in names:
            samples[f"{place} of {name}"] = json.loads(_stored(cluster, table, column, name))
    steer = samples["commands.command of to steer"]
    steer["id"] = f"a random {type(steer['id']).__name__}"
    return samples


def _stored(cluster, table, column, name):
    """What the release kept in this column, from wherever it is kept now."""
    of_run = "? IN (runs.run_id, runs.instance)"
    if column == "spec":
        ((link,),) = cluster.query(f"SELECT prompt FROM runs WHERE {of_run}", name)
        data = []
        while link is not None:
            ((link, piece),) = cluster.query(
                "SELECT parent, data FROM links JOIN pieces ON digest = piece WHERE id = ?", link
            )
            data.insert(0, piece)
        return pieces.join(data)
    ((stored,),) = cluster.query(
        f"""SELECT found.{column} FROM {table.replace("commands", "run_commands")} AS found
        JOIN runs USING (uid) WHERE {of_run} AND {_FIRST_ROW[table]}""",
        name,
    )
    return stored
