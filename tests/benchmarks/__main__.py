"""Spectre's CPU per token beside its peers'. Fails if a scenario misses its target."""

import platform
import sys

from tests.benchmarks.clients import CLIENTS
from tests.benchmarks.harness import compare
from tests.benchmarks.scenarios import SCENARIOS

ROUNDS = 5
TARGETS = {"bursts": 1 / 5}  # the most that Spectre may cost, as a share of the best peer


def report(name, scenario):
    """Returns whether the target was met."""
    print(f"\n{name}: {scenario.streams} streams of {scenario.tokens:,} tokens", flush=True)
    costs = compare(scenario, CLIENTS, ROUNDS)
    peer = min(min(costs[client]) for client in CLIENTS if CLIENTS[client].peer)
    print(f"{'CPU µs per token':20}{'best':>9}{'worst':>9}{'best / best peer':>19}")
    for client, rounds in costs.items():
        best = min(rounds)
        print(f"{client:20}{best * 1e6:9.2f}{max(rounds) * 1e6:9.2f}{best / peer:19.3f}")
    met = min(costs["spectre"]) / peer <= TARGETS[name]
    print(f"target, at most {TARGETS[name]:.3f}: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    print(f"Python {platform.python_version()}, {platform.machine()}, {ROUNDS} interleaved rounds")
    verdicts = [report(name, scenario) for name, scenario in SCENARIOS.items()]
    sys.exit(not all(verdicts))
