import ast
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest
import trio
import trio.testing

import spectre
from spectre import Finish, Limits, Reasoning, Retry, SpectreError, ToolCall, Usage, testing
from spectre._catalog.presets import PRESETS
from spectre.testing import Cut, Refusal, ScriptedProvider, Stall
from spectre_adapters.http._errors import status_error

pytestmark = pytest.mark.mock_clock


async def generate(provider, prompt="Hi", **options):
    async with spectre.open_runtime(providers=[provider]) as runtime:
        return await runtime.instance().generate(prompt, model=f"{provider.name}/m", **options)


async def failure(provider, **options):
    with pytest.raises(SpectreError) as caught:
        await generate(provider, **options)
    return caught.value


def test_the_examples_in_the_manual_pass():
    page = (Path(__file__).parent.parent / "docs/testing.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    examples = [example for name, example in names.items() if name.startswith("test_")]
    assert len(examples) == 4
    for example in examples:
        clocks = [trio.testing.MockClock(autojump_threshold=0)] * example.__code__.co_argcount
        trio.run(example, *clocks, clock=clocks[0] if clocks else None)


async def test_replies_are_played_in_order_until_the_script_runs_out():
    provider = ScriptedProvider("One", [])
    assert (await generate(provider, "a", system="Be brief.", seed=3)).text == "One"
    assert (await generate(provider, "b")).text == ""
    error = await failure(provider)
    assert (error.code, error.attempts[0].dispatch) == ("invalid_provider", "not_sent")
    assert "run out, with no reply for request 3" in error.message
    first, second, _ = provider.requests
    assert (first.model, first.system, first.seed) == ("m", "Be brief.", 3)
    assert second.messages[0].text == "b"


async def test_a_stream_that_nobody_reads_takes_no_reply():
    provider = ScriptedProvider("One")
    async with spectre.open_runtime(providers=[provider]) as runtime:
        stream = await runtime.instance().stream("Hi", model="test/m")
        await stream.aclose()
    assert provider.requests == []


async def test_reasoning_and_tool_calls_reach_the_result_and_the_next_turn():
    call = ToolCall("1", "look", {"at": "é"})
    provider = ScriptedProvider([Reasoning(text="Hm."), "Looking.", call], ["Seen", Finish.LENGTH])
    first = await generate(provider, tools=[spectre.Tool("look")])
    assert (first.reasoning, first.text, first.tool_calls) == ("Hm.", "Looking.", (call,))
    assert first.finish is Finish.TOOL_CALLS
    answer = spectre.Message("tool", spectre.ToolResult("1", "a cat"))
    second = await generate(
        provider, [spectre.Message("user", "Hi"), first.message, answer], max_output_tokens=1
    )
    assert (second.text, second.finish) == ("Seen", Finish.LENGTH)
    assert provider.requests[1].messages[1] == first.message


async def test_a_script_plays_a_turn_with_parallel_calls_and_an_approval():
    @spectre.tool(approval=True)
    async def double(n: int) -> int:
        return 2 * n

    calls = [ToolCall(f"c{n}", "double", {"n": n}) for n in (1, 2)]
    provider = ScriptedProvider(["Asking.", *calls], "Done.")
    async with spectre.open_runtime(providers=[provider], tools=[double]) as runtime:
        run = await runtime.instance().start("Hi", model="test/m", tools=[double])
        async with run.follow() as events:
            async for event in events:
                if event.kind == "approval_needed":
                    await (run.approve if event.call == calls[0] else run.deny)(event.call.id)
        result = await run.result()
    asked, answered, done = result.messages
    assert (asked.text, done.text) == ("Asking.", "Done.")
    assert (answered.content[0], answered.content[1].is_error) == (
        spectre.ToolResult("c1", "2"),
        True,
    )
    assert provider.requests[1].messages[1:] == (asked, answered)


@pytest.mark.parametrize("cost", [None, Decimal("0.5")])
async def test_scripted_usage_is_the_bill_wherever_it_stands(cost):
    usage = Usage(input_tokens=5, output_tokens=1, cost=cost)
    assert (await generate(ScriptedProvider([usage, "Some more words"]))).usage == usage


async def test_a_long_text_is_split_to_fit_the_limits():
    result = await generate(ScriptedProvider("é🙂" * 50), limits=Limits(max_delta_bytes=7))
    assert (result.text, result.usage.quality) == ("é🙂" * 50, "estimated")


async def test_a_stall_parts_deltas_by_its_seconds():
    async with spectre.open_runtime(providers=[ScriptedProvider(["A", Stall(9), "B"])]) as runtime:
        began = trio.current_time()
        async with await runtime.instance().stream("Hi", model="test/m") as stream:
            seen = [(text, trio.current_time() - began) async for text in stream.text()]
    assert seen == [("A", 0), ("B", 9)]


async def test_an_endless_stall_lasts_until_the_timeout():
    began = trio.current_time()
    error = await failure(ScriptedProvider(["A", Stall()]), limits=Limits(stall_timeout=7))
    assert (error.partial_text, trio.current_time() - began) == ("A", 7)


@pytest.mark.parametrize(
    ("reply", "code", "dispatch"),
    [
        (Cut(), "provider_truncated", "unknown"),
        (["A", Cut()], "provider_truncated", "answered"),
        ([ToolCall("1", "look"), Cut()], "provider_truncated", "answered"),
        (Refusal(400), "provider_rejected", "refused"),
        ([Stall(1), Refusal(502)], "provider_unavailable", "unknown"),
        (["A", Refusal(529)], "provider_unavailable", "answered"),
    ],
)
async def test_a_fault_has_the_dispatch_of_a_real_one(reply, code, dispatch):
    error = await failure(ScriptedProvider(reply))
    [attempt] = error.attempts
    assert (error.code, attempt.dispatch, attempt.held) == (code, dispatch, dispatch == "unknown")


async def test_retries_take_replies_and_honour_retry_after():
    provider = ScriptedProvider(Refusal(429, retry_after=30), Refusal(504, retry_after=5), "Yes")
    began = trio.current_time()
    assert (await generate(provider, retry=Retry(unknown=True))).text == "Yes"
    assert trio.current_time() - began == 35


def test_every_status_means_what_it_does_over_http():
    for status in range(400, 600):
        ours, real = testing._error(Refusal(status)), status_error(status, {}, b"")
        for field in ("code", "dispatch", "retryable", "status"):
            assert getattr(ours, field) == getattr(real, field), status


async def test_a_script_can_stand_in_for_any_preset_without_its_key():
    for name in PRESETS:
        assert (await generate(ScriptedProvider("Yes", name=name))).text == "Yes"


def test_threads_share_a_script_and_each_reply_is_played_once():
    replies = [str(number) for number in range(12)]
    provider = ScriptedProvider(*replies)
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda _: trio.run(generate, provider).text, replies)
    assert sorted(texts, key=int) == replies


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: ScriptedProvider("A", 3), "reply 2 holds int"),
        (lambda: ScriptedProvider(["A", Cut]), "the class Cut"),
        (lambda: ScriptedProvider([Refusal(429), "A"]), "the next reply"),
        (lambda: ScriptedProvider([Stall(), "A"]), "the next reply"),
        (lambda: Refusal(200), "400 to 599"),
        (lambda: Refusal(429, retry_after="1"), "seconds"),
        (lambda: Stall(float("nan")), "seconds"),
    ],
)
def test_a_bad_script_is_refused_where_it_is_written(build, words):
    with pytest.raises(SpectreError, match=words):
        build()


def test_only_public_modules_are_imported():
    tree = ast.parse(Path(testing.__file__).read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if "spectre" in name} == {"spectre", "spectre.adapter"}
