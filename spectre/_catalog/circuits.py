"""Circuit breakers, one for each operation, model and profile that a route has called.

All routes share a target's count of failures, and each applies its own thresholds to it.
"""

from collections.abc import Hashable

import attrs
import trio

from spectre._values.route import CircuitBreaker


@attrs.define
class _Circuit:
    failures: int = 0
    failed_at: float = 0
    probes: list[float] = attrs.Factory(list)


class Circuits:
    def __init__(self) -> None:
        self._failing: dict[Hashable, _Circuit] = {}

    def is_open(self, key: Hashable, policy: CircuitBreaker) -> bool:
        """Whether a call must pass this target over."""
        circuit = self._failing.get(key)
        if circuit is None or circuit.failures < policy.failure_threshold:
            return False
        now, window = trio.current_time(), policy.recovery_window
        # A probe may never end, for example if nobody reads its Stream. So it stops counting as
        # under way after one recovery window.
        probes = sum(now < at + window for at in circuit.probes)
        return now < circuit.failed_at + window or probes >= policy.half_open_max_probes

    def enter(self, key: Hashable, policy: CircuitBreaker) -> None:
        """A call goes ahead. While the circuit is half open, that makes it a probe."""
        circuit, now = self._failing.get(key), trio.current_time()
        if circuit is not None and circuit.failures >= policy.failure_threshold:
            circuit.probes = [at for at in circuit.probes if now < at + policy.recovery_window]
            circuit.probes.append(now)

    def succeeded(self, key: Hashable) -> None:
        self._failing.pop(key, None)

    def failed(self, key: Hashable) -> None:
        failures = self._failing.get(key, _Circuit()).failures + 1
        self._failing[key] = _Circuit(failures, trio.current_time())

    def abstained(self, key: Hashable) -> None:
        """A call ended without showing whether the target works, so another may probe it."""
        if (circuit := self._failing.get(key)) is not None and circuit.probes:
            circuit.probes.pop(0)
