"""This checkout's CPU for a token, as a ratio to a git commit's. Fails unless it is within 5%.

A shared machine's speed can halve from one second to the next. So each round runs both at once, in
fresh processes on one core, where the scheduler interleaves them and they meet the same noise.
Both run this checkout's benchmark code.
"""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.clients import OURS
from tests.benchmarks.harness import BURSTS, CHECKOUT, PACED, serving

TOLERANCE = 1.05
LOADS = {
    "bursts": {**BURSTS, "repeats": 10},
    # Half the streams each, since a core that falls behind would read tokens in cheaper batches.
    "paced": {**PACED, "streams": PACED["streams"] // 2, "repeats": 1},
}
_FEWEST_ROUNDS = 6  # With fewer, not even the whole range is a 95% interval.


def export(commit, folder):
    """Write a commit's runtime and adapters into a folder."""
    command = ["git", "archive", "--end-of-options", commit, "spectre", "adapters"]
    archive = subprocess.check_output(command, cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def interval(ratios):
    """Two of the ratios that hold their true median 95 times in 100, whatever the noise is like."""
    ordered, count = sorted(ratios), len(ratios)
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    rank = sum(chance <= 0.025 for chance in chances)
    return ordered[rank - 1], ordered[-rank]


def compare(measure, client, load, other, rounds):
    """Each round's CPU seconds for a token, here and there. They take turns to start first."""

    def cpu(code):
        # This pins only the calling thread, and so the process that it starts.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        return measure(client, "repeated_cpu", code=code, **load)["cpu"]

    found = {CHECKOUT: [], other: []}
    with ThreadPoolExecutor(2) as threads:
        for number in range(rounds):
            sides = (other, CHECKOUT) if number % 2 else (CHECKOUT, other)
            for code, seconds in zip(sides, threads.map(cpu, sides), strict=True):
                found[code].append(seconds)
    return found[CHECKOUT], found[other]


def report(title, here, there):
    """Print a row, and return whether it is within the tolerance."""
    ratios = [ours / theirs for ours, theirs in zip(here, there, strict=True)]
    low, high = interval(ratios)
    met = high <= TOLERANCE
    verdict = "met" if met else "MISSED" if low > TOLERANCE else "UNSURE: add rounds"
    medians = "".join(f"{statistics.median(side) * 1e6:10.2f}" for side in (here, there))
    ratio = f"{statistics.median(ratios):8.3f}  {low:.3f} to {high:.3f}"
    print(f"{title:18}{medians}{ratio}  {verdict}", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--load", choices=LOADS, help="only this one")
    parser.add_argument("--rounds", type=int, default=9, help="9 by default")
    given = parser.parse_args()
    if given.rounds < _FEWEST_ROUNDS:
        parser.error(f"an interval needs {_FEWEST_ROUNDS} rounds or more")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        try:
            export(given.commit, folder)
        except subprocess.CalledProcessError:
            parser.error(f"{given.commit} could not be exported: name a commit of this repository")
        print(f"{'CPU µs a token':18}{'here':>10}{given.commit[:9]:>10}{'ratio':>8}  95% interval")
        with serving() as measure:
            for name, client in itertools.product([given.load] if given.load else LOADS, OURS):
                sides = compare(measure, client, LOADS[name], Path(folder), given.rounds)
                met &= report(f"{name}, {OURS[client].loop}", *sides)
    return met


if __name__ == "__main__":
    sys.exit(not main())
