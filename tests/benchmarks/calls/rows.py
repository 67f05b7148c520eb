"""The cost of each kind of call, beside a vendor's SDK."""

from typing import NamedTuple

from tests.benchmarks.calls.loads import AT_A_TIME, LOADS


def measure_row(measure, name, client="spectre", *, size=None, calls=None, **options):
    load = LOADS[name]
    options = {"face": "aio", "store": "none", "api": "openai-chat"} | options
    options |= {"size": size or load.size, "calls": calls or load.calls}
    return measure(client, name, module="calls.worker", tls=True, **options)


class Setting(NamedTuple):
    """How a call is made."""

    client: str = "spectre"
    face: str = "aio"
    store: str = "none"
    api: str = "openai-chat"
    other_size: bool = False

    @property
    def peer(self):
        face = "sync" if self.face == "sync" else "aio"
        return self._replace(client="sdk", face=face, store="none")

    def serves(self, name):
        return (self.api, name) != ("anthropic", "embeddings")

    def cpu(self, measure, name, calls):
        load, options = LOADS[name], self._asdict()
        size = load.other_size if options.pop("other_size") else load.size
        return measure_row(measure, name, size=size, calls=calls, **options)["cpu"]


# Each column has its setting and its number of rounds. Those with a target get the most.
COLUMNS = {
    "No store": (Setting(), 3),
    "SQLite": (Setting(store="sqlite"), 3),
    "Other size": (Setting(other_size=True), 1),
    "Anthropic": (Setting(api="anthropic"), 1),
    "`spectre.sync`": (Setting(face="sync"), 1),
    "`openai_client`": (Setting(face="client"), 1),
}


def ratios(measure, name):
    """The SDK's CPU for the first column, and each column's ratio to its own peer."""
    columns = {title: column for title, column in COLUMNS.items() if column[0].serves(name)}
    calls, found = max(AT_A_TIME, LOADS[name].calls // 2), {}
    for number in range(max(rounds for _, rounds in columns.values())):
        due = [setting for setting, rounds in columns.values() if number < rounds]
        for setting in dict.fromkeys(one for ours in due for one in (ours, ours.peer)):
            found.setdefault(setting, []).append(setting.cpu(measure, name, calls))
    return min(found[Setting().peer]), {
        title: min(found[ours]) / min(found[ours.peer]) for title, (ours, _) in columns.items()
    }
