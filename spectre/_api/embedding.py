"""Embedding any number of texts: one Run for each batch, in order, under one budget."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import trio

from spectre import _threads
from spectre._admission.requests import CheckedRequest, Requests
from spectre._api.calls import KeyCalls
from spectre._budget.estimate import tokens_in
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._session.timer import deadline_exceeded
from spectre._values.messages import Message, Role
from spectre._values.money import Budget
from spectre._values.request import Operation
from spectre._values.result import Result, Timings
from spectre._values.text import valid
from spectre._values.usage import NOTHING, Usage, total


async def embed(
    requests: Requests, calls: KeyCalls, texts: str | Sequence[str], given: dict[str, Any]
) -> Result:
    inputs = await _threads.by_size(texts, _inputs, texts)
    given = {**given, "operation": Operation.EMBED}
    run_id = given.get("run_id")
    size, tokens = _batch_limits(await requests.check(inputs[:1], given))
    done: list[Result] = []
    began, start = trio.current_time(), 0
    while waiting := inputs[start : start + size]:
        spent = total(result.usage for result in done)
        try:
            left = _left(given, spent, trio.current_time() - began if done else 0)
            name = f"{run_id}.{len(done) + 1}" if done and run_id is not None else run_id
            batch = await requests.check(_within(waiting, tokens), left)
            done.append(await calls.result(batch, name))
            if len(done[-1].vectors[0]) != len(done[0].vectors[0]):
                raise SpectreError(
                    "provider_protocol_error",
                    "two batches have vectors of unequal lengths: check the models' `space`",
                )
        except SpectreError as error:
            if done:
                error.usage = total([*(one.usage for one in done), error.usage or NOTHING])
                error.attempts = (*(a for one in done for a in one.attempts), *error.attempts)
            raise
        start += len(done[-1].vectors)
    return attrs.evolve(
        done[0],
        vectors=tuple(vector for result in done for vector in result.vectors),
        usage=total(result.usage for result in done),
        attempts=tuple(attempt for result in done for attempt in result.attempts),
        timings=Timings(total=sum(result.timings.total or 0 for result in done)),
    )


def _inputs(texts: str | Sequence[str]) -> tuple[Message, ...]:
    items = [texts] if isinstance(texts, str) else texts
    if not isinstance(items, list | tuple) or not items:
        raise checks.invalid("texts", "a string, or a non-empty list of them", texts)
    for index, text in enumerate(items):
        # Checked here, so that no batch is paid for before a later one is refused.
        if not isinstance(text, str) or not text or valid(text) != text:
            raise checks.invalid(f"texts[{index}]", "a non-empty string of valid text", text)
    return tuple(Message(Role.USER, text) for text in items)


def _batch_limits(request: CheckedRequest) -> tuple[int, int]:
    """A batch's most texts and tokens. It may fall back on any target, so these are the lowest."""
    sizes, tokens = [], []
    request.first()
    for position in range(len(request.targets.choices)):
        with contextlib.suppress(SpectreError):
            target = request.targets.compiled(position).target
            sizes.append(target.model.max_batch or target.adapter.max_batch)
            tokens.append(target.source.batch_tokens)
    return min(sizes), min(tokens)


def _within(inputs: tuple[Message, ...], tokens: int) -> tuple[Message, ...]:
    """The first inputs that have no more tokens than this together, and at least one."""
    for count, message in enumerate(inputs):
        tokens -= tokens_in(len(message.text.encode()))
        if count and tokens < 0:
            return inputs[:count]
    return inputs


def _left(given: Mapping[str, Any], spent: Usage, seconds: float) -> Mapping[str, Any]:
    """The options for the next batch. `attempts` bounds each batch, and the rest all of them."""
    budget: Budget | None = given.get("budget")
    if budget is None:
        return given
    left: dict[str, Any] = {
        name: max(limit - (getattr(spent, name) or 0), 0)
        for name in ("input_tokens", "total_tokens", "cost")
        if (limit := getattr(budget, name)) is not None
    }
    if budget.duration is not None:
        if seconds >= budget.duration:
            raise deadline_exceeded()
        left["duration"] = budget.duration - seconds
    return {**given, "budget": attrs.evolve(budget, **left)}
