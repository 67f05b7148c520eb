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

_LONGEST_MEASUREMENT = 900


def _python(module, argument, **variables):
    # Load must stay on loopback, whatever proxy the machine names.
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    return {
        "args": [sys.executable, "-m", f"tests.benchmarks.{module}", argument],
        "cwd": Path(__file__).parents[2],
        "env": env | variables,
        "stdout": subprocess.PIPE,
    }


@contextlib.contextmanager
def serving():
    """Gives `measure(client, function, **options)`."""

    def measure(client, function, **options):
        argument = json.dumps([client, place, function, options])
        command = _python("measure", argument, SSL_CERT_FILE=authority)
        done = subprocess.run(**command, check=True, timeout=_LONGEST_MEASUREMENT)
        return json.loads(done.stdout.splitlines()[-1])

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16_384)), hard))
    with tempfile.TemporaryDirectory() as folder:
        authority = f"{folder}/authority.pem"
        with subprocess.Popen(**_python("server", authority)) as server:
            try:
                place = Place(*map(int, server.stdout.readline().split()), folder)
                yield measure
            finally:
                server.kill()
