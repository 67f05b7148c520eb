import hashlib
import json

import attrs
import pytest
import trio

import spectre
from spectre.receipts import Receipts, SQLiteSink
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    RESUMABLE,
    STARTED,
    Fake,
    open_lab,
    raised,
    refusal,
    settle,
    usage,
)

mock_clock = pytest.mark.mock_clock
OK = [STARTED, "the reply", usage(3, 2), DONE]
ONE_CALL = ["input_admitted", "model_selected", "attempt_started", "attempt_terminal"]


class Sink:
    """`behaviour` runs before each append, and what it returns, other than None, is the answer."""

    def __init__(self, behaviour=None):
        self.behaviour = behaviour
        self.offers = 0
        self.receipts, self.payloads = {}, {}

    @property
    def kinds(self):
        return [receipt.kind for receipt in self.receipts.values()]

    async def append(self, receipt):
        self.offers += 1
        if self.behaviour and (answer := await self.behaviour(receipt)) is not None:
            return answer
        self.receipts[receipt.id] = receipt
        return None

    async def lookup(self, receipt_id):
        return self.receipts.get(receipt_id)

    async def put_payload(self, digest, payload):
        self.payloads[digest] = payload

    async def get_payload(self, digest):
        return self.payloads.get(digest)


async def crash(receipt):
    raise OSError("the sink is down")


async def hang(receipt):
    await trio.sleep_forever()


async def decline(receipt):
    return False


async def dawdle(receipt):
    await trio.sleep(5)


def required(sink):
    return Receipts(sink, mode="required")


@mock_clock
async def test_receipts_form_a_chain_with_no_text_id_or_provider_words():
    sink = Sink()
    async with open_lab(
        refusal(), [STARTED, "the reply", HANG], OK, receipts=Receipts(sink)
    ) as lab:
        run = await lab.start("the prompt")
        await trio.sleep(5)
        await run.steer("the steer")
        await run.result()
    call = ONE_CALL[1:]
    assert sink.kinds == [*ONE_CALL, *call[:2], "attempt_superseded", *call]
    receipts = list(sink.receipts.values())
    assert [r.causation_id for r in receipts] == [None, *(r.id for r in receipts[:-1])]
    last = receipts[-1]
    assert (last.key, last.run_id, last.epoch, last.attempt) == ("user", run.id, 2, 3)
    assert last.payload["usage"]["output_tokens"] == 2
    assert last.id == hashlib.sha256(attrs.evolve(last, id="").to_json()).hexdigest()
    everything = b"".join(receipt.to_json() for receipt in receipts)
    for private in (b"the ", b"req-1", b"status 429"):
        assert private not in everything
    assert (sink.payloads, sink.offers) == ({}, 10)


@mock_clock
async def test_a_stream_that_nobody_read_has_its_own_receipt():
    async with open_lab(OK, receipts=Receipts(sink := Sink())) as lab:
        await lab.stream()
        await trio.sleep(31)
    assert sink.kinds == ["input_admitted", "model_selected", "consumer_never_attached"]


@mock_clock
async def test_text_goes_only_into_payloads_that_were_asked_for():
    async with open_lab(OK, receipts=Receipts(sink := Sink(), include_text=True)) as lab:
        await lab.generate("the prompt")
    started, terminal = (r for r in sink.receipts.values() if r.privacy == "confidential")
    assert started.payload is terminal.payload is None
    assert b"the prompt" in sink.payloads[started.payload_digest]
    payload = sink.payloads[terminal.payload_digest]
    assert json.loads(payload)["text"] == "the reply"
    assert hashlib.sha256(payload).hexdigest() == terminal.payload_digest


@mock_clock
@pytest.mark.parametrize("behaviour", [crash, hang, dawdle])
async def test_an_observational_sink_never_holds_a_call_up(behaviour):
    async with open_lab(OK, receipts=Receipts(sink := Sink(behaviour))) as lab:
        await lab.generate()
        assert trio.current_time() == 0
        await trio.sleep(100)
        assert sink.offers == 4


@mock_clock
@pytest.mark.parametrize("behaviour", [crash, hang, decline])
async def test_no_request_is_sent_without_its_acknowledged_receipt(behaviour):
    async with open_cluster(Fake(OK), receipts=required(sink := Sink(behaviour))) as cluster:
        error = await (await cluster.worker()).failure()
        sink.behaviour = None
        await trio.sleep(15)
    assert (error.code, error.dispatch, cluster.fake.calls) == (
        "receipt_unacknowledged",
        "not_sent",
        [],
    )
    assert sink.kinds == ONE_CALL


@mock_clock
async def test_every_attempt_waits_for_a_slow_and_flaky_sink():
    acknowledged = []

    class Checking(Fake):
        def script_for(self, request):
            acknowledged.append(sink.kinds.count("attempt_started"))
            return super().script_for(request)

    async def flaky(receipt):
        await trio.sleep(1)
        return False if sink.offers % 2 else None

    async with open_cluster(
        Checking(refusal(), OK), receipts=required(sink := Sink(flaky))
    ) as cluster:
        assert (await (await cluster.worker()).generate()).text == "the reply"
    assert acknowledged == [1, 2]


@mock_clock
async def test_a_full_outbox_refuses_new_work_until_it_drains(monkeypatch):
    monkeypatch.setattr("spectre._store.outbox._MOST_PER_KEY", 256)
    async with open_cluster(Fake(OK), receipts=required(sink := Sink(crash))) as cluster:
        worker = await cluster.worker()
        for _ in range(128):
            await worker.stream()
        assert (await raised(worker.stream())).code == "receipt_outbox_full"
        sink.behaviour = None
        await trio.sleep(2)
        assert (await worker.generate()).text == "the reply"


@mock_clock
async def test_recovery_delivers_a_dead_owners_receipts_once_and_first():
    fake = Fake(OK, capabilities=RESUMABLE)
    async with open_cluster(fake, receipts=required(sink := Sink(hang))) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r")
        await settle()
        await owner.crash()
        sink.behaviour = None
        assert (await (await cluster.worker()).user.run("r").result()).text == "the reply"
    assert (sink.kinds, len(fake.calls)) == (ONE_CALL, 1)


@mock_clock
async def test_a_runtime_without_the_sink_does_not_send_a_run_that_requires_it():
    async with open_cluster(Fake(OK)) as cluster:
        owner = await cluster.worker(receipts=required(Sink(hang)))
        await owner.start(run_id="r")
        await settle()
        await owner.close()
        error = await raised((await cluster.worker()).user.run("r").result())
    assert (error.code, cluster.fake.calls) == ("receipt_unacknowledged", [])


async def test_required_mode_needs_a_durable_store_and_a_sink_for_payloads():
    with pytest.raises(spectre.SpectreError, match="durable store"):
        async with spectre.open_runtime(receipts=required(Sink())):
            pass
    sink = Sink()
    sink.put_payload = None
    with pytest.raises(spectre.SpectreError, match="put_payload"):
        required(sink)


async def test_the_sqlite_sink_keeps_what_it_acknowledged(tmp_path):
    seen = []

    class Watched(SQLiteSink):
        async def append(self, receipt):
            await super().append(receipt)
            seen.append(receipt)

    receipts = Receipts(Watched(tmp_path / "receipts.db"), mode="required", include_text=True)
    limits = spectre.Limits(shutdown_grace=30)
    async with open_lab(OK, store=tmp_path / "runs.db", receipts=receipts, limits=limits) as lab:
        await lab.generate()
    reopened = SQLiteSink(tmp_path / "receipts.db")
    assert list(dict.fromkeys(receipt.kind for receipt in seen)) == ONE_CALL
    assert [await reopened.lookup(receipt.id) for receipt in seen] == seen
    assert b"the reply" in await reopened.get_payload(seen[-1].payload_digest)
    assert (
        await raised(reopened.append(attrs.evolve(seen[0], epoch=9)))
    ).code == "receipt_conflict"
    assert (await raised(SQLiteSink(tmp_path / "runs.db").append(seen[0]))).code == "store_invalid"


async def test_a_home_folder_that_does_not_exist_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = "~no-such-user/runs.db"
    for use in SQLiteSink(path).lookup("id"), spectre.open_runtime(store=path).__aenter__():
        error = await raised(use)
        assert (error.code, path in error.message) == ("store_unavailable", True)


@mock_clock
@pytest.mark.parametrize("status", [spectre.RemoteStatus.CONFIRMED, spectre.RemoteStatus.AMBIGUOUS])
async def test_the_receipt_of_a_cancel_says_what_became_of_the_remote_call(status):
    async def answer():
        return status

    sink = Sink()
    async with open_lab([STARTED, "a", HANG], receipts=Receipts(sink)) as lab:
        lab.fake.on_cancel = answer
        run = await lab.start()
        await trio.sleep(1)
        await run.cancel()
    last = [*sink.receipts.values()][-1]
    assert (last.kind, last.payload["remote_status"]) == ("attempt_terminal", status)


@mock_clock
@pytest.mark.sqlite_only
async def test_with_no_store_closing_waits_for_a_sink_that_keeps_taking_receipts():
    one_at_a_time = trio.Lock()

    async def slowly(receipt):
        async with one_at_a_time:
            await trio.sleep(0.1)

    async with open_lab(OK, receipts=Receipts(sink := Sink(slowly))) as lab:
        for _ in range(50):
            await lab.generate()
    assert len(sink.receipts) == 200


@mock_clock
@pytest.mark.sqlite_only
async def test_closing_gives_up_on_a_sink_that_hangs_and_says_so(caplog):
    async def hang(receipt):
        await trio.sleep_forever()

    began = trio.current_time()
    async with open_lab(OK, receipts=Receipts(Sink(hang))) as lab:
        await lab.generate()
    assert trio.current_time() - began < 11
    assert "the rest are lost" in caplog.text
