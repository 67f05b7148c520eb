"""The bounds on every wait, buffer and retry."""

import attrs

from spectre._errors import checks


class _Unnamed(int):
    """A limit that was left at its default. Its type says so, since that survives any copy."""


class _UnnamedFraction(float):
    """The same, for a default that is not a whole number."""


def _seconds(default: float) -> float:
    unnamed = _Unnamed(default) if isinstance(default, int) else _UnnamedFraction(default)
    return attrs.field(default=unnamed, validator=checks.seconds)


def _count(default: int) -> int:
    return attrs.field(default=_Unnamed(default), validator=checks.positive_count)


@attrs.frozen(kw_only=True)
class Limits:
    """Finite, positive bounds; durations are seconds. docs/limits.md explains each.

    Limits given to one call replace only the fields that they name. Capacity, the intervals, the
    lease and the connections are the Runtime's alone.
    """

    attach_timeout: float = _seconds(30)
    idle_timeout: float = _seconds(120)
    open_timeout: float = _seconds(300)
    stall_timeout: float = _seconds(300)
    max_duration: float = _seconds(3600)
    commit_timeout: float = _seconds(60)
    retention: float = _seconds(60)
    max_transport_chunk_bytes: int = _count(256_000)
    max_parser_residual_bytes: int = _count(8_000_000)
    max_delta_bytes: int = _count(64_000)
    max_events_per_item: int = _count(1024)
    max_buffer_events: int = _count(64)
    max_buffer_bytes: int = _count(256_000)
    max_reply_bytes: int = _count(4_000_000)
    max_waiters: int = _count(64)
    max_streams_per_instance: int = _count(256)
    max_streams: int = _count(16_384)
    checkpoint_interval: float = _seconds(0.5)
    progress_interval: float = _seconds(5)
    lease: float = _seconds(10)
    shutdown_grace: float = _seconds(1)
    approval_timeout: float = _seconds(7 * 86_400)
    max_parallel_tools: int = _count(8)
    max_tool_result_bytes: int = _count(1_000_000)
    max_request_bytes: int = _count(128_000_000)
    max_store_connections: int = _count(4)
    max_queued: int = _count(16_384)
    queue_timeout: float = _seconds(600)
    missing_tool_timeout: float = _seconds(600)


DEFAULT_LIMITS = Limits(**{name: +value for name, value in attrs.asdict(Limits()).items()})
"""The defaults as plain numbers, which can be stored, and which all count as named."""


def overlay(base: Limits, changes: Limits) -> Limits:
    fields = attrs.fields_dict(Limits)
    named = {
        name: +value
        for name, value in attrs.asdict(changes).items()
        if value != fields[name].default or not isinstance(value, _Unnamed | _UnnamedFraction)
    }
    return attrs.evolve(base, **named)


_TRANSIENT = ("rate_limit", "timeout", "unavailable")
_growth = checks.rule("a number, 1 or more", lambda value: checks.is_number(value) and value >= 1)


@attrs.frozen(kw_only=True)
class Retry:
    """When to try again. The counts are for one step of a Run.

    `max_attempts` is for each target of a route, and `max_total_attempts` for all together. The
    wait grows from `initial_delay` up to `max_delay`, unless the provider names one. `retryable`
    narrows the failures that count as transient. `unknown=True` also retries attempts that may
    have been billed. Nothing is retried once output has been seen, unless `interrupted=True`:
    that pays for another call to finish an answer that a provider, a deploy or a crash cut off.
    """

    max_attempts: int = attrs.field(default=3, validator=checks.positive_count)
    max_total_attempts: int | None = attrs.field(default=None, validator=checks.positive_count)
    initial_delay: float = attrs.field(default=0.5, validator=checks.seconds)
    max_delay: float = attrs.field(default=8, validator=checks.seconds)
    multiplier: float = attrs.field(default=2, validator=_growth)
    jitter: str = attrs.field(default="equal", validator=checks.one_of("none", "equal", "full"))
    retryable: tuple[str, ...] = attrs.field(
        default=_TRANSIENT, converter=checks.listed, validator=checks.some_of(*_TRANSIENT)
    )
    fallback_on_retry_exhausted: bool = attrs.field(default=True, validator=checks.flag)
    unknown: bool = attrs.field(default=False, validator=checks.flag)
    interrupted: bool = attrs.field(default=False, validator=checks.flag)
