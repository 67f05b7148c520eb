import pytest
import trio

import spectre
from spectre.adapter import ProviderCompleted
from tests.support.fake import DONE, kinds, open_lab, raised, settle, text_of, usage

pytestmark = pytest.mark.mock_clock

THOUGHTFUL = ["<thi", "nk>secret</th", "ink>\nHello", " there", DONE]


class Drop:
    def sanitize(self, text, *, letter="e"):
        return text.replace(letter, "")


class DropAsItComes(Drop):
    def init_stream(self, *, letter="e"):
        return letter

    def sanitize_chunk(self, letter, text):
        return text.replace(letter, "")

    def finish_stream(self, letter):
        return ""


class Broken(DropAsItComes):
    def sanitize_chunk(self, letter, text):
        raise ValueError


async def test_hidden_blocks_reach_neither_lane_unless_the_sanitizer_is_off():
    async with open_lab(THOUGHTFUL) as lab:
        events, raw = await lab.events(), await lab.events(sanitizer=False)
    assert text_of(events) == events[-1].result.text == "Hello there"
    assert text_of(raw) == raw[-1].result.text == "<think>secret</think>\nHello there"
    assert raw[0].content_class == "unsanitized"


async def test_a_cut_inside_a_hidden_block_leaks_nothing():
    cut_short = ProviderCompleted(spectre.Finish.LENGTH)
    async with open_lab(["Hi\n<think>secret"], ["Hi\n<think>secret", cut_short]) as lab:
        assert (await lab.failure()).partial_text == "Hi\n"
        assert (await lab.failure()).partial_text == "Hi\n"


async def test_an_extension_is_chosen_by_name_with_options():
    async with open_lab(THOUGHTFUL, extensions={"drop": DropAsItComes()}) as lab:
        events = await lab.events(extensions={"drop": {"letter": "l"}})
    assert text_of(events) == events[-1].result.text == "Heo there"


async def test_a_terminal_only_extension_can_be_awaited_but_not_enumerated():
    async with open_lab(THOUGHTFUL, extensions={"drop": Drop()}) as lab:
        assert (await raised(lab.events(extensions="drop"))).code == "invalid_sanitizer"
        assert lab.fake.calls == []
        assert (await lab.generate(extensions="drop")).text == "Hllo thr"


async def test_an_incremental_failure_ends_the_attempt():
    async with open_lab(THOUGHTFUL, extensions={"broken": Broken()}) as lab:
        events = await lab.events(extensions="broken")
    assert (kinds(events), events[-1].error.code) == (["failed"], "sanitizer_failed")


@pytest.mark.parametrize(
    ("option", "code"), [("extensions", "unknown_extension"), ("guard", "unknown_guard")]
)
async def test_an_unregistered_name_is_refused_before_anything_is_sent(option, code):
    async with open_lab(THOUGHTFUL) as lab:
        assert (await raised(lab.stream(**{option: "os.system"}))).code == code


async def test_a_guard_sees_the_whole_result_between_the_milestones():
    seen = []

    async def guard(result, *, level):
        seen.append((result.text, level, (await lab.user.run("r").status()).state))

    async with open_lab(THOUGHTFUL, guards={"g": guard}) as lab:
        result = await lab.generate(guard={"g": {"level": 2}}, run_id="r")
    assert seen == [(result.text, 2, "running")]


async def never(result):
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("guard", "code"),
    [
        (lambda result: False, "guard_rejected"),
        (lambda result: "a rewritten text", "guard_rejected"),
        (lambda result: 1 / 0, "guard_failed"),
        (never, "commit_timeout"),
        (lambda result: trio.lowlevel.current_clock().jump(61), "commit_timeout"),
    ],
)
async def test_an_answer_that_is_not_approved_fails_with_its_cost(guard, code):
    async with open_lab(["a", [usage(3, 1), DONE]], guards={"g": guard}) as lab:
        events = await lab.events(guard="g")
    assert kinds(events)[-2:] == ["inference_completed", "failed"]
    assert events[-1].error.code == code
    assert events[-1].usage == spectre.Usage(input_tokens=3, output_tokens=1)


async def test_a_guard_cannot_rewrite_tool_arguments():
    call = spectre.ToolCall("c", "pay", {"sum": 1})
    guards = {"g": lambda result: result.tool_calls[0].arguments.update(sum=2)}
    async with open_lab([ProviderCompleted("tool_calls", (call,))], guards=guards) as lab:
        assert (await lab.generate(guard="g")).tool_calls[0].arguments == {"sum": 1}


async def test_a_cancel_after_the_first_milestone_does_nothing():
    async def slow(result):
        await trio.sleep(5)

    async with open_lab(["a", DONE], guards={"g": slow}) as lab:
        run = await lab.start(guard="g")
        await settle()
        await run.cancel()
        assert (await raised(run.steer("more"))).code == "run_finished"
        assert (await run.result()).text == "a"


SCHEMA = {"type": "object", "properties": {"n": {"type": "string"}}, "required": ["n"]}


async def test_structured_output_loses_only_a_leading_block():
    async with open_lab(['<think>x</think>{"n": "<think>y</think>"}', DONE]) as lab:
        assert (await lab.generate(output_schema=SCHEMA)).text == '{"n": "<think>y</think>"}'


@pytest.mark.parametrize("reply", ['{"n": 1}', '{"n": "a"', "", "NaN", "[" * 60_000])
async def test_structured_output_is_validated_before_the_commit(reply):
    async with open_lab([reply, DONE]) as lab:
        events = await lab.events(output_schema=SCHEMA)
    assert (events[-1].kind, events[-1].error.code) == ("failed", "invalid_output")
