"""Spectre beside its peers. Name some parts, or run them all. Fails if a target is missed."""

import platform
import statistics
import subprocess
import sys

from tests.benchmarks.calls import rows
from tests.benchmarks.calls.loads import LOADS
from tests.benchmarks.clients import BRIDGED, DIALECTS, OURS, PEERS
from tests.benchmarks.harness import BURSTS, EVERYDAY, LOADED, PACED, TURNS, idle_beside, serving

EVERYONE = [*OURS, *PEERS, "floor"]

# The most CPU that Spectre may take as a multiple of its peer's: with no store, and with SQLite.
# Each is a little above what it takes, to allow for noise. The peer is the SDK, but for
# "steps", where it is the floor's growth. That of "conversation" is a goal, and has no margin.
CEILINGS = {
    "stream": (1.45, 1.7),
    "generate": (2.15, 2.5),
    "parsed": (1.75, 2),
    "history": (1.2, 1.55),
    "chat": (1.2, 1.45),
    "tools": (1.35, 1.6),
    "picture": (2.95, 5),
    "embeddings": (2, 3.6),
    "turn": (1.75, 1.85),
    "steps": (2.9, 2.9),
    "conversation": (0.5, 0.5),
    "browser, at once": (1.5, 1.55),
    "browser, paced": (1.65, 1.65),
    "ask": (0.85, None),
}
STORES = {"spectre": "none", "spectre, SQLite": "sqlite"}


def best(measure, clients, rounds, function, figure, **options):
    """Taking turns shares out the noise."""
    found = {client: [] for client in clients}
    for _ in range(rounds):
        for client in clients:
            found[client].append(measure(client, function, **options)[figure])
    return {client: min(figures) for client, figures in found.items()}


def show(title, figures, scale, peers=PEERS):
    peer = min((figures[client] for client in peers if client in figures), default=None)
    print(f"\n{title:56}{'/ best peer' * bool(peer):>12}")
    for client, figure in figures.items():
        print(f"  {client:42}{figure * scale:12.2f}" + (f"{figure / peer:12.3f}" if peer else ""))
    return peer


def everyday(measure):
    """The two slowest peers fall behind at this load, so one round of them says enough."""
    ours = "spectre.aio, SQLite"
    often = [ours, "spectre, SQLite", "spectre.aio", "openai, aiohttp", "floor"]
    once = ["spectre.sync, SQLite", "openai, blocking", "openai, raw lines"]
    once += [peer for peer in PEERS if peer not in often]
    found = {client: [] for client in often + once}
    for client in often * 5 + once:
        found[client].append(measure(client, "lateness", **EVERYDAY))
    cpu, late = (
        {client: statistics.median(one[name] for one in found[client]) for client in found}
        for name in ("cpu", "p99")
    )
    peer = show("everyday: median CPU µs per token", cpu, 1e6)
    show("everyday: ms by which 99% of tokens were delivered", late, 1e3)
    yield f"{ours} within 0.75 of the best peer", cpu[ours] <= peer * 0.75
    yield f"{ours} within 100 ms", late[ours] <= 0.1


def turn(measure):
    clients = ["spectre.aio, SQLite, tools", "pydantic-ai, tools"]
    for title, load in (("paced", TURNS), ("at once", TURNS | {"per_write": 100, "interval": 0})):
        figures = best(measure, clients, 3, "cpu", "cpu", **load)
        show(f"turn, {title}: CPU ms for three steps, best of 3", figures, load["tokens"] * 1e3)
        yield "cheaper than pydantic-ai", figures[clients[0]] < figures[clients[1]]


def within_ceilings(name, *ratios):
    for client, ratio, most in zip(STORES, ratios, CEILINGS[name], strict=False):
        if most is not None:
            yield f"{name}: {client} within {most} of its peer", ratio <= most


def calls(measure):
    print("\ncalls: CPU as a multiple of the SDK's, best of 3 in the first two columns\n")
    print(f"| Call | The SDK, ms | {' | '.join(rows.COLUMNS)} |")
    print("|---|--:|" + "--:|" * len(rows.COLUMNS))
    targets = []
    for name, load in LOADS.items():
        sdk, ratios = rows.ratios(measure, name)
        cells = [f"{ratios[title]:.2f}" if title in ratios else "" for title in rows.COLUMNS]
        title = load.title.format(*load.size)
        print(f"| {title} | {sdk * 1e3:.1f} | {' | '.join(cells)} |", flush=True)
        targets += within_ceilings(name, ratios["No store"], ratios["SQLite"])
    print()
    return targets


def browser(measure):
    def cpu(client, _function, **load):
        who = ("spectre", STORES[client]) if client in STORES else ("sdk", "none")
        return measure(*who, module="calls.browser", tls=True, **load)

    for title, load in (
        ("at once", {"at_a_time": 16, "each": 20, "tokens": 20, "per_write": 20}),
        ("paced", {"at_a_time": 50, "each": 1, "tokens": 60, "per_write": 1, "interval": 1 / 20}),
    ):
        figures = best(cpu, [*STORES, "openai, aiohttp"], 3, None, "cpu", **load)
        heading = f"browser, {title}: CPU ms for {load['tokens']} tokens, best of 3"
        peer = show(heading, figures, 1e3)
        yield from within_ceilings(f"browser, {title}", *(figures[one] / peer for one in STORES))


def ask(measure):
    clients = {"spectre ask": "spectre", "openai, blocking": "sdk"}
    found = {title: [] for title in clients}
    for title in [*clients] * 7:
        load = {"tokens": 20, "per_write": 20, "tls": True}
        found[title].append(measure(clients[title], None, module="calls.ask", **load))
    for figure, unit in ("wall", "ms"), ("cpu", "CPU ms"):
        figures = {title: min(one[figure] for one in found[title]) for title in clients}
        peer = show(
            f"ask: {unit} from start to exit, best of 7", figures, 1e3, ["openai, blocking"]
        )
    return within_ceilings("ask", figures["spectre ask"] / peer)


def steps(measure):
    """The floor only encodes each request and sends it."""
    clients = {title: ("spectre", store) for title, store in STORES.items()}
    clients |= {"openai, aiohttp": ("sdk", "none"), "floor": ("floor", "none")}
    size, found = (100, 4000), {title: [] for title in clients}
    for title, (client, store) in [*clients.items()] * 3:
        load = {"size": size, "turns": 5, "store": store, "tls": True}
        found[title].append(measure(client, None, module="calls.steps", **load))
    early, late = (
        {title: min(one[tenth] for one in found[title]) for title in clients}
        for tenth in ("early", "late")
    )
    added = {title: late[title] - early[title] for title in clients}
    print(f"\nsteps: CPU ms for a step of {LOADS['turn'].title.format(*size)}, best of 3")
    print(f"{'first tenth':>44}{'last tenth':>12}{'growth':>12}{'/ floor':>12}")
    for title in clients:
        cells = "".join(f"{figures[title] * 1e3:12.2f}" for figures in (early, late, added))
        print(f"  {title:30}{cells}{added[title] / added['floor']:12.3f}")
    return within_ceilings("steps", *(added[title] / added["floor"] for title in STORES))


def conversation(measure):
    """The SDK's program keeps the history in a list, and Spectre's in a stored conversation."""
    clients = {title: ("spectre", store) for title, store in STORES.items()}
    clients["openai, aiohttp"] = ("sdk", "none")
    found = {title: [] for title in clients}
    for title, (client, store) in [*clients.items()] * 3:
        load = {"turn": 500, "store": store, "tls": True}
        found[title].append(measure(client, None, module="calls.conversation", **load))
    for when, title in ("early", "an early turn"), ("late", "the 500th turn"):
        figures = {client: min(one[when] for one in found[client]) for client in clients}
        peer = show(f"conversation: CPU ms for {title}, best of 3", figures, 1e3)
    return within_ceilings("conversation", *(figures[title] / peer for title in STORES))


def bursts(measure):
    figures = best(measure, [*EVERYONE, *DIALECTS], 5, "cpu", "cpu", **BURSTS)
    peer = show("bursts: CPU µs per token, best of 5", figures, 1e6)
    for client in OURS:
        yield f"{client} within a fifth of the best peer", figures[client] <= peer / 5
    yield "every dialect within the best peer", max(map(figures.get, DIALECTS)) <= peer


def paced(measure):
    figures = best(measure, [*OURS, "openai, aiohttp", "floor"], 2, "cpu", "cpu", **PACED)
    peer = show("paced: CPU µs per token, best of 2", figures, 1e6)
    for client in OURS:
        yield f"{client} within the best peer", figures[client] <= peer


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
    figures = best(
        measure,
        [*OURS, "spectre, SQLite", "openai, aiohttp", "floor"],
        1,
        "lateness",
        "p99",
        **LOADED,
    )
    show("loaded: ms by which 99% of tokens were delivered", figures, 1e3)
    for client in OURS:
        yield f"{client} within 250 ms", figures[client] <= 0.25


def open_streams(measure):
    for title, tls, most in (("plain", False, 40), ("TLS", True, 64)):
        figures = best(measure, [*OURS, "floor"], 1, "held_open", "bytes", streams=10_000, tls=tls)
        show(f"open, {title}: resident KB for each of 10,000 streams", figures, 1e-3)
        for client in OURS:
            yield f"{client} within {most} KB", figures[client] <= most * 1000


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
    for name in ("CPU a stream, 10 times the streams", "CPU a Run, 10 times the stored Runs"):
        yield f"{name}, within 1.5", ratios.pop(name) <= 1.5
    yield "no other ratio above 1, give or take 15% of noise", max(ratios.values()) <= 1.15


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
    "everyday": everyday,
    "turn": turn,
    "calls": calls,
    "browser": browser,
    "ask": ask,
    "steps": steps,
    "conversation": conversation,
    "bursts": bursts,
    "paced": paced,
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
