"""What is learned about a job before anything is spent: its identity, and its size."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio

from spectre._budget import estimate
from spectre._budget.reservation import DEFAULT_OUTPUT_CAP
from spectre._catalog.target import Target
from spectre._instance.node import Node
from spectre._instance.prepared import Call, make_call
from spectre._session.endings import scrubbed
from spectre._session.exchange import bounds_of
from spectre._store import format
from spectre._values import chat
from spectre._values.count import CountBasis, TokenCount
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.job import Job, Plan
from spectre._values.money import Budget
from spectre.adapter import Bounds

_T = TypeVar("_T")
_log = logging.getLogger("spectre")


def call_for(node: Node, job: Job, plan: Plan, **more: object) -> Call:
    given: dict[str, Any] = {
        "model": job.model,
        "profile": job.profile,
        "system": plan.prefix or None,
        "max_output_tokens": job.max_output_tokens,
        "reasoning_effort": job.reasoning_effort,
        "cache_prefix": job.cache_mode == "prefix",
        "budget": Budget(input_tokens=job.max_input_tokens, cost=job.max_cost),
        "retry": attrs.evolve(node.retry, unknown=False),
        # For the memory store, which would otherwise drop an answer that may still be reused.
        "limits": attrs.evolve(
            node.limits, retention=max(node.limits.retention, job.reuse_for or 0)
        ),
        **more,
    }
    options = {name: value for name, value in given.items() if value is not None}
    return make_call(node, chat.messages(plan.input), options)


def question(job: Job, call: Call) -> tuple[str, str, str]:
    """The part of the fingerprint that needs no provider."""
    return job.task, job.revision, format.request_digest(attrs.evolve(call.spec, profile=None))


async def fingerprint(job: Job, call: Call) -> str:
    """Covers whatever could change the answer. Prices, limits and keys could not."""
    target = call.first().target
    facts = await _ask(call, target, lambda b: target.adapter.identify(target.model.name, b))
    source = target.source
    return format.digest(*question(job, call), source.identity, source.extra_body, dict(facts))


async def counted(node: Node, job: Job, plan: Plan, call: Call) -> tuple[Call, TokenCount]:
    """The call with the best count of its prompt that can be had, which it reserves."""
    count = await _count(call)
    if job.max_input_tokens is not None and count.tokens > job.max_input_tokens:
        raise SpectreError(
            "budget_exhausted",
            f"the job's prompt is {count.tokens} tokens (by the {count.basis}), and "
            f"max_input_tokens is {job.max_input_tokens}: raise it, or lower max_context_bytes",
            dispatch=Dispatch.NOT_SENT,
        )
    sized = "context_tokens" in call.first().target.adapter.fields
    window = count.tokens + (job.max_output_tokens or DEFAULT_OUTPUT_CAP) if sized else None
    return call_for(node, job, plan, input_tokens=count.tokens, context_tokens=window), count


async def _count(call: Call) -> TokenCount:
    compiled = call.first()
    target, count = compiled.target, None
    try:
        count = await _ask(
            call, target, lambda bounds: target.adapter.count_tokens(compiled.descriptor, bounds)
        )
    except SpectreError as error:
        if not error.retryable:
            raise
        _log.info("%s could not count tokens: %s", target.address, error.code)
    if count is not None and count.basis is not CountBasis.ESTIMATE:
        return count
    guess, bound = estimate.input_tokens(compiled.request), target.model.input_token_bound
    # A bound that the prompt plainly passes would reserve too little.
    if bound is not None and bound >= guess:
        return TokenCount(bound, CountBasis.BOUND)
    return count or TokenCount(guess, CountBasis.ESTIMATE)


async def _ask(call: Call, target: Target, ask: Callable[[Bounds], Awaitable[_T]]) -> _T:
    limits = call.spec.limits
    with trio.move_on_after(limits.open_timeout), target.credential.in_use():
        try:
            return await ask(bounds_of(limits))
        except SpectreError as error:
            # Whatever became of this request, it was not the one that is billed.
            told = scrubbed(error, target.credential)
            told.dispatch = Dispatch.NOT_SENT
            raise told from None
    raise SpectreError(
        "provider_open_timeout",
        f"{target.address} did not answer a job's preflight in {limits.open_timeout:g} s: "
        "try again, or raise open_timeout",
        dispatch=Dispatch.NOT_SENT,
        retryable=True,
    )
