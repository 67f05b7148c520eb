"""Turns with tools, reasoning and second tries, in both formats."""

import contextlib

import spectre
from spectre import Reasoning, ToolCall
from spectre.testing import Cut, ScriptedProvider, Stall
from spectre.web import EventStream
from tests.web.asgi import get, parse, visit
from tests.web.test_responses import on_both_loops

LOOKUP = ToolCall("c1", "lookup", {"order": 7})
REFUND = ToolCall("c2", "refund", {"order": 7})
AGAIN = spectre.Retry(interrupted=True)


async def lookup(order: int) -> str:
    if order != 7:
        raise spectre.ToolError("PRIVATE: no such order")
    return "PRIVATE: shipped"


@spectre.tool(approval=True)
async def refund(order: int) -> str:
    return "PRIVATE: refunded"


@contextlib.asynccontextmanager
async def turn(face, *replies, **options):
    tools = [lookup, refund]
    async with face.open_runtime(providers=[ScriptedProvider(*replies)], tools=tools) as runtime:
        yield await runtime.instance().start("Hi", model="test/m", tools=tools, **options)


def described(call):
    return {"id": call.id, "name": call.name, "arguments": call.arguments}


@on_both_loops
async def test_events_carry_each_step_and_stay_open_for_an_approval(face):
    async with (
        turn(face, ["Looking.", LOOKUP], [REFUND], "Done.") as run,
        visit(EventStream(run)) as seen,
    ):
        await seen.until(b"approval_needed")
        await run.deny("c2")
        await seen.returned.wait()
    assert seen.events == [
        ("delta", {"epoch": 1, "text": "Looking."}),
        ("tool_called", {"epoch": 1, "step": 1, "call": described(LOOKUP)}),
        ("tool_returned", {"epoch": 1, "step": 1, "call_id": "c1", "is_error": False}),
        ("tool_called", {"epoch": 1, "step": 2, "call": described(REFUND)}),
        ("approval_needed", {"epoch": 1, "step": 2, "call": described(REFUND)}),
        ("tool_returned", {"epoch": 1, "step": 2, "call_id": "c2", "is_error": True}),
        ("delta", {"epoch": 1, "step": 3, "text": "Done."}),
        ("result", {"epoch": 1, "step": 3, "text": "Done.", "finish": "stop", "tool_calls": []}),
    ]


@on_both_loops
async def test_each_id_of_a_turn_resumes_with_no_gap_or_repeat(face):
    replies = [Reasoning(text="Hm"), "Looking.", LOOKUP], [Reasoning(text="So"), "Done."]
    async with turn(face, *replies) as run:
        await run.result()
        response = EventStream(run, reasoning=True, show_tool_results=True)
        whole = await get(response)
        for done, event in enumerate(parse(whole.body), 1):
            assert (await get(response, event.id)).events == whole.events[done:]
    assert [(name, data.get("step"), data.get("text")) for name, data in whole.events] == [
        ("reasoning", None, "Hm"),
        ("delta", None, "Looking."),
        ("tool_called", 1, None),
        ("tool_returned", 1, "PRIVATE: shipped"),
        ("reasoning", 2, "So"),
        ("delta", 2, "Done."),
        ("result", 2, "Done."),
    ]


async def test_a_reset_names_its_step_and_the_cause_of_a_second_try():
    replies = [LOOKUP], ["Old", Stall()], ["Ne", Stall(0.2), Cut()], "New"
    async with turn(spectre, *replies, retry=AGAIN) as run, visit(EventStream(run)) as seen:
        await seen.until(b"Old")
        await run.steer("Again")
        await seen.returned.wait()
    assert [data for name, data in seen.events if name == "reset"] == [
        {"epoch": 2, "step": 2},
        {"epoch": 3, "step": 2, "cause": "provider_cut"},
    ]
