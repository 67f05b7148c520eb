import attrs
import pytest
import trio

import spectre
from spectre.adapter import ProviderCompleted, ProviderDelta, ProviderFailed, ProviderStarted
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    RECONCILABLE,
    RESUMABLE,
    STARTED,
    Fake,
    collect,
    kinds,
    open_lab,
    raised,
    refusal,
    reset,
    settle,
    text_of,
    usage,
)

pytestmark = pytest.mark.mock_clock

PIECES = [b"Caf\xc3", b"\xa9 [THI", "NK]sec", "ret[/THINK", "] au `", "<al>` lait"]
STORY = [STARTED, *(step for piece in PIECES for step in (2, piece)), 2, usage(7, 9), DONE]
WHOLE = "Café au `<al>` lait"


async def crashed(cluster, after=1, **options):
    """Start a Run, let it go on for a while, and kill its owner."""
    owner = await cluster.worker()
    await owner.start(run_id="r", **options)
    await trio.sleep(after)
    await owner.crash()
    cluster.fake.cancels.clear()


async def heir_of(cluster, **options):
    return (await cluster.worker(**options)).user.run("r")


@pytest.mark.parametrize("after", [0.1, 3, 5, 7, 9, 11, 13])
async def test_a_resumed_answer_equals_the_uninterrupted_one(after):
    async with open_cluster(Fake(STORY, capabilities=RESUMABLE)) as cluster:
        await crashed(cluster, after)
        events = await collect((await heir_of(cluster)).follow())
    result = events[-1].result
    assert text_of(event for event in events if event.epoch == 2) == result.text == WHOLE
    assert "superseded" in kinds(events)
    assert (result.usage.total_tokens, len(result.attempts), len(cluster.fake.calls)) == (16, 1, 1)


async def test_a_run_survives_a_second_crash_with_nobody_watching():
    async with open_cluster(Fake(STORY, capabilities=RESUMABLE)) as cluster:
        await crashed(cluster, 3)
        second = await cluster.worker()
        await trio.sleep(12)
        await second.crash()
        run = await heir_of(cluster)
        await trio.sleep(40)
        status = await run.status()
    assert (status.epoch, status.result.text, len(cluster.fake.calls)) == (3, WHOLE, 1)


async def test_the_numbering_is_checked_across_a_resume():
    script = [
        ProviderStarted("id", 0),
        ProviderDelta("a", 1),
        5,
        ProviderCompleted("stop", sequence=3),
    ]
    async with open_cluster(Fake(script, capabilities=RESUMABLE)) as cluster:
        await crashed(cluster)
        assert (await raised((await heir_of(cluster)).result())).code == "provider_protocol_error"


@pytest.mark.parametrize(
    ("script", "state", "text", "held"),
    [(["Half", HANG], "interrupted", "Half", False), ([STARTED, HANG], "ambiguous", "", True)],
)
async def test_a_call_that_cannot_be_continued_is_never_sent_again(script, state, text, held):
    async with open_cluster(Fake(script)) as cluster:
        await crashed(cluster)
        error = await raised((await heir_of(cluster)).result())
    assert (error.kind, error.partial_text, error.attempts[0].held) == (state, text, held)
    assert len(cluster.fake.calls) == 1


async def test_of_two_that_were_never_sent_only_the_started_run_begins():
    async with open_cluster(Fake(refusal(retry_after=5), ["a", DONE])) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r")
        await owner.stream(run_id="s")
        await settle()
        await owner.crash()
        heir = await cluster.worker()
        assert (await heir.user.run("r").result()).text == "a"
        error = await raised(heir.user.run("s").result())
    assert (error.kind, error.dispatch, len(cluster.fake.calls)) == ("interrupted", "not_sent", 2)


async def test_a_call_is_reconciled_until_it_is_known():
    fake = Fake([STARTED, "Half", HANG], capabilities=RECONCILABLE)
    fake.reconciliations = [None, refusal(503), [STARTED, "Half and whole", usage(7, 3), DONE]]
    async with open_cluster(fake) as cluster:
        await crashed(cluster)
        events = await collect((await heir_of(cluster)).follow())
    assert [(e.epoch, e.text) for e in events if e.kind == "delta"] == [
        (1, "Half"),
        (2, "Half and whole"),
    ]
    assert events[-1].result.usage.total_tokens == 10


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ([STARTED, ProviderFailed(refusal(500))], "failed"),
        (refusal(404, retryable=False), "interrupted"),
    ],
)
async def test_reconciling_may_find_a_failure_or_nothing(answer, kind):
    fake = Fake([STARTED, "Half", HANG], capabilities=RECONCILABLE)
    fake.reconciliations = [answer]
    async with open_cluster(fake) as cluster:
        await crashed(cluster)
        error = await raised((await heir_of(cluster)).result())
    assert (error.kind, error.partial_text, error.usage.output_tokens) == (kind, "Half", 1)


async def test_a_refused_resume_falls_back_to_reconciling():
    fake = Fake([STARTED, "Half", HANG], capabilities=RESUMABLE | RECONCILABLE)
    fake.resume_errors = [refusal(400, retryable=False)]
    fake.reconciliations = [[STARTED, "Whole", DONE]]
    async with open_cluster(fake) as cluster:
        await crashed(cluster)
        assert (await (await heir_of(cluster)).result()).text == "Whole"


@pytest.mark.parametrize(
    ("guards", "outcome"),
    [({"g": lambda r: None}, "completed"), ({"g": lambda r: False}, "failed"), ({}, "failed")],
)
async def test_a_stored_answer_is_committed_only_past_the_same_guard(guards, outcome):
    async def stuck(result):
        await trio.sleep_forever()

    fake = Fake(["<think>x</think>a", usage(3, 1), DONE])
    async with open_cluster(fake, guards={"g": stuck}) as cluster:
        await crashed(cluster, guard="g")
        run = await heir_of(cluster, guards=guards)
        await trio.sleep(20)
        status = await run.status()
    assert (status.state, status.usage.total_tokens, len(fake.calls)) == (outcome, 4, 1)
    assert outcome == "failed" or status.result.text == "a"


async def test_a_pending_cancel_comes_first():
    async with open_cluster(Fake(STORY, capabilities=RESUMABLE)) as cluster:
        await crashed(cluster, 5)
        onlooker = await heir_of(cluster, providers=[])
        await onlooker.cancel()
        assert (await onlooker.status()).state == "cancelled"
        error = await raised((await heir_of(cluster)).result())
    assert (error.kind, error.partial_text) == ("cancelled", "Café ")
    assert (cluster.fake.cancels, cluster.fake.resumes) == (["req-1"], [])


async def test_a_pending_steer_comes_first():
    async with open_cluster(Fake(STORY, ["New", DONE], capabilities=RESUMABLE)) as cluster:
        await crashed(cluster, 5)
        run = await heir_of(cluster)
        assert await run.steer("Shorter") == 2
        assert (await run.result()).text == "New"
    assert (cluster.fake.cancels, cluster.fake.resumes) == (["req-1"], [])
    assert cluster.fake.calls[1].request.messages[1].text == "Café "


async def test_only_the_same_provider_adopts_and_only_after_the_lease():
    async with open_cluster(Fake(STORY, capabilities=RESUMABLE)) as cluster:
        await crashed(cluster)
        elsewhere = attrs.evolve(cluster.fake.provider, base_url="http://127.0.0.1:9")
        stranger = await heir_of(cluster, providers=[elsewhere])
        early = await cluster.worker()
        await trio.sleep(7)
        await early.close()
        assert (await raised(stranger.result(timeout=60))).code == "wait_timeout"
        assert cluster.fake.resumes == []


async def test_an_operator_can_end_a_run_that_nobody_adopts():
    async with open_cluster(Fake([HANG])) as cluster:
        await crashed(cluster)
        run = await heir_of(cluster, providers=[])
        assert (await raised(run.resolve())).code == "run_active"
        await trio.sleep(11)
        await run.resolve(billed=spectre.Usage(input_tokens=4, output_tokens=2))
        status = await run.status()
    assert (status.state, status.usage.total_tokens, status.attempts[0].held) == (
        "ambiguous",
        6,
        False,
    )


async def test_a_fenced_owner_hangs_up_and_reports_the_stored_outcome():
    async with open_cluster(Fake(["Half", HANG])) as cluster:
        owner, _ = await cluster.worker(), await cluster.worker()
        await anext(reader := aiter(await owner.stream()))
        await trio.sleep(1)
        owner.link.down = True
        await trio.sleep(15)
        owner.link.down = False
        [event] = await collect(reader)
        assert (cluster.fake.connections, owner.slots) == (0, 0)
    assert (event.kind, event.partial_text) == ("interrupted", "Half")


async def test_an_owner_without_its_store_claims_no_outcome_and_recovers_later():
    async with open_cluster(Fake(STORY, capabilities=RESUMABLE)) as cluster:
        owner = await cluster.worker()
        stream = await owner.stream()
        await anext(reader := aiter(stream))
        owner.link.down = True
        error = await raised(collect(reader))
        assert (error.code, error.kind, owner.slots) == ("store_unavailable", None, 0)
        owner.link.down = False
        assert (await (await owner.user.resume(stream)).result()).text == WHOLE


async def test_a_dropped_connection_continues_in_the_same_epoch():
    script = [STARTED, "a", reset(), "b", reset(), "c", DONE]
    async with open_lab(script, capabilities=RESUMABLE) as lab:
        lab.fake.resume_errors = [refusal(503)]
        events = await lab.events()
    assert (text_of(events), events[-1].epoch, len(lab.fake.calls)) == ("abc", 1, 1)


async def test_reconnecting_gives_up_and_stops_the_provider():
    async with open_lab([STARTED, "a"], capabilities=RESUMABLE) as lab:
        error = await lab.failure()
    assert (error.code, len(lab.fake.resumes), lab.fake.cancels) == (
        "provider_truncated",
        5,
        ["req-1"],
    )


async def test_closing_hands_a_resumable_run_over_at_once_and_ends_the_rest():
    async with open_cluster(Fake(STORY, capabilities=RESUMABLE)) as cluster:
        owner = await cluster.worker()
        old = await owner.stream()
        await anext(reader := aiter(old))
        await owner.close()
        assert kinds(await collect(reader)) == ["interrupted"]
        heir, began = await cluster.worker(), trio.current_time()
        new = await heir.user.resume(old)
        assert trio.current_time() - began < 1
        events = await collect(new)
    assert (new.epoch, text_of(events), events[-1].result.text) == (2, WHOLE, WHOLE)
    assert cluster.fake.cancels == []


async def test_a_resumed_stream_can_be_steered_and_stopped():
    async with open_cluster(Fake(STORY, ["New", HANG], capabilities=RESUMABLE)) as cluster:
        owner = await cluster.worker()
        await anext(reader := aiter(old := await owner.stream()))
        await owner.close()
        await collect(reader)
        heir = await cluster.worker()
        async with await (await heir.user.resume(old)).steer("Shorter") as third:
            texts = third.text()
            assert (third.epoch, await anext(texts)) == (3, "New")
        await texts.aclose()
        assert (await heir.user.run(old.run_id).status()).state == "cancelled"


async def test_resume_refuses_a_handle_that_recovery_did_not_replace():
    async with open_lab([HANG], ["a", DONE]) as lab:
        old = await lab.stream()
        assert (await raised(lab.user.resume(old))).code == "stale_stream_handle"
        await raised(old.result(timeout=1))
        new = await old.steer("Shorter")
        await new.result()
        for handle in (old, new):
            assert (await raised(lab.user.resume(handle))).code == "stale_stream_handle"
        new._ticket = attrs.evolve(new._ticket, token="forged")
        assert "not from this key" in (await raised(lab.user.resume(new))).message


async def test_past_its_deadline_a_run_still_collects_an_answer_that_is_waiting():
    fake = Fake([STARTED, "a", HANG], capabilities=RESUMABLE | RECONCILABLE)
    fake.reconciliations = [[STARTED, "a whole answer", usage(7, 9), DONE]]
    async with open_cluster(fake) as cluster:
        await crashed(cluster, budget=spectre.Budget(duration=5))
        await trio.sleep(60)
        assert (await (await heir_of(cluster)).result()).text == "a whole answer"
    assert fake.resumes == []


@pytest.mark.parametrize("outage", [11, 12.5, 14, 30])
async def test_an_outage_of_the_store_longer_than_the_lease_moves_no_run(outage):
    async with open_cluster(Fake(["a", 50, "b", DONE])) as cluster:
        workers = [await cluster.worker(), await cluster.worker()]
        runs = [await worker.start() for worker in workers]
        await trio.sleep(1)
        for down in (True, False):
            for worker in workers:
                worker.link.down = down
            await trio.sleep(outage * down)
        assert [(await run.result()).text for run in runs] == ["ab", "ab"]
