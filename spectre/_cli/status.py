"""Runs as people read them, and as JSON."""

from collections.abc import Sequence
from datetime import datetime

import attrs

from spectre import Attempt, RunStatus
from spectre._cli import figures
from spectre._cli.tables import Table


def is_held(run: RunStatus) -> bool:
    return any(attempt.held for attempt in run.attempts)


def has_outcome(run: RunStatus) -> bool:
    """A Run is `cancelled` as soon as that is asked, and has no outcome until its owner obeys."""
    return run.result is not None or run.error is not None


def listing(runs: Sequence[RunStatus]) -> Table:
    rows = [
        (run.id, run.key, run.state, run.model, _time(run.created_at), *_bill(run)) for run in runs
    ]
    headings = ("id", "key", "state", "model", "created", "tokens", "cost")
    return Table(rows, headings, spare=("model", "created"))


def details(run: RunStatus) -> list[Table | str]:
    result, error = run.result, run.error
    tokens, cost = _bill(run)
    facts = [
        ("id", run.id),
        ("key", run.key),
        ("state", run.state),
        ("model", run.model),
        ("epoch", str(run.epoch)),
        ("created", _time(run.created_at)),
        ("updated", _time(run.updated_at)),
        ("tokens", tokens),
        ("cost", cost),
    ]
    if result is not None:
        facts.append(("finish", result.finish))
        facts += [("tool call", call.name) for call in result.tool_calls]
    if error is not None:
        facts.append(("error", f"{error.code}: {error.message}"))
    if run.remote_status is not None:
        facts.append(("remote", run.remote_status))
    attempts = [
        (str(a.number), str(a.epoch), a.model, a.dispatch, *_bill(a), a.error or "-")
        for a in run.attempts
    ]
    headings = ("attempt", "epoch", "model", "dispatch", "tokens", "cost", "error")
    return [
        Table(facts),
        Table(attempts, headings, spare=("model",)),
        result.text if result else error.partial_text if error else "",
    ]


def as_json(run: RunStatus, *, with_text: bool = False) -> dict[str, object]:
    result, error = run.result, run.error
    document: dict[str, object] = {
        "id": run.id,
        "key": run.key,
        "state": run.state,
        "model": run.model,
        "epoch": run.epoch,
        "created_at": run.created_at.isoformat(),
        "updated_at": run.updated_at.isoformat(),
        "usage": figures.as_json(run.usage),
        "held": is_held(run),
        "attempts": [attrs.asdict(a) | {"usage": figures.as_json(a.usage)} for a in run.attempts],
        "finish": result and result.finish,
        "error": error and {"code": error.code, "message": error.message},
        "remote_status": run.remote_status,
    }
    if not with_text:
        return document
    calls = result.tool_calls if result else ()
    return document | {
        "text": result and result.text,
        "partial_text": error and error.partial_text,
        "tool_calls": [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in calls],
    }


def _bill(of: RunStatus | Attempt) -> tuple[str, str]:
    held = of.held if isinstance(of, Attempt) else is_held(of)
    return figures.total_tokens(of.usage), "held" if held else figures.dollars(of.usage.cost)


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"
