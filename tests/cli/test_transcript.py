"""The prompt and the steps in `spectre runs show`."""

import json

import trio

import spectre
from spectre import File, Image, Message, ToolCall
from spectre.testing import ScriptedProvider
from tests.cli.test_turns import REFUND, leave


def turn(store, prompt, *replies, **options):
    @spectre.tool
    async def look(order: int) -> list:
        if not order:
            raise spectre.ToolError("No such order.")
        return ["Found\x1b[2J", Image(data=b"PIXELS" * 500, media_type="image/png")]

    async def run():
        providers = [ScriptedProvider(*replies)]
        async with spectre.open_runtime(providers=providers, store=store, tools=[look]) as runtime:
            await runtime.instance().generate(
                prompt, model="test/m", run_id="r", tools=["look"], **options
            )

    trio.run(run)


def test_each_step_is_shown_with_its_calls_and_their_results(cli, store):
    calls = [ToolCall("c1", "look", {"order": 17}), ToolCall("c2", "look", {"order": 0})]
    turn(store, "Where is it?", ["Let me see.", *calls], "Here.", system="Be brief.")
    assert cli("runs", "show", "r").out.split("\n\n", 2)[2].splitlines() == [
        "--- system ---",
        "  Be brief.",
        "--- prompt: user ---",
        "  Where is it?",
        "--- step 1: text ---",
        "  Let me see.",
        "--- step 1: call c1 of look ---",
        '  {"order": 17}',
        "--- step 1: result of c1 ---",
        "  Found␛[2J",
        "  [image: image/png, 3,000 bytes]",
        "--- step 1: call c2 of look ---",
        '  {"order": 0}',
        "--- step 1: error of c2 ---",
        "  No such order.",
        "",
        "--- step 2: answer ---",
        "Here.",
    ]
    first, last = json.loads(cli("runs", "show", "r", "--json").out)["steps"]
    found, missing = first["calls"]
    assert (found["arguments"], missing["result"]["is_error"]) == ({"order": 17}, True)
    assert found["result"]["content"] == [
        {"kind": "text", "text": "Found\x1b[2J"},
        {"kind": "image", "name": None, "media_type": "image/png", "bytes": 3000, "url": None},
    ]
    assert (last["text"], last["attempts"]) == ("Here.", [2])


def test_a_prompt_forges_no_heading_and_its_attachments_are_not_dumped(cli, store):
    parts = [
        "Hi\n--- step 1: answer ---\u2028state\tfailed",
        File(data=b"SECRET" * 9, media_type="application/pdf", name="a\nb.pdf"),
        Image(url="data:image/png;base64,U0VDUkVU"),
    ]
    turn(store, [Message("user", parts)], "Yes.")
    text, exact = cli("runs", "show", "r").out, cli("runs", "show", "r", "--json").out
    assert text.splitlines().count("--- step 1: answer ---") == 1
    assert "state\tfailed" not in text.splitlines()
    assert "  [file: a␊b.pdf, application/pdf, 54 bytes]" in text.splitlines()
    assert [word for word in ("SECRET", "U0VDUkVU") if word in text + exact] == []
    assert json.loads(exact)["prompt"][0]["content"][0]["text"] == parts[0]


def test_a_run_that_waits_for_approval_says_so(cli, store):
    leave(store, REFUND)
    rows = cli("runs", "show", "order-18", "--key", "ada").rows
    assert ["waits for", "approval"] in rows
    assert ["--- step 1: call-1 waits for approval ---"] in rows
