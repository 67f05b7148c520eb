"""What each kind of turn calls, and the tools that reach beyond their own Run."""

import contextlib

import trio

import spectre
from tests.crash import turn
from tests.mcp import effects_server

STEPS = {
    "turn": turn.CALLS,
    "family": (("consult",), ("delegate",), ()),
    "question": (("look", "ask"), ("look_again",), ()),
    "remote": (("bank_pay",), ()),
}
"""The tools that each step calls. Each call's id is its tool's name."""
IDEMPOTENT = ("look", "look_again", "consult")
ASK = spectre.Tool("ask", "Ask the user.", {"type": "object"}, waits=True)


def calls_of(script):
    return [name for names in STEPS.get(script, ()) for name in names]


def offer(script):
    """A call's `tools=`."""
    return [{"ask": ASK, "bank_pay": "bank"}.get(name, name) for name in calls_of(script)]


def toolbox(folder, seconds, generate, leave_behind):
    """`generate(key, prompt)` calls a model, and `leave_behind` starts a task that outlives a call.

    Only `delegate` leaves one, which goes on making children while its Run ends, and afterwards.
    """

    def note(context):
        with (folder / "journal").open("a") as file:
            file.write(f"{context.run_id} {context.call_id}\n")

    async def child(context, number):
        with contextlib.suppress(spectre.SpectreError):
            await generate(context.key, f"{context.run_id} child {number}")

    async def straggle(context):
        for number in (3, 4, 5):
            await trio.sleep(seconds)
            await child(context, number)

    @spectre.tool(idempotent=True)
    async def consult(context: spectre.ToolContext) -> str:
        note(context)
        async with trio.open_nursery() as nursery:
            for number in (0, 1):
                nursery.start_soon(child, context, number)
        return "Done."

    async def delegate(context: spectre.ToolContext) -> str:
        note(context)
        await child(context, 2)
        leave_behind(straggle, context)
        return "Done."

    @spectre.tool(idempotent=True)
    async def look_again(context: spectre.ToolContext) -> str:
        note(context)
        return "Done."

    bank = spectre.mcp.Server("bank", command=effects_server.command(folder), only=["pay"])
    return [*turn.toolbox(folder / "journal", seconds), consult, delegate, look_again, bank]


def effects(folder):
    """The Run and the tool of each call that took effect. A payment's amount names its Run."""
    payments = effects_server.records(folder, "effect")
    paid = [(f"run-{payment['amount']}", "bank_pay") for payment in payments]
    return [*turn.effects(folder / "journal"), *paid]
