"""A Run of any size ends, and its requests, steers and readers stay within their bounds."""

import copy
import pickle

import attrs
import pytest
import trio

import spectre
from spectre._store import entries
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, Fake, asks, collect, open_lab, raised, settle, usage

pytestmark = pytest.mark.mock_clock

PAGE = 300_000
ANSWER = ["Done.", usage(20, 3), DONE]


async def fetch() -> str:
    return "x" * PAGE


def fetches(count):
    return [usage(10, 2), asks(*["fetch"] * count)]


def bytes_read_by(worker):
    """A list that gets the size of each of this worker's reads."""
    sizes, read = [], worker.link.read

    def measured(queries):
        now, results = read(queries)
        values = (value for rows in results for row in rows for value in row)
        sizes.append(sum(len(value) for value in values if isinstance(value, bytes)))
        return now, results

    worker.link.read = measured
    return sizes


async def test_an_ending_does_not_store_the_turn_again():
    async with open_cluster(Fake(fetches(6), ANSWER), tools=[fetch]) as cluster:
        result = await (await cluster.worker()).generate(tools=[fetch], run_id="r")
        [(ending_bytes,)] = cluster.query("SELECT length(ending) FROM epochs")
        elsewhere = await (await cluster.worker()).user.run("r").result()
    assert ending_bytes < 10_000
    assert elsewhere.messages == result.messages
    assert len(result.messages[1].content) == 6


async def test_a_follower_reads_a_stored_turn_a_page_at_a_time():
    async with open_cluster(Fake(fetches(6), ANSWER), tools=[fetch]) as cluster:
        await (await cluster.worker()).generate(tools=[fetch], run_id="r")
        sizes = bytes_read_by(reader := await cluster.worker())
        async with reader.user.run("r").follow() as events:
            await anext(iterator := aiter(events))
            assert PAGE < sum(sizes) < 2 * PAGE
            rest = await collect(iterator)
    assert [event.kind for event in rest].count("tool_returned") == 6
    assert max(sizes) < 2 * PAGE


async def test_a_large_turn_is_decided_without_its_results_and_adopted_in_pages():
    @spectre.tool(approval=True)
    async def send() -> str:
        return "sent"

    fake, tools = Fake([usage(10, 2), asks(*["fetch"] * 6, "send")], ANSWER), [fetch, send]
    async with open_cluster(fake, tools=tools) as cluster:
        await (owner := await cluster.worker()).start(tools=tools, run_id="r")
        await settle()
        await owner.close()
        deciding = bytes_read_by(operator := await cluster.worker(providers=[], tools=[]))
        adopting = bytes_read_by(heir := await cluster.worker())
        await operator.user.run("r").approve("c7")
        assert (await heir.user.run("r").result()).text == "Done."
    assert sum(deciding) < 10_000
    assert max(adopting) < 2 * PAGE < sum(adopting)


async def test_a_later_step_that_is_over_max_request_bytes_is_not_sent():
    limits = spectre.Limits(max_request_bytes=PAGE * 3 // 2)
    async with open_lab(fetches(1), tools=[fetch], limits=limits) as lab:
        error = await lab.failure(tools=[fetch], run_id="r")
        status = await lab.user.run("r").status()
    assert (error.code, status.state, len(lab.fake.calls)) == ("request_too_large", "failed", 2)
    assert (status.usage.total_tokens, len(error.messages)) == (24, 4)


@pytest.mark.parametrize(
    ("longest", "limits"),
    [(1_000_000, spectre.Limits()), (5_000, spectre.Limits(max_request_bytes=10_000))],
)
async def test_a_steer_that_is_too_large_leaves_the_original_running(longest, limits):
    async with open_lab(["a", HANG], ANSWER, limits=limits) as lab:
        run = await lab.start()
        await settle()
        too_long = longest + 1 if longest == 1_000_000 else 2 * longest
        assert (await raised(run.steer("x" * too_long))).code == "request_too_large"
        assert ((await run.status()).state, lab.fake.connections) == ("running", 1)
        assert await run.steer("x" * longest) == 2
        assert (await run.result()).text == "Done."


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_long_request_that_was_stored_in_part_can_be_started_again(elsewhere):
    history = [{"role": ("user", "assistant")[n % 2], "content": f"{n:2000}"} for n in range(601)]
    async with open_cluster(fake := Fake(ANSWER)) as cluster:
        first = await cluster.worker()
        first.link.after_write = lambda: setattr(first.link, "down", True)
        assert (await raised(first.start(history, run_id="r"))).code == "store_unavailable"
        first.link.after_write, first.link.down = lambda: None, elsewhere
        second = await cluster.worker() if elsewhere else first
        assert (await (await second.start(history, run_id="r")).result()).text == "Done."
    assert [len(call.request.messages) for call in fake.calls] == [601]


@pytest.mark.parametrize("where", ["tools", "output_schema", "history"])
async def test_a_request_that_refers_to_itself_is_refused(where):
    tree = {"type": "object"}
    tree["properties"] = {"child": tree}
    async with open_lab(ANSWER) as lab:
        if where == "history":
            call = spectre.Message("assistant", [spectre.ToolCall("c1", "walk", tree)])
            result = spectre.Message("tool", [spectre.ToolResult("c1", "ok")])
            error = await lab.failure([spectre.Message("user", "hi"), call, result])
        elif where == "tools":
            error = await lab.failure(tools=[spectre.Tool("walk", "Walks.", tree)])
        else:
            error = await lab.failure(output_schema=tree)
    assert (error.code, lab.fake.calls) == ("invalid_request", [])


@pytest.mark.parametrize(
    "copied",
    [attrs.evolve, copy.copy, copy.deepcopy, lambda limits: pickle.loads(pickle.dumps(limits))],
    ids=["evolve", "copy", "deepcopy", "pickle"],
)
async def test_a_copy_of_a_calls_limits_names_only_what_the_original_did(copied):
    limits, runtimes = copied(spectre.Limits(stall_timeout=5)), spectre.Limits(max_reply_bytes=100)
    async with open_lab(["x" * 500, DONE], ["a", HANG], limits=runtimes) as lab:
        assert (await lab.failure(limits=limits)).code == "provider_response_too_large"
        assert (await lab.failure(limits=limits)).code == "provider_stall_timeout"
        assert trio.current_time() < 6


async def test_a_limit_that_is_set_to_another_limits_default_counts_as_named():
    limits = spectre.Limits(stall_timeout=spectre.Limits().attach_timeout)
    async with open_lab(["a", HANG]) as lab:
        assert "for 30 s" in (await lab.failure(limits=limits)).message


async def test_a_steer_that_is_too_large_is_refused_between_steps_too():
    async def slow() -> str:
        await trio.sleep(5)
        return "ok"

    limits = spectre.Limits(max_request_bytes=10_000)
    async with open_lab([asks("slow")], ANSWER, tools=[slow], limits=limits) as lab:
        run = await lab.start(tools=[slow])
        await settle()
        assert (await raised(run.steer("x" * 20_000))).code == "request_too_large"
        assert (await run.result()).text == "Done."


async def test_reading_a_run_does_not_read_its_past_steers():
    async with open_cluster(Fake(["a", HANG])) as cluster:
        run = await (await cluster.worker()).start(run_id="r")
        for _ in range(3):
            await settle()
            await run.steer("x" * 200_000)
        sizes = bytes_read_by(reader := await cluster.worker())
        await reader.user.run("r").status()
        assert sum(sizes) < 100_000
        await run.cancel()


async def test_a_short_timeout_is_no_bar_to_a_stored_result_that_is_slow_to_read(monkeypatch):
    read = entries.read

    async def slowly(*arguments):
        await trio.sleep(5)
        return await read(*arguments)

    async with open_cluster(Fake(fetches(1), ANSWER), tools=[fetch]) as cluster:
        await (worker := await cluster.worker()).generate(tools=[fetch], run_id="r")
        monkeypatch.setattr(entries, "read", slowly)
        assert (await worker.user.run("r").result(timeout=1)).text == "Done."
