"""What a later Runtime finds in a recorded store, and what it makes of it."""

import contextlib
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import attrs
import trio

import spectre
from spectre.receipts import Receipts
from tests.store.kept.history import JOBS, OPTIONS, RICH, WIRE
from tests.store.kept.identities import EVERY_PART
from tests.store.kept.provider import Sink
from tests.store.kept.vendor import Vendor
from tests.support.cluster import MIDNIGHT, open_cluster
from tests.support.fake import Fake, raised

RECORDED = Path(__file__).with_name("recorded")
_LATER = 400  # seconds after the history began: every lease has lapsed, and no deadline has


@contextlib.asynccontextmanager
async def _later(store, **options):
    await trio.sleep_until(_LATER)
    async with open_cluster(Fake(), store=store, **options) as cluster:
        yield await cluster.worker()


def _adopting(store, vendor, sink=None):
    receipts = Receipts(sink or Sink(), mode="required", include_text=True)
    return _later(store, receipts=receipts, **vendor.options(wire=WIRE))


def plain(value):
    """A public value as JSON, without the fields that are empty."""
    if isinstance(value, spectre.SpectreError):
        names = "code message dispatch retryable status request_id retry_after partial_text"
        return plain({name: getattr(value, name) for name in names.split()})
    if attrs.has(type(value)):
        return plain(attrs.asdict(value, recurse=False))
    if isinstance(value, dict):
        return {name: plain(one) for name, one in value.items() if one not in (None, "", (), {})}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    return value.isoformat() if isinstance(value, datetime) else value


def _attempt(one):
    cost, held = plain(one.usage.cost), ", held" * one.held
    return (
        f"{one.number} in epoch {one.epoch}: {one.model}, {one.dispatch}, {one.error}, "
        f"{one.usage.input_tokens} + {one.usage.output_tokens} tokens, ${cost}{held}"
    )


def _status(status):
    found = plain(status)
    for repeated in "attempts", "report", "usage", "run_id", "model":
        found.get("result", {}).pop(repeated, None)
    del found["key"], found["id"]
    return found | {"attempts": [*map(_attempt, status.attempts)]}


async def _statuses(runtime):
    statuses = sorted(await runtime.runs(limit=100), key=lambda status: (status.key, status.id))
    return {status.key if status.key in JOBS else status.id: status for status in statuses}


async def _money(runtime):
    accounts = {"the store": runtime, **{key: runtime.instance(key) for key in ("user", *JOBS)}}
    return {name: plain(await account.spending()) for name, account in accounts.items()}


async def as_found(store):
    """Every Run and balance, as a Runtime that can adopt nothing reads them."""
    async with _later(store, providers=[]) as worker:
        statuses = await _statuses(worker.runtime)
        runs = {name: _status(status) for name, status in statuses.items()}
        return {"runs": runs, "money": await _money(worker.runtime)}


async def carried_on(store):
    """How the live Runs end, all that the provider is asked for them, and what they cost."""
    async with _adopting(store, vendor := Vendor()) as worker:
        runtime, runs = worker.runtime, {}
        await trio.sleep(120)
        for name, status in (await _statuses(runtime)).items():
            if status.updated_at.timestamp() >= MIDNIGHT + _LATER:
                runs[name] = _status(status)
                # How soon a Run is adopted is no part of what was stored.
                del runs[name]["updated_at"]
                runs[name].get("result", {}).pop("timings", None)
        again = await worker.generate(EVERY_PART, run_id="completed", **OPTIONS | RICH)
        changed = await raised(worker.generate("whole", run_id="completed", **OPTIONS))
        job = await runtime.run_job(JOBS["live job"], key="live job")
        doubt = await raised(runtime.run_job(JOBS["job in doubt"], key="job in doubt"))
        money = await _money(runtime)

        await runtime.instance("job in doubt").run(doubt.run_id).resolve(billed=False)
        for run_id in "held", "ambiguous":
            await worker.user.run(run_id).resolve()
        pruned = await runtime.prune(older_than=0)
        return {
            "runs": runs,
            "calls": sorted(vendor.calls),
            "the same run_id and request": again.text,
            "the same run_id and another request": changed.code,
            "the live job": {"reused": job.reused, "text": job.result.text},
            "the job in doubt": doubt.code,
            "money": money,
            "money once resolved": await _money(runtime),
            "pruned": pruned,
            "left by pruning": [*await _statuses(runtime)],
        }


async def _events(run, cursor):
    """How text is cut into deltas is free, so neighbouring ones are joined."""
    events = []
    try:
        async for event in run.follow(cursor):
            if event.kind != "delta":
                events.append(f"{event.epoch} {event.kind}")
            elif events and events[-1].startswith(f"{event.epoch} {event.content_class}: "):
                events[-1] += event.text
            else:
                events.append(f"{event.epoch} {event.content_class}: {event.text}")
    except spectre.SpectreError as error:
        events.append(error.code)
    return events


async def followed(store, uids, places, *, wait):
    """The events after each cursor, for followers that come `wait` seconds after the Runtime.

    A cursor is its Run's uid, a dot, and a place: the epoch, an offset and a milestone.
    """
    found = {run_id: dict.fromkeys(places[run_id]) for run_id in places}

    async def follow(run_id, place):
        found[run_id][place] = await _events(worker.user.run(run_id), f"{uids[run_id]}.{place}")

    async with _adopting(store, Vendor()) as worker, trio.open_nursery() as nursery:
        await trio.sleep(wait)
        for run_id in places:
            for place in places[run_id]:
                nursery.start_soon(follow, run_id, place)
    return found


async def delivered(store):
    """The receipts of the two Runs that have them. A new one's time, and so its id, is free."""
    async with _adopting(store, Vendor(), sink := Sink()):
        await trio.sleep(120)
    found, last = {}, {}
    for receipt in sink.receipts.values():
        entry = plain(receipt)
        if receipt.time >= datetime.fromtimestamp(MIDNIGHT + _LATER, UTC):
            del entry["id"], entry["time"]
        if receipt.causation_id == last.get(receipt.run_id):
            entry["causation_id"] = "the one before"
        if receipt.payload is None:
            entry["text"] = sink.payloads[receipt.payload_digest].decode()
        found.setdefault(receipt.run_id, []).append(entry)
        last[receipt.run_id] = receipt.id
    return dict(sorted(found.items()))
