"""Runs the server and the clients, each in a process of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

_ROUND_TIMEOUT = 100


def _python(module, *arguments):
    return {
        "args": [sys.executable, "-m", f"tests.benchmarks.{module}", *map(str, arguments)],
        "cwd": Path(__file__).parents[2],
        # Load must stay on loopback, whatever proxy the machine names.
        "env": {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()},
        "stdout": subprocess.PIPE,
    }


@contextlib.contextmanager
def serving(scenario):
    """Gives the server's port."""
    with subprocess.Popen(**_python("server", scenario.per_write, scenario.interval)) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def compare(scenario, clients, rounds):
    """Each client's CPU seconds per token, by round. Taking turns shares out the noise."""
    costs = {name: [] for name in clients}
    with serving(scenario) as port:
        for _ in range(rounds):
            for name in clients:
                command = _python("measure", name, port, scenario.streams, scenario.tokens)
                done = subprocess.run(**command, check=True, timeout=_ROUND_TIMEOUT)
                costs[name].append(float(done.stdout))
    return costs
