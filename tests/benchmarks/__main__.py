"""Spectre beside its peers. Name some parts, or run them all. Fails if a target is missed."""

import platform
import subprocess
import sys

from tests.benchmarks.clients import BRIDGED, OURS, PEERS, VARIANTS
from tests.benchmarks.harness import BURSTS, LOADED, PACED, idle_beside, serving

EVERYONE = [*OURS, *PEERS, "floor"]


def best(measure, clients, rounds, function, figure, **options):
    """Taking turns shares out the noise."""
    found = {client: [] for client in clients}
    for _ in range(rounds):
        for client in clients:
            found[client].append(measure(client, function, **options)[figure])
    return {client: min(figures) for client, figures in found.items()}


def show(title, figures, scale):
    peer = min((figures[client] for client in PEERS if client in figures), default=None)
    print(f"\n{title:56}{'/ best peer' * bool(peer):>12}")
    for client, figure in figures.items():
        print(f"  {client:42}{figure * scale:12.2f}" + (f"{figure / peer:12.3f}" if peer else ""))
    return peer


def cpu(title, load, rounds, share):
    def part(measure):
        figures = best(measure, [*EVERYONE, *VARIANTS], rounds, "cpu", "cpu", **load)
        peer = show(f"{title}: CPU µs per token, best of {rounds}", figures, 1e6)
        for client in OURS:
            yield f"{client} within {share:g} of the best peer", figures[client] <= peer * share

    return part


def bridge(measure):
    """`openai_client` beside the SDK that it stands in for. It has no target."""
    clients = ["openai", "openai, aiohttp", "spectre.aio", *BRIDGED]
    for title, load, rounds in (("bursts", BURSTS, 5), ("paced", PACED, 2)):
        figures = best(measure, clients, rounds, "cpu", "cpu", **load)
        heading = f"bridge, {title}: CPU µs per token, best of {rounds}"
        print(f"\n{heading:56}{'/ plain SDK':>12}")
        for client, figure in figures.items():
            plain = figures["openai, blocking" if "blocking" in client else "openai"]
            print(f"  {client:42}{figure * 1e6:12.2f}{figure / plain:12.3f}", flush=True)
    return ()


def loaded(measure):
    figures = best(measure, [*EVERYONE, "spectre, SQLite"], 1, "lateness", "p99", **LOADED)
    show("loaded: ms by which 99% of tokens were delivered", figures, 1e3)
    for client in OURS:
        yield f"{client} within 250 ms", figures[client] <= 0.25


def open_streams(measure):
    clients = [*OURS, "spectre, TLS", "spectre, SQLite", "floor"]
    figures = best(measure, clients, 1, "held_open", "bytes", streams=10_000)
    show("open: resident KB for each of 10,000 streams", figures, 1e-3)
    for client in OURS:
        yield f"{client} within 40 KB", figures[client] <= 40_000


def start(measure):
    figures = best(measure, [*EVERYONE, "spectre, SQLite"], 1, "first_token", "wait", calls=200)
    show("start: median ms to the first token", figures, 1e3)
    figures = {
        code: min(_import_time(code) for _ in range(5))
        for code in ("import spectre", "from spectre import open_runtime", "import openai")
    }
    show("start: ms to import, best of 5", figures, 1e3)
    yield "import within half of openai's", figures["import spectre"] < figures["import openai"] / 2


def _import_time(code):
    timed = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", timed]))


def growth(measure):
    """Each figure is for one token, stream or Run, so a ratio of 1 is linear growth."""

    def least(figures):
        return {name: min(one[name] for one in figures) for name in figures[0]}

    def thrice(function, **options):
        return least([measure("spectre", function, **options) for _ in range(3)])

    short, long = (thrice("cpu", streams=4, tokens=n, per_write=100) for n in (50_000, 500_000))
    few, many = (thrice("held_open", streams=n) for n in (1_000, 10_000))
    stored = measure("spectre, SQLite", "many_runs", marks=list(range(500, 21_501, 500)))
    early, late = least(stored[1:7]), least(stored[-6:])
    half, whole = measure("spectre", "many_runs", marks=[50_000, 100_000])
    ratios = {
        "CPU a token, 10 times the reply": long["cpu"] / short["cpu"],
        "memory a token, 10 times the reply": long["peak"] / 10 / short["peak"],
        "CPU a stream, 10 times the streams": many["cpu"] / few["cpu"],
        "memory a stream, 10 times the streams": many["bytes"] / few["bytes"],
        "CPU a Run, 10 times the stored Runs": late["cpu"] / early["cpu"],
        "all memory, 10 times the stored Runs": late["bytes"] / early["bytes"],
        "all memory, 100,000 keys over 50,000": whole["bytes"] / half["bytes"],
    }
    show("growth: ratios", ratios, 1)
    yield "no ratio above 1, give or take 15% of noise", max(ratios.values()) <= 1.15


def waiting(_measure):
    """A second empty store shows how much of a ratio is noise."""
    none, control, many = idle_beside(0, 0, 10_000)
    ratios = {
        f"{name}, {title} over none": figures[figure] / none[figure]
        for title, figures in (("10,000", many), ("none", control))
        for name, figure in (("CPU", "cpu"), ("memory", "bytes"))
    }
    show("waiting: an idle Runtime beside waiting Runs, ratios", ratios, 1)
    print(f"  with none: {none['cpu'] * 1e3:.2f} ms of CPU a second, {none['bytes'] / 1e6:.1f} MB")
    yield "all 10,000 still wait", many["runs"] == 10_000
    yield "no ratio above 1, give or take 15% of noise", max(ratios.values()) <= 1.15


PARTS = {
    "bursts": cpu("bursts", BURSTS, 5, 1 / 5),
    "paced": cpu("paced", PACED, 2, 1),
    "bridge": bridge,
    "loaded": loaded,
    "open": open_streams,
    "start": start,
    "growth": growth,
    "waiting": waiting,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"the parts are {', '.join(PARTS)}, not {min(unknown)}")
    print(f"Python {platform.python_version()}, {platform.machine()}")
    missed = False
    with serving() as measure:
        for name in sys.argv[1:] or PARTS:
            for target, met in PARTS[name](measure):
                print(f"  target, {target}: {'met' if met else 'MISSED'}", flush=True)
                missed |= not met
    sys.exit(missed)
