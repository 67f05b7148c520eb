"""Measures one kind of call in a few seconds, and prints its CPU. `make bench` has them all."""

import argparse
from pathlib import Path

from tests.benchmarks.calls.loads import LOADS
from tests.benchmarks.calls.rows import measure_row
from tests.benchmarks.harness import serving


def _main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="+", choices=LOADS, metavar="ROW", help=", ".join(LOADS))
    add("--client", choices=["spectre", "sdk", "both"], default="spectre")
    add("--store", choices=["none", "sqlite"], default="none")
    add("--face", choices=["aio", "sync", "client", "trio"], default="aio")
    add("--api", choices=["openai-chat", "anthropic"], default="openai-chat")
    add("--size", type=int, nargs="+", help="the numbers in the row's title")
    add("--calls", type=int)
    add("--rounds", type=int, default=1, help="the best one counts")
    add("--profile", type=lambda path: str(Path(path).resolve()), help="a file for pstats")
    options = vars(parser.parse_args())
    names, client, rounds = options.pop("rows"), options.pop("client"), options.pop("rounds")
    clients = ["spectre", "sdk"] if client == "both" else [client]
    if options["profile"] and len(names) * len(clients) > 1:
        parser.error("--profile takes one row and one client")
    with serving() as measure:
        for name in names:
            found = {client: [] for client in clients}
            for client in clients * rounds:
                found[client].append(measure_row(measure, name, client, **options))
            cpu = {client: min(one["cpu"] for one in found[client]) for client in clients}
            shown = [f"{client} {cpu[client] * 1e3:.2f} ms" for client in clients]
            if len(clients) == 2:
                shown.append(f"ratio {cpu['spectre'] / cpu['sdk']:.2f}")
            if options["profile"]:
                shown.append(f"{found[client][-1]['functions']:,.0f} function calls")
            title = LOADS[name].title.format(*options["size"] or LOADS[name].size)
            print(f"{title}: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    _main()
