"""Whether a failed attempt is tried again, and after how long."""

import random

from spectre._values.errors import UNBILLED, Dispatch, SpectreError
from spectre._values.limits import Retry

# Jitter must not be lost to a program that seeds `random` alike in every worker.
_jitter = random.SystemRandom()


def delay(policy: Retry, error: SpectreError, dispatch: Dispatch, tries: int) -> float | None:
    allowed = dispatch in UNBILLED or (dispatch is Dispatch.UNKNOWN and policy.unknown)
    if not (allowed and error.retryable and tries < policy.max_attempts):
        return None
    if error.retry_after is not None:
        return max(error.retry_after, 0)
    longest: float = min(policy.initial_delay * 2 ** min(tries - 1, 32), policy.max_delay)
    return _jitter.uniform(longest / 2, longest)
