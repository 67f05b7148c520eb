"""Labels: their allowances, reports and listings."""

import enum

import pytest
import trio

from spectre import Allowance, Job, Limits, SpectreError
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, MODEL, Fake, open_lab, raised, reset, usage

pytestmark = pytest.mark.mock_clock

OK = ["ok", usage(10, 2), DONE]


def call(lab, key, tenant, **options):
    user = lab.runtime.instance(key, labels={"tenant": tenant} if tenant else None)
    return user.generate("hi", model=MODEL, max_output_tokens=7, **options)


async def test_a_labels_allowance_is_shared_by_its_keys_on_every_worker():
    async with open_cluster(Fake(OK)) as cluster:
        one, two = await cluster.worker(), await cluster.worker()
        await call(two, "ada", "acme")
        acme = one.runtime.labelled(tenant="acme")
        await acme.set_allowance(Allowance(total_tokens=30, per="month"))
        await call(two, "bob", "acme")
        error = await raised(call(one, "cy", "acme"))
        await call(one, "cy", "other"), await call(one, "cy", None)
        spending = await acme.spending()
    assert (spending.per, spending.spent.total_tokens) == ("month", 24)
    assert error.message.startswith("the allowance of tenant=acme for the month has 6 total_tokens")


async def test_a_call_must_fit_each_of_its_labels_and_waits_for_calls_in_flight():
    async with open_lab([5, *OK]) as lab:
        await lab.runtime.labelled(feature="search").set_allowance(Allowance(total_tokens=150))
        await lab.runtime.labelled(tenant="acme").set_allowance(Allowance(total_tokens=9000))
        options = {"labels": {"tenant": "acme", "feature": "search"}, "max_output_tokens": 100}
        runs = [await lab.start(**options), await lab.start(**options)]
        assert (await runs[1].status()).waits_for == "allowance"
        await runs[1].result()


async def test_reports_group_by_labels_and_outlive_their_runs():
    async with open_lab(OK) as lab:
        await call(lab, "ada", "acme", labels={"feature": "search"})
        await call(lab, "bob", "acme", labels={"feature": "search", "plan": "pro"})
        await call(lab, "bob", "acme")
        await call(lab, "cy", '"tenant":"acme"')
        await call(lab, "di", None)
        for _ in range(2):
            rows = await lab.runtime.spend_report(by=["tenant", "feature"])
            assert [(*row.labels.values(), row.attempts) for row in rows] == [
                (None, None, 1),
                ('"tenant":"acme"', None, 1),
                ("acme", None, 1),
                ("acme", "search", 2),
            ]
            rows = await lab.runtime.labelled(tenant="acme").spend_report(by=["key"])
            assert [(row.key, row.input_tokens) for row in rows] == [("ada", 10), ("bob", 20)]
            await trio.sleep(100)
        assert await lab.runtime.runs() == []


async def test_listings_by_label_have_pages_states_and_held_bills():
    async with open_lab(OK, OK, OK, [reset()]) as lab:
        for run_id, tenant in (("a", "acme"), ("b", "other"), ("c", "acme")):
            await call(lab, run_id, tenant, run_id=run_id)
            await trio.sleep(1)
        await raised(call(lab, "d", "acme", run_id="d"))
        acme = lab.runtime.labelled(tenant="acme")
        first = await acme.runs(limit=2)
        rest = await acme.runs(before=first[-1].position)
        assert [run.id for run in (*first, *rest)] == ["d", "c", "a"]
        assert first[0].labels == {"tenant": "acme"}
        assert [run.id for run in await acme.runs(state="completed")] == ["c", "a"]
        await lab.runtime.instance("d").run("d").delete()
        assert [run.id for run in await acme.runs(held=True)] == ["d"]
        assert await lab.runtime.labelled(tenant="other").runs(held=True) == []
        await lab.runtime.resolve_held(billed=True)
        spending = await acme.spending()
        assert (spending.spent.total_tokens, spending.held.total_tokens) == (36, 0)


async def test_labels_and_priority_are_not_sent_and_are_no_part_of_a_runs_identity():
    class Tenant(str, enum.Enum):  # noqa: UP042
        ACME = "acme"

    async with open_lab(OK) as lab:
        await lab.generate(run_id="r", labels={"tenant": Tenant.ACME}, priority="background")
        await lab.generate(run_id="r", labels={"tenant": "other"})
        status = await lab.user.run("r").status()
    assert (status.labels, status.priority) == ({"tenant": "acme"}, "background")
    [sent] = lab.fake.calls
    assert "acme" not in repr(sent.request)


async def test_prepared_requests_and_jobs_take_labels():
    async with open_lab(OK) as lab:
        prepared = lab.runtime.prepare("hi", model=MODEL, labels={"feature": "search"})
        await lab.user.generate(prepared, labels={"tenant": "acme"})
        job = Job(model=MODEL, task="Sum up.", input="text", revision="1")
        await lab.runtime.run_job(job, labels={"tenant": "acme"}, priority="background")
        rows = await lab.runtime.labelled(tenant="acme").spend_report(by=["feature"])
    assert [row.labels for row in rows] == [{"feature": None}, {"feature": "search"}]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": "tenant=acme"}, "a dict of strings"),
        ({"labels": {"a b": "x"}}, "a label's name"),
        ({"labels": {"model": "x"}}, "other than key, model and day"),
        ({"labels": {"plan": 7}}, "printable text"),
        ({"labels": {"plan": ""}}, "printable text"),
        ({"labels": {"plan": "a\nb"}}, "printable text"),
        ({"labels": {"plan": "\ud800"}}, "printable text"),
        ({"labels": {"plan": "é" * 65}}, "128 bytes"),
        ({"labels": {f"n{n}": "x" for n in range(8)}}, "8 labels, not 9"),
        ({"labels": {"tenant": "other"}}, "its own value"),
        ({"priority": "urgent"}, "normal, background"),
    ],
)
async def test_a_bad_label_is_refused_before_anything_is_stored(options, words):
    async with open_lab(OK) as lab:
        error = await raised(call(lab, "ada", "acme", **options))
        assert (error.code, words in error.message) == ("invalid_request", True)
        assert await lab.runtime.runs() == []


@pytest.mark.parametrize("label", [{}, {"a": "1", "b": "2"}])
async def test_a_handle_is_for_one_label(label):
    async with open_lab(OK) as lab:
        with pytest.raises(SpectreError, match="exactly one"):
            lab.runtime.labelled(**label)


async def test_the_memory_store_keeps_only_the_newest_sets_of_labels(monkeypatch):
    monkeypatch.setattr("spectre._control.retention._SETS_OF_LABELS_KEPT", 2)
    async with open_lab(OK, limits=Limits(retention=1)) as lab:
        await lab.runtime.labelled(tenant="t0").set_allowance(Allowance(total_tokens=99))
        for number in range(5):
            await call(lab, "ada", f"t{number}")
            await trio.sleep(2)
        rows = await lab.runtime.spend_report(by=["tenant"])
        spent = [await lab.runtime.labelled(tenant=f"t{n}").spending() for n in range(5)]
    assert [(row.labels["tenant"], row.attempts) for row in rows] == [
        (None, 3),
        ("t3", 1),
        ("t4", 1),
    ]
    assert [one.spent.total_tokens for one in spent] == [12, 0, 0, 12, 12]


async def test_an_allowance_with_plenty_left_is_not_read_for_each_call_and_still_binds():
    async with open_cluster(Fake(OK)) as cluster:
        one, two = await cluster.worker(), await cluster.worker()
        await one.runtime.labelled(tenant="acme").set_allowance(Allowance(total_tokens=10_000))
        await call(one, "first", "acme")
        reads, read = [], one.link.read
        one.link.read = lambda queries: reads.append(queries) or read(queries)
        for number in range(5):
            await call(one, f"k{number}", "acme")
        assert "balances" not in repr(reads)
        await two.runtime.instance("k0").set_allowance(Allowance(total_tokens=1))
        assert "this key's" in (await raised(call(one, "k0", "acme"))).message
        await two.runtime.labelled(tenant="acme").set_allowance(Allowance(total_tokens=1))
        assert "tenant=acme" in (await raised(call(one, "k1", "acme"))).message
