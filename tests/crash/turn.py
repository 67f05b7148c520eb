"""A turn of three steps: its tools, which note each effect in a file, and its provider's words."""

import json
from pathlib import Path

import trio

import spectre

CALLS = (("look", "pay"), ("refund",), ())
"""The tools that each step calls."""


def toolbox(journal, seconds=0):
    def make(name, **terms):
        def note(run_id):
            with Path(journal).open("a") as file:
                file.write(f"{run_id} {name}\n")

        async def act(context: spectre.ToolContext) -> str:
            note(context.run_id)
            await trio.sleep(seconds)
            return "Done."

        return spectre.tool(act, name=name, **terms)

    return [make("look", idempotent=True), make("pay"), make("refund", approval=True)]


def effects(journal):
    """The Run and the tool of each call that took effect."""
    return [line.split() for line in Path(journal).read_text().splitlines()]


def step_of(body):
    """Which step a Chat Completions request asks for. Each call in it must have its result."""
    messages = body["messages"]
    calls = [[call["id"] for call in one["tool_calls"]] for one in messages if "tool_calls" in one]
    results = [one["tool_call_id"] for one in messages if one["role"] == "tool"]
    assert [id for ids in calls for id in ids] == results
    return len(calls) + 1


def calling(names):
    """The frame that asks for these tools. Each call's id is its tool's name."""
    calls = [
        {"index": n, "id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for n, name in enumerate(names)
    ]
    chunk = {"id": "chat-1", "choices": [{"index": 0, "delta": {"tool_calls": calls}}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()
