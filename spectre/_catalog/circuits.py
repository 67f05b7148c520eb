"""Circuit breakers, one for each operation, model and profile that a route has called.

Routes share what is known of a target, and each judges it by its own thresholds.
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

    def admits(self, key: Hashable, policy: CircuitBreaker) -> bool:
        """Whether a call may go ahead. While half open, that makes it a probe."""
        circuit = self._failing.get(key)
        if circuit is None or circuit.failures < policy.failure_threshold:
            return True
        now = trio.current_time()
        # A probe that never reports, such as a Stream that nobody reads, lapses.
        circuit.probes = [at for at in circuit.probes if now < at + policy.recovery_window]
        if (
            now < circuit.failed_at + policy.recovery_window
            or len(circuit.probes) >= policy.half_open_max_probes
        ):
            return False
        circuit.probes.append(now)
        return True

    def succeeded(self, key: Hashable) -> None:
        self._failing.pop(key, None)

    def failed(self, key: Hashable) -> None:
        failures = self._failing.get(key, _Circuit()).failures + 1
        self._failing[key] = _Circuit(failures, trio.current_time())

    def abstained(self, key: Hashable) -> None:
        """The call said nothing of the target's health."""
        if (circuit := self._failing.get(key)) is not None and circuit.probes:
            circuit.probes.pop(0)
