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
    for dialogue in history.dialogues.values():
        tally["conversations"] += 1
        tally["pages that followed a conversation"] += len(dialogue.pages)
        for turn, kept, replaced in dialogue.replay():
            tally[f"turns {turn.ending.what}"] += 1
            tally["turns replaced"] += len(replaced)
            tally["turns left out of the history"] += not dialogue.is_in_history(turn)
            tally["turns queued"] += any(not one.ending.is_by(turn.admission) for one in kept)
            tally["turns cancelled by a newer message"] += "newer message" in turn.reason
            tally["turns adopted"] += history.stories[turn.run_id].adopted
            tally["prompts compared with a history"] += len(turn.prompts)
    for name, count in sorted(tally.items()):
        print(f"{count:10,}  {name}")
    print(history.accounts["key:key-0"], history.accounts["label:tenant=capped"], history.line)
    breaches = history.breaches()
    for promise, name in breaches[:20]:
        whole, _, part = name.partition("/")
        subject = history.message(part) or history.stories.get(whole) or history.accounts.get(name)
        if promise == "pages_agree":
            subject = history.dialogues[whole].pages[int(part.split()[1])].faults
        print(promise, name, subject)
    print(f"{len(breaches)} breaches")
    return bool(breaches)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10_000))
