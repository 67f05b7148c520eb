"""What is learned about a job before anything is spent: its identity, and its size."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio

from spectre._budget import estimate
from spectre._budget.reservation import DEFAULT_OUTPUT_CAP
from spectre._catalog.credential import CallKey
from spectre._catalog.target import Target
from spectre._node.requests import CheckedRequest, Requests
from spectre._session.session import bounds_of, scrubbed
from spectre._store import format
from spectre._threads import by_size
from spectre._values.count import CountBasis, TokenCount
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.job import Job, Plan
from spectre._values.money import Budget
from spectre.adapter import Bounds

_T = TypeVar("_T")
_log = logging.getLogger("spectre")


async def request_for(requests: Requests, job: Job, plan: Plan, **more: object) -> CheckedRequest:
    given: dict[str, Any] = {
        "model": job.model,
        "profile": job.profile,
        "system": plan.prefix or None,
        "max_output_tokens": job.max_output_tokens,
        "reasoning_effort": job.reasoning_effort,
        "output_schema": job.output_schema,
        "cache_prefix": job.cache_mode == "prefix",
        "budget": Budget(input_tokens=job.max_input_tokens, cost=job.max_cost),
        "retry": attrs.evolve(requests.retry, unknown=False, interrupted=False),
        # For the memory store, which would otherwise drop an answer that may still be reused.
        "limits": attrs.evolve(
            requests.limits, retention=max(requests.limits.retention, job.reuse_for or 0)
        ),
        **more,
    }
    options = {name: value for name, value in given.items() if value is not None}
    return await requests.check(plan.input, options)


async def question(job: Job, request: CheckedRequest) -> tuple[str, str, str]:
    """The part of the fingerprint that needs no provider."""
    spec = attrs.evolve(request.spec, profile=None)
    return job.task, job.revision, await by_size(spec.request, format.request_digest, spec)


async def fingerprint(job: Job, request: CheckedRequest) -> str:
    """Covers whatever could change the answer. Prices, limits and keys could not."""
    target = request.first().target
    facts = await _ask(request, target, lambda b: target.adapter.identify(target.model.name, b))
    source = target.source
    return format.digest(
        *await question(job, request), source.identity, source.extra_body, dict(facts)
    )


async def counted(
    requests: Requests, job: Job, plan: Plan, request: CheckedRequest
) -> tuple[CheckedRequest, TokenCount]:
    """The request with the best count of its prompt that can be had, which it reserves."""
    count = await _count(request)
    if job.max_input_tokens is not None and count.tokens > job.max_input_tokens:
        raise SpectreError(
            "budget_exhausted",
            f"the job's prompt is {count.tokens} tokens (by the {count.basis}), and "
            f"max_input_tokens is {job.max_input_tokens}: raise it, or lower max_context_bytes",
            dispatch=Dispatch.NOT_SENT,
        )
    sized = "context_tokens" in request.first().target.adapter.fields
    window = count.tokens + (job.max_output_tokens or DEFAULT_OUTPUT_CAP) if sized else None
    return await request_for(
        requests, job, plan, input_tokens=count.tokens, context_tokens=window
    ), count


async def _count(request: CheckedRequest) -> TokenCount:
    compiled = request.first()
    target, count = compiled.target, None
    try:
        count = await _ask(
            request, target, lambda bounds: target.adapter.count_tokens(compiled.descriptor, bounds)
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


async def _ask(
    request: CheckedRequest, target: Target, ask: Callable[[Bounds], Awaitable[_T]]
) -> _T:
    limits = request.spec.limits
    with trio.move_on_after(limits.open_timeout):
        try:
            key = CallKey(target.credential)
            return await key.request(lambda: ask(bounds_of(limits)), limits.open_timeout)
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
