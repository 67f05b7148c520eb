"""The cost of each kind of call, beside a vendor's SDK."""

from tests.benchmarks.calls.loads import LOADS


def measure_row(measure, name, client="spectre", *, size=None, calls=None, **options):
    load = LOADS[name]
    options = {"face": "aio", "store": "none", "api": "openai-chat"} | options
    options |= {"size": size or load.size, "calls": calls or load.calls}
    return measure(client, name, module="calls.worker", tls=True, **options)
