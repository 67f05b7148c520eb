"""What may follow a failed attempt: the same target after a wait, or a route's next one."""

import random
from collections.abc import Iterator

from spectre._request.compile import Compiled
from spectre._request.targets import Itinerary
from spectre._values.errors import UNBILLED, Dispatch, SpectreError
from spectre._values.limits import Retry

# Jitter must not be lost to a program that seeds `random` alike in every worker.
_jitter = random.SystemRandom()
_SHORTEST_SHARE = {"none": 1.0, "equal": 0.5, "full": 0.0}


def onward(
    policy: Retry,
    itinerary: Itinerary,
    failed: Compiled,
    error: SpectreError,
    dispatch: Dispatch,
    seconds_left: float,
) -> Iterator[tuple[Compiled, float]]:
    """Targets with the wait before each, best first. Ask for another if the ledger refuses one."""
    if policy.max_total_attempts is not None and itinerary.tries >= policy.max_total_attempts:
        return
    if _is_transient(policy, error, dispatch):
        wait = _delay(policy, error, itinerary.tries_here)
        may_fall_back = policy.fallback_on_retry_exhausted and itinerary.has_more
        too_long = wait >= seconds_left or (may_fall_back and wait > policy.max_delay)
        if itinerary.tries_here < policy.max_attempts and not too_long and itinerary.admits():
            yield failed, wait
        if not may_fall_back:
            return
    elif error.retryable or dispatch is not Dispatch.NOT_SENT:
        return
    while (compiled := itinerary.advance()) is not None:
        yield compiled, 0


def _is_transient(policy: Retry, error: SpectreError, dispatch: Dispatch) -> bool:
    if error.status == 429 or error.code == "provider_rate_limited":
        kind = "rate_limit"
    elif error.status in (408, 504) or error.code.endswith("_timeout"):
        kind = "timeout"
    else:
        kind = "unavailable"
    allowed = dispatch in UNBILLED or (dispatch is Dispatch.UNKNOWN and policy.unknown)
    return allowed and error.retryable and kind in policy.retryable


def _delay(policy: Retry, error: SpectreError, tries: int) -> float:
    if error.retry_after is not None:
        return max(error.retry_after, 0)
    longest = policy.initial_delay
    for _ in range(min(tries - 1, 1024)):
        longest *= policy.multiplier
    longest = min(longest, policy.max_delay)
    return _jitter.uniform(longest * _SHORTEST_SHARE[policy.jitter], longest)
