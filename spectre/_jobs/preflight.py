"""What is learned about a job before anything is spent: its identity, and its size."""

import logging
from typing import Any

import attrs

from spectre._admission.requests import CheckedRequest, Requests
from spectre._budget import estimate
from spectre._budget.reservation import USUAL_CAP
from spectre._errors import checks
from spectre._errors.error import Dispatch, SpectreError
from spectre._request.compile import Compiled
from spectre._session import preflight
from spectre._store import format
from spectre._threads import by_size
from spectre._values.count import CountBasis, TokenCount
from spectre._values.job import Job, Plan
from spectre._values.limits import Limits
from spectre._values.money import Budget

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


async def fingerprint(key: str, job: Job, request: CheckedRequest) -> tuple[str, dict[str, str]]:
    """The job's fingerprint, and the identity that the server reported.

    It covers whatever could change the answer, and so not prices, limits or keys.
    """
    target = request.first().target
    facts, source = await preflight.identity(key, target, request.spec.limits), target.source
    asked = await question(job, request)
    return format.digest(*asked, source.identity, source.extra_body, facts), facts


async def counted(
    requests: Requests,
    key: str,
    job: Job,
    plan: Plan,
    request: CheckedRequest,
    identity: dict[str, str],
) -> tuple[CheckedRequest, TokenCount]:
    """The request with the best count of its prompt that can be had, which it reserves."""
    compiled = request.first()
    count = await _count(key, compiled, request.spec.limits)
    if job.max_input_tokens is not None and count.tokens > job.max_input_tokens:
        raise SpectreError(
            "budget_exhausted",
            f"the job's prompt is {count.tokens} tokens (by the {count.basis}), and "
            f"max_input_tokens is {job.max_input_tokens}: raise it, or lower max_context_bytes",
            dispatch=Dispatch.NOT_SENT,
        )
    window = min(count.tokens + (job.max_output_tokens or USUAL_CAP), _room(compiled, count))
    return await request_for(
        requests,
        job,
        plan,
        input_tokens=count.tokens,
        context_tokens=window if "context_tokens" in compiled.target.adapter.fields else None,
        identity=identity or None,
    ), count


def _room(compiled: Compiled, count: TokenCount) -> int:
    """The model's window. Raises if the prompt plainly does not fit in it."""
    if count.window is None:
        return checks.MAX_COUNT
    # An adapter's own estimate errs high, and would refuse prompts that fit.
    exact = count.basis is CountBasis.PROVIDER
    if (
        tokens := count.tokens if exact else estimate.input_tokens(compiled.request)
    ) > count.window:
        raise SpectreError(
            "request_rejected",
            f"the job's prompt is about {tokens} tokens, and {compiled.target.address} takes "
            f"{count.window}: lower max_context_bytes, or choose another model",
            dispatch=Dispatch.NOT_SENT,
            reason="context_length_exceeded",
        )
    return count.window


async def _count(key: str, compiled: Compiled, limits: Limits) -> TokenCount:
    target, count = compiled.target, None
    try:
        count = await preflight.count(key, compiled, limits)
    except SpectreError as error:
        if not error.retryable:
            raise
        _log.info("%s could not count tokens: %s", target.address, error.code)
    if count is not None and count.basis is not CountBasis.ESTIMATE:
        return count
    guess, bound = estimate.input_tokens(compiled.request), target.model.input_token_bound
    # If the prompt is clearly larger than this bound, reserving the bound would be too little.
    if bound is not None and bound >= guess:
        return TokenCount(bound, CountBasis.BOUND, window=count.window if count else None)
    return count or TokenCount(guess, CountBasis.ESTIMATE)
