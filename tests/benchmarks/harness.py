"""Runs the server and the clients, each in a process of its own."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.clients import Place

CHECKOUT = Path(__file__).parents[2]
BURSTS = {"streams": 4, "tokens": 10_000, "per_write": 10_000}
PACED = {"streams": 200, "tokens": 200, "per_write": 1, "interval": 1 / 20}
EVERYDAY = {**PACED, "tls": True}
TURNS = {"streams": 50, "tokens": 100, "per_write": 1, "interval": 1 / 20, "tls": True}
LOADED = {"streams": 400, "tokens": 500, "per_write": 5, "interval": 5 / 100}

_LONGEST_MEASUREMENT = 900


def python(module, argument, code=CHECKOUT, **variables):
    # Load must stay on loopback, whatever proxy the machine names.
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    # An installed package has its bytecode, so a checkout must not be compiled at every start.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env["PYTHONPATH"] = os.pathsep.join(map(str, [code, code / "adapters", CHECKOUT]))
    return {
        # With -P, the working directory cannot put another Spectre ahead of `code`.
        "args": [sys.executable, "-P", "-m", f"tests.benchmarks.{module}", argument],
        "env": env | variables,
        "stdout": subprocess.PIPE,
    }


def idle_beside(*counts):
    """For each count, the figures of an idle Runtime whose store has that many waiting Runs.

    They are measured at the same time, so that they meet the same noise.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stores = [f"{folder}/{number}.db" for number in range(len(counts))]
        for order in zip(stores, counts, strict=True):
            command = python("waiting", json.dumps(order))
            subprocess.run(**command, check=True, timeout=_LONGEST_MEASUREMENT)
        commands = [python("waiting", json.dumps([store, None])) for store in stores]
        idlers = [stack.enter_context(subprocess.Popen(**command)) for command in commands]
        return [json.load(idler.stdout) for idler in idlers]


@contextlib.contextmanager
def server():
    """Gives the provider's `Place`, and the file with its certificate authority."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16_384)), hard))
    with tempfile.TemporaryDirectory() as folder:
        authority = f"{folder}/authority.pem"
        with subprocess.Popen(**python("server", authority)) as process:
            try:
                yield Place(*map(int, process.stdout.readline().split()), folder), authority
            finally:
                process.kill()


@contextlib.contextmanager
def serving():
    """Gives `measure(client, function, **options)`. Its `code` is the folder that has Spectre."""

    def measure(client, function, *, module="measure", code=CHECKOUT, tls=False, **options):
        argument = json.dumps([client, place._replace(tls=tls), function, options])
        command = python(module, argument, code, SSL_CERT_FILE=authority)
        done = subprocess.run(**command, check=True, timeout=_LONGEST_MEASUREMENT)
        return json.loads(done.stdout.splitlines()[-1])

    with server() as (place, authority):
        yield measure
