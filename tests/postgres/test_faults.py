import functools

import pytest
import trio

from tests.postgres.faults.history import Account, Generation, History, Reading, Story, Write
from tests.postgres.faults.trial import Trial
from tests.support.postgres import Server


@pytest.mark.postgres
@pytest.mark.thorough
def test_workers_keep_every_promise_while_things_break(installed):
    with installed(Server, fsync=True) as server:
        trial = Trial(server)
        trio.run(functools.partial(trial.run, runs=200, rounds=1))
    stories, tally = trial.history.stories.values(), trial.tally
    assert trial.history.breaches() == []
    assert [name for name in tally if "internal_error" in name] == []
    assert {story.phase for story in stories} >= {"completed", "cancelled", None}
    assert "failed" not in {story.phase for story in stories}
    assert any(story.adopted for story in stories)
    assert tally["commits cut off"] > 0


def honest():
    """A Run that was steered, lost its owner ahead of a checkpoint, and was resumed."""
    writes = "a:claim a:dispatched a:chunks a:pending a:dispatched b:claim b:answered b:completed"
    story = Story(
        acknowledged=True,
        generations=[Generation(0, "abc"), Generation(1, "xyz")],
        readings=[
            Reading({1: "a", 2: "xy", 3: "xyz"}, "completed"),
            Reading({3: "xyz"}, "completed"),
        ],
        phase="completed",
        sent=2,
        texts={1: "a", 2: "x", 3: "xyz"},
        writes=[Write(*write.split(":")) for write in writes.split()],
    )
    return History({"run": story}, {"key": Account(allowance=10, peak=10, balance=7, ledger=7)})


def test_an_honest_history_passes():
    assert honest().breaches() == []


def change(thing, **fields):
    for name, value in fields.items():
        setattr(thing, name, value)


FORGERIES = {
    "one_outcome": {
        "ended twice": lambda run, _: run.writes.append(Write("b", "completed")),
        "revived": lambda run, _: run.writes.append(Write("b", "pending")),
        "never ended": lambda run, _: change(run, phase="answered", writes=run.writes[:-1]),
        "lost": lambda run, _: change(run, phase=None),
        "told otherwise": lambda run, _: change(run.readings[0], outcome="cancelled"),
        "never told": lambda run, _: change(run.readings[0], outcome=None),
    },
    "one_dispatch": {
        "sent again": lambda run, _: change(run.generations[1], turn=0),
        "sent without a record": lambda run, _: change(run, sent=1),
    },
    "no_fenced_write": {
        "a late checkpoint": lambda run, _: run.writes.insert(-1, Write("a", "chunks")),
        "ended by the old owner": lambda run, _: change(run.writes[-1], writer="a"),
    },
    "true_text": {
        "a gap": lambda run, _: run.readings[1].texts.update({3: "xz"}),
        "a repeat": lambda run, _: run.readings[1].texts.update({3: "xyzz"}),
        "cut short": lambda run, _: run.readings[1].texts.update({3: "xy"}),
        "an epoch skipped": lambda run, _: run.readings[0].texts.pop(2),
        "epochs joined": lambda run, _: run.readings[0].texts.update({1: "ax"}),
        "ahead of a living owner": lambda run, _: change(run, writes=run.writes[5:]),
        "not the provider's answer": lambda run, _: change(run.generations[1], text="xyz!"),
        "not the provider's words": lambda run, _: change(run.generations[0], text="bc"),
    },
    "within_allowance": {
        "passed for a moment": lambda _, account: change(account, peak=11),
        "settled twice": lambda _, account: change(account, balance=8),
    },
}


@pytest.mark.parametrize(
    ("promise", "forgery"),
    [(promise, name) for promise in FORGERIES for name in FORGERIES[promise]],
)
def test_a_doctored_history_is_caught(promise, forgery):
    history = honest()
    FORGERIES[promise][forgery](history.stories["run"], history.accounts["key"])
    assert [broken for broken, _ in history.breaches()] == [promise]
