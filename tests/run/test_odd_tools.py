"""Whatever one tool does, the record of every call stays true. Plain tools use real threads."""

import asyncio
import concurrent.futures
import subprocess
import sys
import threading
from typing import Annotated

import msgspec
import pytest
import trio
import trio.testing

import spectre
from spectre._request import functions
from spectre._schemas import patterns
from tests.support.fake import DONE, MODEL, Fake, asks, open_lab, raised

pytestmark = pytest.mark.sqlite_only

ANSWER = ["Done.", DONE]


def run_on_a_still_clock(test, **options):
    return trio.run(test, **{**options, "clock": trio.testing.MockClock()})


# Tools get real threads on this clock, and time passes only when the test says so.
still_clock = pytest.mark.trio(run=run_on_a_still_clock)


class Odd(BaseException):
    pass


class Hostile:
    """Looking at it in any way raises."""

    def __init__(self, error):
        self.error = error

    def __str__(self):
        raise self.error

    __repr__ = __iter__ = __str__


def errors():
    return [
        Odd(),
        SystemExit(2),
        GeneratorExit(),
        StopIteration(),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        concurrent.futures.CancelledError(),
        BaseExceptionGroup("", [SystemExit(2)]),
        BaseExceptionGroup("", [KeyboardInterrupt(), ValueError()]),
    ]


async def beside_a_payment(odd):
    """The results of `odd`, and of a call that is still running when `odd` ends."""
    ended, payments = threading.Event(), []

    def first() -> object:
        try:
            return odd()
        finally:
            ended.set()

    def pay() -> str:
        payments.append(ended.wait(60))
        return "paid"

    async with open_lab([asks("first", "pay")], ANSWER, tools=[first, pay]) as lab:
        result = await lab.generate(tools=[first, pay], run_id="r")
        assert (await lab.user.run("r").status()).calls_in_doubt == ()
    own, payment = result.messages[1].content
    assert (payment, payments) == (spectre.ToolResult("c2", "paid"), [True])
    return own


@pytest.mark.parametrize("error", errors(), ids=repr)
async def test_a_plain_tool_that_raises_anything_fails_only_its_own_call(error):
    def odd():
        raise error

    failed = spectre.ToolResult("c1", "The tool failed with an internal error.", is_error=True)
    assert await beside_a_payment(odd) == failed


@pytest.mark.parametrize("error", errors(), ids=repr)
async def test_a_value_that_raises_anything_when_it_is_read_fails_only_its_own_call(error):
    result = await beside_a_payment(lambda: Hostile(error))
    assert result.is_error
    assert result.content[0].text.startswith("The tool ran")


@pytest.mark.parametrize(
    "make",
    [trio.lowlevel.checkpoint, threading.Lock, Odd, lambda: Odd, lambda: 10**5000, lambda: b"\xff"],
    ids=["coroutine", "lock", "exception", "class", "huge number", "bytes"],
)
async def test_a_plain_tool_that_returns_anything_gets_a_result(make):
    assert (await beside_a_payment(make)).content


@pytest.mark.mock_clock
async def test_an_exit_inside_an_async_tools_nursery_fails_only_its_own_call():
    async def parse():
        raise SystemExit(2)

    async def command() -> str:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(parse)

    async with open_lab([asks("command")], ANSWER, tools=[command]) as lab:
        result = await lab.generate(tools=[command])
    assert (result.text, result.messages[1].content[0].is_error) == ("Done.", True)


class Charging(Fake):
    def script_for(self, request):
        return [asks("charge")] if len(request.messages) == 1 else ANSWER


@still_clock
async def test_hung_calls_take_only_their_keys_threads_and_a_call_left_out_is_not_in_doubt(
    monkeypatch,
):
    monkeypatch.setattr(functions, "_THREADS_PER_TOOL", 2)
    monkeypatch.setattr(functions, "_THREADS_PER_KEY", 1)
    released, entered = threading.Event(), []

    @spectre.tool(timeout=1000)
    def charge(context: spectre.ToolContext) -> str:
        entered.append(context.key)
        if context.key == "user":
            released.wait(60)
        return "charged"

    clock = trio.lowlevel.current_clock()
    async with open_lab(fake=Charging(), tools=[charge]) as lab:
        try:
            hung = await lab.start(tools=[charge])
            while not entered:
                await trio.testing.wait_all_tasks_blocked(0.01)
            left_out = await lab.start(tools=[charge])
            other = await lab.runtime.instance("bob").generate("hi", model=MODEL, tools=[charge])
            await trio.testing.wait_all_tasks_blocked()
            clock.jump(1001)
            assert (await raised(hung.result())).code == "tool_in_doubt"
            [refusal] = (await left_out.result()).messages[1].content
        finally:
            released.set()
    assert (other.text, entered) == ("Done.", ["user", "bob"])
    assert refusal.is_error
    assert "was not run" in refusal.content[0].text


@still_clock
@pytest.mark.parametrize("how", ["deadline", "cancel", "close"])
async def test_a_run_stops_while_its_tools_arguments_are_being_checked(how, monkeypatch):
    checking, released = threading.Event(), threading.Event()

    def stuck(*_arguments):
        checking.set()
        return released.wait(60)

    def find(code: Annotated[str, msgspec.Meta(pattern="^a+$")]) -> str:
        return "found"

    clock = trio.lowlevel.current_clock()
    limits = spectre.Limits(max_duration=20)
    try:
        async with open_lab([asks(("find", {"code": "a"}))], tools=[find], limits=limits) as lab:
            monkeypatch.setattr(patterns, "time_left", stuck)
            run = await lab.start(tools=[find])
            await trio.to_thread.run_sync(checking.wait)
            clock.autojump_threshold = 0.01
            if how == "cancel":
                await run.cancel()
            if how != "close":
                code = (await raised(run.result())).code
                assert code == {"deadline": "deadline_exceeded", "cancel": "cancelled"}[how]
        assert trio.current_time() <= (20 if how == "deadline" else 2)
    finally:
        released.set()


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_argument_that_fits_its_pattern_is_not_matched_again_without_a_limit(is_async):
    # Python's `re` would backtrack over this name for years.
    address = Annotated[str, msgspec.Meta(pattern=r"([a-z0-9]+[._-]?)+@[a-z]+\.com")]
    to = f"{'a' * 64} <bob@example.com>"

    def plain(to: address) -> str:
        return to

    async def awaited(to: address) -> str:
        return to

    mail = spectre.tool(awaited if is_async else plain, name="mail")
    async with open_lab([asks(("mail", {"to": to}))], ANSWER, tools=[mail]) as lab:
        result = await lab.generate(tools=[mail])
    assert result.messages[1].content == (spectre.ToolResult("c1", to),)


async def fail_to_clean_up():
    try:
        await trio.sleep_forever()
    finally:
        raise OSError("close failed")


@pytest.mark.mock_clock
async def test_a_tool_whose_clean_up_raises_at_its_timeout_harms_no_other_call():
    @spectre.tool(timeout=1, idempotent=True)
    async def search() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_to_clean_up)

    async def pay() -> str:
        await trio.sleep(5)
        return "paid"

    async with open_lab([asks("search", "pay")], ["Done.", DONE], tools=[search, pay]) as lab:
        result = await lab.generate(tools=[search, pay])
    assert [part.is_error for part in result.messages[1].content] == [True, False]


@pytest.mark.mock_clock
async def test_a_tool_whose_clean_up_raises_at_its_timeout_is_still_in_doubt():
    @spectre.tool(timeout=1)
    async def pay() -> None:
        await fail_to_clean_up()

    async with open_lab([asks("pay")], ["Done.", DONE], tools=[pay]) as lab:
        assert (await lab.failure(tools=[pay])).code == "tool_in_doubt"


def test_a_program_exits_cleanly_while_an_abandoned_check_is_still_matching():
    program = """
import threading, time, pydantic, typing
from spectre._schemas.patterns import Deadline, OutOfTime, matches

slow = pydantic.AfterValidator(lambda text: matches("^(a|a)+$", text))
read = pydantic.TypeAdapter(typing.Annotated[str, slow]).validate_python

def check():
    try:
        with Deadline(60).applied():
            read("a" * 99 + "!")
    except OutOfTime:
        pass

threading.Thread(target=check, daemon=True).start()
time.sleep(0.3)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
