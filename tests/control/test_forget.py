"""Erasing a key."""

from pathlib import Path

import psycopg
import pytest
import trio

import spectre
from spectre import Allowance, Model, Prices, Rate
from spectre.receipts import Receipts
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, MODEL, Fake, asks, open_lab, raised, reset, usage

OK = ["the answer", usage(10, 2), DONE]
PRICED = [Model("m", prices=Prices(input=1, output=2))]
KEY = "ada@example.org"


@spectre.tool(approval=True)
async def refund() -> str:
    return "paid"


class DownSink:
    async def append(self, *_):
        raise OSError("down")

    lookup = put_payload = get_payload = append


def dump(store):
    if "://" not in store:
        folder = Path(store).parent
        return b"".join(path.read_bytes() for path in folder.iterdir())
    with psycopg.connect(store) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'spectre'")
        return repr(
            [
                connection.execute(f"TABLE spectre.{name}").fetchall()
                for (name,) in tables.fetchall()
            ]
        ).encode()


async def test_afterwards_the_store_has_neither_the_key_nor_its_text(store_url):
    scripts = (OK, OK, [reset()], [usage(10, 2), asks("refund")], ["the answer", HANG])
    fake = Fake(*scripts, models=PRICED, rate=Rate(concurrent=1))
    async with open_lab(fake=fake, store=store_url, tools=[refund]) as lab:
        ada = lab.runtime.instance(KEY, labels={"tenant": "acme"})
        options = {"model": MODEL, "max_output_tokens": 50}
        await ada.set_allowance(Allowance(cost=5))
        await ada.generate("my secret", run_id="secret-1", **options)
        await ada.run("secret-1").delete()
        await ada.generate("my secret", **options)
        await raised(ada.generate("my secret", **options))
        for more, kind in (({"tools": [refund]}, "approval_needed"), ({}, "delta"), ({}, "queued")):
            async with (await ada.start("my secret", **options, **more)).follow() as events:
                async for event in events:
                    if event.kind == kind:
                        break
        assert KEY.encode() in dump(store_url)

        await ada.forget()
        await ada.forget()

        left = dump(store_url)
        assert [word for word in (KEY, "secret", "the answer") if word.encode() in left] == []
        [row] = await lab.runtime.spend_report(by=["key", "tenant"])
        total, acme = await lab.runtime.spending(), lab.runtime.labelled(tenant="acme")
        assert (row.key, row.labels, row.attempts) == (None, {"tenant": "acme"}, 5)
        assert row.exact.cost + row.estimated.cost == total.spent.cost > 0
        assert (total.held.total_tokens, (await acme.spending()).spent) == (0, total.spent)
    assert len(fake.calls) == 5


@pytest.mark.mock_clock
async def test_other_keys_keep_their_runs_and_the_key_can_begin_again():
    async with open_lab(OK) as lab:
        bob = lab.runtime.instance("bob")
        await lab.generate(run_id="r"), await bob.generate("hi", model=MODEL, run_id="r")
        await lab.user.forget()
        assert [run.key for run in await lab.runtime.runs()] == ["bob"]
        await lab.generate(run_id="r")
        assert (await lab.user.spending()).spent.total_tokens == 12


@pytest.mark.mock_clock
async def test_it_waits_out_a_dead_owner_and_refuses_new_runs_until_it_is_finished():
    async with open_cluster(Fake([HANG], OK, models=PRICED)) as cluster:
        doomed, operator = await cluster.worker(), await cluster.worker(providers=[])
        await doomed.start(max_output_tokens=50)
        await trio.sleep(1)
        await doomed.crash()
        with trio.move_on_after(1):
            await operator.user.forget()
        worker = await cluster.worker()
        worker.engine.adoption.enabled = False
        assert (await worker.failure()).code == "key_forgotten"
        await operator.user.forget()
        spending = await operator.runtime.spending()
        assert (spending.spent.total_tokens, spending.held.total_tokens) == (55, 0)
        await worker.generate()


@pytest.mark.mock_clock
async def test_receipts_that_the_sink_never_took_are_erased_too():
    async with open_cluster(Fake(OK)) as cluster:
        worker = await cluster.worker(receipts=Receipts(DownSink(), include_text=True))
        await worker.generate()
        assert cluster.query("SELECT 1 FROM outbox")
        await worker.user.forget()
        assert cluster.query("SELECT 1 FROM outbox") == []
