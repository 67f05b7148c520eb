"""Each guarantee in the README, with no option set. Only a crash needs a store."""

import contextlib
import itertools
import re

import httpx
import pytest
import trio

import spectre
from spectre.testing import Cut, Refusal, ScriptedProvider, Stall
from tests.docs.manual import ROOT
from tests.support.chat import END, frame
from tests.support.cluster import open_cluster
from tests.support.fake import Fake, raised

pytestmark = pytest.mark.mock_clock

MODEL = "openai/gpt-4o"
TESTED = set()


def guarantee(words):
    TESTED.add(words)
    return lambda test: test


def test_every_guarantee_has_a_test():
    section = (ROOT / "README.md").read_text().partition("## What it guarantees")[2]
    promised = re.findall(r"^- \*\*(.+?)[.,]\*\*", section.partition("\n## ")[0], re.MULTILINE)
    assert set(promised) == TESTED


class Body(httpx.AsyncByteStream):
    """A reply's pieces, of which a number is a silence of that many seconds."""

    def __init__(self, pieces):
        self._pieces, self.sent, self.is_closed = iter(pieces), 0, False

    def __aiter__(self):
        return self

    async def __anext__(self):
        for piece in self._pieces:
            await trio.sleep(0 if isinstance(piece, bytes) else piece)
            if isinstance(piece, bytes):
                self.sent += len(piece)
                return piece
        raise StopAsyncIteration

    async def aclose(self):
        self.is_closed = True


@contextlib.asynccontextmanager
async def openai_answering(pieces, status=200):
    """An Instance, and the body of each reply that its calls have got."""
    bodies = []

    def reply(request):
        bodies.append(Body(pieces))
        return httpx.Response(status, stream=bodies[-1])

    provider = spectre.Provider("openai", api_key="made-up")
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(reply)) as client,
        spectre.open_runtime(providers=[provider], http_client=client) as runtime,
    ):
        yield runtime.instance(), bodies


async def read(user):
    async with await user.stream("Hello", model=MODEL) as stream:
        return "".join([text async for text in stream.text()]), await stream.result()


@guarantee("An answer that is cut off is a failure")
@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ([], "provider_truncated"),
        ([frame(finish="length"), END], "incomplete_output"),
        ([frame(finish="content_filter"), END], "incomplete_output"),
    ],
)
async def test_a_cut_answer_fails_with_its_text_and_usage(ending, code):
    async with openai_answering([frame("Once upon"), *ending]) as (user, _):
        error = await raised(read(user))
    assert (error.code, error.partial_text) == (code, "Once upon")
    assert error.usage.output_tokens > 0


@guarantee("A stalled provider times out")
@pytest.mark.parametrize("sign_of_life", [b": ping\n\n", frame()])
@pytest.mark.parametrize(
    ("start", "code"), [([], "provider_open_timeout"), ([frame("Once")], "provider_stall_timeout")]
)
async def test_keep_alives_do_not_keep_a_stalled_call_going(start, code, sign_of_life):
    pieces = itertools.chain(start, itertools.cycle([10, sign_of_life]))
    async with openai_answering(pieces) as (user, bodies):
        assert (await raised(read(user))).code == code
        assert [body.is_closed for body in bodies] == [True]


@guarantee("The text is the model's")
async def test_only_reasoning_is_taken_out_of_the_text():
    text = "<intent>refund</intent>\n    Write <think> or </reply> here. \n"
    pieces = [*map(frame, f"<think>Hm.</think>\n{text}"), frame(finish="stop"), END]
    async with openai_answering(pieces) as (user, _):
        streamed, result = await read(user)
    assert (streamed, result.text, result.reasoning) == (text, text, "Hm.")


@guarantee("No request is sent twice by accident")
@pytest.mark.parametrize(
    ("status", "pieces"), [(502, []), (200, []), (200, [frame("Once")]), (200, [10_000])]
)
async def test_a_request_that_may_have_been_billed_is_not_retried(status, pieces):
    async with openai_answering(pieces, status) as (user, bodies):
        await raised(user.generate("Hello", model=MODEL))
    assert len(bodies) == 1


@pytest.mark.parametrize(("start", "kind"), [([], "ambiguous"), (["Once"], "interrupted")])
async def test_a_request_is_not_sent_again_after_a_crash(start, kind):
    provider = ScriptedProvider([*start, Stall()], "Again.")
    async with open_cluster(Fake(), providers=[provider]) as cluster:
        owner = await cluster.worker()
        run = await owner.user.start("Hello", model="test/m")
        await trio.sleep(5)
        await owner.crash()
        error = await raised((await cluster.worker()).user.run(run.id).result())
    assert (error.kind, len(provider.requests)) == (kind, 1)


@guarantee("No tool runs twice by accident")
async def test_a_tool_that_a_crash_cut_off_is_reported_and_not_run_again():
    refunded = []

    async def refund(order: int) -> None:
        refunded.append(order)
        await trio.sleep_forever()

    provider = ScriptedProvider(spectre.ToolCall("1", "refund", {"order": 7}), "Done.")
    async with open_cluster(Fake(), providers=[provider], tools=[refund]) as cluster:
        owner = await cluster.worker()
        run = await owner.user.start("Refund it", model="test/m", tools=[refund])
        await trio.sleep(5)
        await owner.crash()
        adopted = (await cluster.worker()).user.run(run.id)
        assert (await raised(adopted.result())).code == "tool_in_doubt"
        [call] = (await adopted.status()).calls_in_doubt
    assert (call.arguments, refunded) == ({"order": 7}, [7])


@guarantee("Every ending reports its usage")
@pytest.mark.parametrize(
    ("ending", "kind"),
    [([], "result"), ([Cut()], "failed"), ([Stall()], "cancelled")],
)
async def test_an_ending_reports_what_the_ledger_books(ending, kind):
    async with spectre.open_runtime(providers=[ScriptedProvider(["Once", *ending])]) as runtime:
        user = runtime.instance()
        run = await user.start("Hello", model="test/m")
        await trio.sleep(5)
        await run.cancel()
        *_, last = [event async for event in run.follow()]
        usage = last.result.usage if kind == "result" else last.usage
        assert (last.kind, usage.total_tokens) == (kind, (await user.spending()).spent.total_tokens)
    assert usage.total_tokens > 0


async def test_an_allowance_holds_in_another_process_after_a_crash():
    provider = ScriptedProvider(Stall(), "Too much.")
    async with open_cluster(Fake(), providers=[provider]) as cluster:
        owner = await cluster.worker()
        await owner.user.set_allowance(spectre.Allowance(total_tokens=1000))
        await owner.user.start("Hello", model="test/m")
        await trio.sleep(5)
        await owner.crash()
        other = await cluster.worker()
        await trio.sleep(120)
        error = await raised(other.user.generate("Hello", model="test/m"))
    assert (error.code, len(provider.requests)) == ("budget_exhausted", 1)


@guarantee("A slow reader slows the provider's stream")
async def test_a_reader_that_rests_stops_the_reply_and_one_that_leaves_closes_it():
    async with openai_answering(itertools.repeat(frame("word " * 200))) as (user, bodies):
        async with await user.stream("Hello", model=MODEL) as stream:
            await anext(texts := aiter(stream.text()))
            await trio.sleep(1)
            [body] = bodies
            sent = body.sent
            await trio.sleep(1)
            assert (body.sent, body.is_closed) == (sent, False)
            assert await anext(texts)
        assert body.is_closed


@guarantee("A provider that asks for a pause gets it from every call")
async def test_a_pause_holds_for_other_calls():
    provider = ScriptedProvider(Refusal(429, retry_after=30), "One.", "Two.")
    async with spectre.open_runtime(providers=[provider]) as runtime:
        runs = []
        for key in ("ada", "bob"):
            runs.append(await runtime.instance(key).start("Hi", model="test/m"))
            await trio.sleep(14)
        assert len(provider.requests) == 1
        assert {(await run.result()).text for run in runs} == {"One.", "Two."}
