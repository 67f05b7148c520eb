"""A web server's CPU for each answer that it streams to a browser. Prints its figures as JSON.

This process is the browser. The application, in `web_app`, has a process of its own.
"""

import concurrent.futures
import contextlib
import http.client
import json
import subprocess
import sys

from tests.benchmarks.measure import verify
from tests.benchmarks.order import Order


def text_of(body):
    """What an `EventSource` would show."""
    events = (
        dict(line.split(": ", 1) for line in event.splitlines() if not line.startswith(":"))
        for event in body.decode().split("\n\n")
    )
    return [json.loads(one["data"])["text"] for one in events if one.get("event") == "delta"]


def _connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port))


def _post(connection, path, body=""):
    connection.request("POST", path, body.encode())
    return connection.getresponse().read()


def _measure(port, at_a_time, each, **fields):
    order = Order(**fields)

    def browse(user, answers):
        with _connect(port) as connection:
            for _ in range(answers):
                deltas = text_of(_post(connection, f"/ask/{user}", order.prompt()))
                verify(deltas, order.tokens)
                if order.interval and len(deltas) < order.tokens / 2:
                    raise AssertionError("the tokens were held back, which would look cheap")

    def cpu_after(answers):
        with concurrent.futures.ThreadPoolExecutor(at_a_time) as browsers:
            list(browsers.map(browse, range(at_a_time), [answers] * at_a_time))
        with _connect(port) as connection:
            return float(_post(connection, "/cpu"))

    warm = cpu_after(1)
    return {"cpu": (cpu_after(each) - warm) / (at_a_time * each)}


def _main(client, place, store, load):
    command = [sys.executable, "-P", "-m", "tests.benchmarks.calls.web_app"]
    command.append(json.dumps([client, place, store]))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as app:
        try:
            return _measure(int(app.stdout.readline()), **load)
        finally:
            app.kill()


if __name__ == "__main__":
    print(json.dumps(_main(*json.loads(sys.argv[1]))))
