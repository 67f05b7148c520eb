"""A browser is told that its Run is queued, wherever and whenever it connects."""

import pytest

import spectre
from spectre.testing import ScriptedProvider, Stall
from spectre.web import EventStream, UIMessageStream
from tests.web.asgi import get, visit

ONE_AT_A_TIME = spectre.Rate(concurrent=1)
QUEUED = ("queued", {"epoch": 1, "step": 1, "waits_for": "rate"})


async def lookup() -> str:
    return "Found"


def waits(seen):
    said = [chunk.get("messageMetadata", {}) for chunk in seen.chunks]
    return [metadata["waits_for"] for metadata in said if "waits_for" in metadata]


async def test_another_worker_tells_each_connection_until_the_turn_comes(tmp_path):
    script = ScriptedProvider(Stall(), "Hello", rate=ONE_AT_A_TIME)
    options = {"providers": [script], "store": tmp_path / "runs.db"}
    async with spectre.open_runtime(**options) as owner, spectre.open_runtime(**options) as other:
        busy = await owner.instance().start("Hi", model="test/m")
        await owner.instance().start("Hi", model="test/m", run_id="ours")
        run = other.instance().run("ours")
        async with visit(EventStream(run)) as first:
            await first.until(b"queued")
        async with (
            visit(EventStream(run), first.cursor) as second,
            visit(UIMessageStream(run)) as message,
        ):
            await second.until(b"queued")
            await message.until(b"waits_for")
            await busy.cancel()
            await second.returned.wait()
            await message.returned.wait()
        late = await get(EventStream(run), first.cursor)
    assert first.events == second.events[:1] == [QUEUED]
    assert second.events[1:] == late.events
    assert [name for name, _ in late.events] == ["delta", "result"]
    assert waits(message) == ["rate", None]


@pytest.mark.mock_clock
async def test_a_later_step_is_queued_too():
    call = spectre.ToolCall("c1", "lookup")
    script = ScriptedProvider(call, "Done", rate=spectre.Rate(requests=1, per=40))
    async with spectre.open_runtime(providers=[script], tools=[lookup]) as runtime:
        run = await runtime.instance().start("Hi", model="test/m", tools=[lookup])
        async with visit(UIMessageStream(run)) as message:
            seen = await get(EventStream(run))
            await message.returned.wait()
    assert [(name, data["step"]) for name, data in seen.events] == [
        *[("tool_called", 1), ("tool_returned", 1)],
        *[("queued", 2), ("delta", 2), ("result", 2)],
    ]
    assert b"\n\n:\n\n" in seen.body  # The heartbeat goes on meanwhile.
    assert waits(message) == ["rate", None]


@pytest.mark.mock_clock
async def test_a_run_that_waits_too_long_says_so_and_is_no_longer_shown_as_queued():
    script = ScriptedProvider(Stall(), rate=ONE_AT_A_TIME)
    limits = spectre.Limits(queue_timeout=5)
    async with spectre.open_runtime(providers=[script], limits=limits) as runtime:
        await runtime.instance().start("Hi", model="test/m")
        run = await runtime.instance().start("Hi", model="test/m")
        async with visit(UIMessageStream(run)) as message:
            seen = await get(EventStream(run))
            await message.returned.wait()
    error = {
        "code": "queue_timeout",
        "message": "The model was busy for too long: ask again later.",
    }
    assert seen.events == [QUEUED, ("failed", {"epoch": 1, "step": 1, "error": error})]
    assert waits(message) == ["rate", None]
    assert message.chunks[-1] == {"type": "error", "errorText": error["message"]}
