"""Questions, edits and child Runs, from a command that has none of the tools."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import spectre
from spectre import ToolCall
from spectre._cli import exits
from spectre.testing import ScriptedProvider

ASK = spectre.Tool("ask_user", "Ask the user.", {"type": "object"}, waits=True)
QUESTION = ToolCall("q1", "ask_user", {"q": "When?"})
REFUND = ToolCall("r1", "refund", {"amount": 99})


@pytest.fixture
def runs(cli):
    return lambda command, *more: cli("runs", command, "order-18", *more, "--key", "ada")


@contextlib.asynccontextmanager
async def shop(store, *replies):
    @spectre.tool(approval=True)
    async def refund(amount: int) -> str:
        return f"Paid {amount}."

    async def summarize() -> str:
        return (await user.generate("Summarize", model="test/m", run_id="summary")).text

    provider = ScriptedProvider(*replies)
    tools = [refund, summarize]
    async with spectre.open_runtime(providers=[provider], store=store, tools=tools) as runtime:
        user = runtime.instance("ada")
        yield user


def leave(store, *replies):
    """Store a Run, once it waits or has ended."""

    async def start():
        async with shop(store, *replies) as user, user.observe() as observations:
            tools = ["refund", "summarize", ASK]
            await user.start("Hi", model="test/m", tools=tools, run_id="order-18")
            async for seen in observations:
                is_still = seen.kind in ("waiting_committed", "terminal_committed")
                if is_still and seen.run_id == "order-18":
                    break

    trio.run(start)


def carry_on(store):
    """The results that the model gets, in a program that has the tools."""

    async def finish():
        async with shop(store, "Done.") as user:
            return (await user.run("order-18").result(timeout=30)).messages[1].content

    return [(one.content[-1].text, one.is_error) for one in trio.run(finish)]


def test_a_question_is_listed_shown_and_answered_by_another_process(store, cli, runs):
    leave(store, [QUESTION])
    assert cli("runs", "list", "--state", "waiting").rows[0][2] == "waiting (answer)"
    shown = runs("show")
    assert shown.rows[-1] == ["q1", "question", "ask_user", '{"q": "When?"}']
    assert "--- step 1: q1 waits for an answer ---" in shown.out
    [call] = json.loads(runs("show", "--json").out)["calls_to_answer"]
    assert call["arguments"] == {"q": "When?"}

    command = ["runs", "answer", "order-18", "q1", "Tuesday", "--key", "ada", "--by", "grace"]
    subprocess.run(
        [Path(sys.executable).with_name("spectre"), *command], check=True, capture_output=True
    )
    assert [runs("answer", "q1", day).code for day in ("Tuesday", "Friday")] == [7, 7]
    assert carry_on(store) == [("Tuesday", False)]
    assert "q1 decided by grace ---\n--- step 1: result of q1 ---\n  Tuesday" in runs("show").out


@pytest.mark.parametrize(
    ("command", "told"),
    [
        (["answer", "q1", '{"day": 2}', "--data"], ('{"day":2}', False)),
        (["answer", "q1", '{"day": 2}'], ('{"day": 2}', False)),
        (["answer", "q1", "No calendar", "--error"], ("No calendar", True)),
        (["deny", "q1"], ("This call was denied, and was not run.", True)),
    ],
)
def test_an_answer_is_text_data_an_error_or_a_refusal(store, runs, command, told):
    leave(store, [QUESTION])
    assert runs(*command, "--by", "grace").code == 0
    assert carry_on(store) == [told]
    assert json.loads(runs("show", "--json").out)["steps"][0]["calls"][0]["by"] == "grace"


def test_an_edit_is_run_and_shown_beside_the_original_with_its_author(store, runs):
    leave(store, [REFUND, QUESTION])
    edited = runs("approve", "r1", "--arguments", '{"amount": 40}', "--by", "grace")
    assert (edited.code, "waits for 1 more" in edited.err[0]) == (0, True)
    assert runs("approve", "r1").code == 7
    assert runs("answer", "q1", "Now").code == 0
    assert carry_on(store) == [("Paid 40.", False), ("Now", False)]
    story = '{"amount": 99}\n--- step 1: r1 edited by grace ---\n  {"amount": 40}\n'
    assert story in runs("show").out
    call = json.loads(runs("show", "--json").out)["steps"][0]["calls"][0]
    assert (call["arguments"], call["edited_arguments"]) == ({"amount": 99}, {"amount": 40})


def test_a_mistaken_decision_names_its_cause_and_changes_nothing(store, runs):
    leave(store, [REFUND, QUESTION])
    for command, code, words in [
        (["approve", "r1", "--arguments", "{amount"], 2, "must be JSON"),
        (["approve", "r1", "--arguments", "[" * 100_000], 2, "must be JSON"),
        (["approve", "r1", "--arguments", '{"amount": NaN}'], 2, "NaN"),
        (["approve", "r1", "--arguments", "null"], 2, "JSON object"),
        (["approve", "r1", "--arguments", '{"amount": "all"}'], 2, "do not fit"),
        (["approve", "r1", "--by", ""], 2, "by"),
        (["approve", "q1"], 6, "needs an answer"),
        (["answer", "r1", "Paid"], 6, "needs approval"),
        (["answer", "q9", "Now"], 6, "spectre runs show"),
        (["answer", "q1", "Now", "--data"], 2, "must be JSON"),
        (["answer", "q1", "x" * 2_000_000], 2, "shorten"),
    ]:
        ended = runs(*command)
        assert (ended.code, words in " ".join(ended.err)) == (code, True), ended.err
    assert [row[1] for row in runs("show").rows[-2:]] == ["waiting", "question"]


def test_a_parent_and_its_child_name_each_other(store, cli, runs):
    leave(store, [ToolCall("c1", "summarize")], "Short.", "Done.")
    listed = {row[0]: row[7:] for row in cli("runs", "list").rows}
    assert listed == {"order-18": ["-", "1"], "summary": ["order-18", "0"]}
    assert ["child", "summary"] in runs("show").rows
    assert ["parent", "order-18"] in cli("runs", "show", "summary", "--key", "ada").rows
    found = json.loads(cli("runs", "list", "--json").out)
    family = {run["id"]: (run["parent"], run["children"]) for run in found}
    assert family == {"order-18": (None, ["summary"]), "summary": ("order-18", [])}


@pytest.mark.parametrize(
    ("code", "exit"),
    [("unknown_tool", 2), ("tool_server_unavailable", 4), ("too_deep", 5), ("parent_ended", 7)],
)
def test_an_error_about_tools_has_its_exit_code(code, exit):
    assert exits.for_error(spectre.SpectreError(code, "refused")) == exit
