"""One question from a shell, from the program's start to its exit. Prints its figures as JSON."""

import json
import os
import resource
import subprocess
import sys
import time

from tests.benchmarks.clients import Place
from tests.benchmarks.measure import verify
from tests.benchmarks.order import Order

_SPECTRE = "from spectre._cli import main; main()"
_SCRIPT = """
import sys
import openai

client = openai.OpenAI(base_url=sys.argv[1], api_key="k")
messages = [{"role": "user", "content": sys.argv[2]}]
for chunk in client.chat.completions.create(model="m", messages=messages, stream=True):
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
"""


def _main(client, place, _function, options):
    order = Order(**options)
    program = {
        "spectre": [_SPECTRE, "ask", "--model", "bench/m", "--base-url"],
        "sdk": [_SCRIPT],
    }[client]
    command = [sys.executable, "-P", "-c", *program, Place(*place).url(), order.prompt()]
    env = {name: value for name, value in os.environ.items() if not name.startswith("SPECTRE_")}
    began = time.perf_counter()
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    wall, used = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr.decode())
    verify([done.stdout.decode().removesuffix("\n")], order.tokens)
    return {"cpu": used.ru_utime + used.ru_stime, "wall": wall}


if __name__ == "__main__":
    print(json.dumps(_main(*json.loads(sys.argv[1]))))
