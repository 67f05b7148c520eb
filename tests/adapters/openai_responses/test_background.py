"""Calls that outlive their connection, over TCP."""

import contextlib

import pytest

import spectre
from spectre.adapter import Bounds, Endpoint
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from tests.support.recordings import REQUEST, Outcome
from tests.support.responses import INPUT_TOKENS, Background
from tests.support.server import serve

PIECES = ["One", " two", " three"]


def lab(server, background=True):
    url = f"{server.url}/v1"
    return [spectre.Provider("lab", api="openai-responses", base_url=url, background=background)]


@contextlib.asynccontextmanager
async def started(provider, background=True):
    """A Run that has said its first piece, with its job and a follower that has heard it."""
    async with (
        serve(provider.handle) as server,
        spectre.open_runtime(providers=lab(server, background)) as runtime,
    ):
        run = await runtime.instance().start("Count", model="lab/m")
        job = await provider.job()
        job.advance()
        async with run.follow() as follower:
            assert (await anext(follower)).text == "One"
            yield run, job, follower


async def test_dropped_connection_continues_in_the_same_epoch():
    provider = Background(PIECES)
    async with started(provider) as (_, job, follower):
        job.drop()
        job.advance()
        assert (await anext(follower)).text == " two"
        job.drop()
        job.finish()
        events = [event async for event in follower]
    assert {event.epoch for event in events} == {1}
    result = events[-1].result
    assert (result.text, result.usage.output_tokens) == ("One two three", 3)
    assert (provider.generations, provider.resumed_after) == (1, [2, 3])


async def test_without_background_a_drop_ends_the_run_and_nothing_more_is_asked():
    provider = Background(PIECES)
    async with started(provider, background=False) as (_, job, follower):
        job.drop()
        last = await anext(follower)
    assert (last.error.code, last.remote_status) == ("provider_truncated", "closed")
    assert provider.calls == ["generate"]


@pytest.mark.parametrize(
    ("refusals", "remote_status", "status"),
    [({}, "confirmed", "cancelled"), ({"cancel": 500}, "ambiguous", "in_progress")],
)
async def test_cancel_is_confirmed_only_by_the_provider(refusals, remote_status, status):
    provider = Background(PIECES)
    provider.refusals = refusals
    async with started(provider) as (run, job, follower):
        await run.cancel()
        last = await anext(follower)
    assert (last.kind, last.remote_status, job.status) == ("cancelled", remote_status, status)


async def test_cancel_before_the_id_is_known_is_ambiguous():
    provider = Background(PIECES)
    async with (
        serve(provider.handle) as server,
        spectre.open_runtime(providers=lab(server)) as runtime,
    ):
        run = await runtime.instance().start("Count", model="lab/m")
        await provider.job()
        await run.cancel()
        [last] = [event async for event in run.follow()]
    assert (last.remote_status, provider.calls) == ("ambiguous", ["generate"])


@pytest.mark.parametrize("id", ["../a b?c#", ".."])
async def test_id_cannot_change_the_path(id):
    provider = Background(PIECES, ids=id)
    async with started(provider) as (run, job, follower):
        job.drop()
        await provider.until(lambda: provider.resumed_after)
        await run.cancel()
        assert (await anext(follower)).remote_status == "confirmed"


async def test_refused_resume_after_a_drop_falls_back_on_reconcile():
    provider = Background(PIECES)
    provider.refusals["resume"] = 400
    async with started(provider) as (run, job, _):
        job.drop()
        job.finish()
        assert (await run.result()).text == "One two three"
    assert provider.generations == 1


async def test_call_that_is_too_old_to_be_streamed_is_polled_until_it_ends():
    provider = Background(PIECES)
    provider.refusals["resume"] = 400  # OpenAI's answer once a response is five minutes old.
    async with started(provider) as (run, job, _):
        job.drop()
        await provider.until(lambda: "poll" in provider.calls)
        job.finish()
        assert (await run.result()).text == "One two three"
    assert provider.calls[:4] == ["generate", "resume", "poll", "poll"]
    assert (provider.generations, "cancel" in provider.calls) == (1, False)


async def test_refused_resume_after_a_handover_falls_back_on_reconcile(tmp_path):
    provider, store = Background(PIECES), tmp_path / "runs.db"
    provider.refusals["resume"] = 400
    async with serve(provider.handle) as server:
        async with spectre.open_runtime(providers=lab(server), store=store) as runtime:
            run = await runtime.instance().start("Count", model="lab/m")
            job = await provider.job()
            job.advance()
            async with run.follow() as follower:
                await anext(follower)
        async with spectre.open_runtime(providers=lab(server), store=store) as runtime:
            await provider.until(lambda: "poll" in provider.calls)
            job.finish()
            result = await runtime.instance().run(run.id).result()
    assert result.text == "One two three"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (INPUT_TOKENS, 3)
    assert provider.calls == ["generate", "resume", "poll", "poll"]


@contextlib.asynccontextmanager
async def answering(document):
    async def handler(request, reply):
        await reply.whole(200, document)

    async with serve(handler) as server:
        adapter = OpenAIResponsesAdapter(Endpoint(name="p", base_url=server.url, background=True))
        async with contextlib.aclosing(adapter):
            yield adapter, adapter.compile(REQUEST)


def stored(status, text=""):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    return {"id": "resp", "status": status, "output": output}


async def test_reconciled_events_are_within_bounds():
    bounds = Bounds(max_delta_bytes=8, max_events_per_item=2, max_transport_chunk_bytes=64)
    async with answering(stored("completed", "é" * 100)) as (adapter, descriptor):
        events = await adapter.reconcile(descriptor, bounds, "resp")
    assert (events[0].request_id, Outcome(events).text) == ("resp", "é" * 100)
    assert (events[-1].finish, {len(event.text) for event in events[1:-1]}) == ("stop", {4})


@pytest.mark.parametrize("status", ["queued", "in_progress"])
async def test_running_call_is_neither_reconciled_nor_confirmed_as_cancelled(status):
    async with answering(stored(status)) as (adapter, descriptor):
        assert await adapter.reconcile(descriptor, Bounds(), "resp") is None
        assert await adapter.cancel(descriptor, "resp") == "ambiguous"


@pytest.mark.parametrize("status", ["failed", "cancelled", "odd"])
async def test_call_that_did_not_complete_is_reconciled_as_a_failure(status):
    async with answering(stored(status, "Hi")) as (adapter, descriptor):
        events = await adapter.reconcile(descriptor, Bounds(), "resp")
    assert Outcome(events).code == "provider_error"


@pytest.mark.parametrize("document", [[], {}, {"status": {}}, {"status": ""}, "<html>"])
async def test_nonsense_is_no_answer_and_no_acknowledgement(document):
    async with answering(document) as (adapter, descriptor):
        assert await adapter.cancel(descriptor, "resp") == "ambiguous"
        with pytest.raises(spectre.SpectreError) as caught:
            await adapter.reconcile(descriptor, Bounds(), "resp")
    assert caught.value.code == "provider_protocol_error"
