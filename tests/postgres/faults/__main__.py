"""A long trial, with its figures: `python -m tests.postgres.faults [RUNS]`."""

import sys
import time

import trio

from tests.postgres.faults.trial import Trial
from tests.support.postgres import Server

_RUNS_PER_ROUND = 500


def main(runs):
    with Server(fsync=True) as server:
        trial, began = Trial(server), time.monotonic()
        trio.run(trial.run, runs, max(runs // _RUNS_PER_ROUND, 1))
    tally, history = trial.tally, trial.history
    tally["seconds"] = round(time.monotonic() - began)
    for story in history.stories.values():
        tally[f"Runs {'forgotten' if story.forgotten else story.phase or 'refused'}"] += 1
        if story.forgotten:  # The store has nothing left to compare.
            continue
        tally["Runs that were queued"] += any(write.what == "queue" for write in story.writes)
        tally["Runs adopted"] += story.adopted
        tally["Runs with a step that asked for tools"] += bool(story.steps)
        tally["Runs with children"] += bool(story.children)
        tally.update(f"children {child.phase}" for child in story.children)
        tally["answers taken"] += bool(story.answers)
        tally["MCP calls that took effect"] += story.effects.count("bank_pay")
        tally["tool calls that took effect"] += len(story.effects)
        tally["idempotent calls run again"] += story.effects.count("look") > 1
        tally.update(f"answers begun again after {cause}" for _, cause in story.revivals)
        tally["requests to the provider"] += len(story.generations)
        tally["writes checked"] += len(story.writes)
        for reading in story.readings:
            tally["followers"] += 1
            tally["followers ahead of a lost owner's checkpoint"] += any(
                text != story.texts.get(epoch) for epoch, text in reading.texts.items()
            )
    for name, count in sorted(tally.items()):
        print(f"{count:10,}  {name}")
    print(history.accounts["key:key-0"], history.accounts["label:tenant=capped"], history.line)
    breaches = history.breaches()
    for promise, name in breaches[:20]:
        print(promise, name, history.stories.get(name.split("/")[0]) or history.accounts.get(name))
    print(f"{len(breaches)} breaches")
    return bool(breaches)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10_000))
