"""Holds this code to what the first release computed and stored.

`recorded` came from the release's own code, through the `record.py` of commit d323d0a.
It never changes: a test that fails here has found a break.
"""

import base64
import importlib.util
import json

import msgspec
import pytest

from tests.store.kept import history, identities, receipts, reopening, restoring
from tests.support.cluster import open_cluster
from tests.support.fake import Fake

pytestmark = pytest.mark.mock_clock


def recorded(name):
    return json.loads((reopening.RECORDED / f"{name}.json").read_text(encoding="utf-8"))


def losses(then, now, path=""):
    """Where `now` does not keep what `then` had. It may add keys, and reword an error."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key not in now:
                yield f"{path}/{key} is gone"
            elif not (key == "message" and isinstance(now[key], str)):
                yield from losses(value, now[key], f"{path}/{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from losses(*pair, f"{path}/{index}")
    elif path.endswith("/vectors") and isinstance(now, str):  # They are now written in binary.
        yield from losses(then, msgspec.msgpack.decode(base64.b64decode(now)), path)
    elif path.endswith("/result/reasoning") and isinstance(now, str):
        # The release dropped what a think block held, which now follows the provider's reasoning.
        if now not in (then, f"{then}\n\nsecret"):
            yield f"{path} was {then!r}, and is {now!r}"
    elif then != now or isinstance(then, bool) != isinstance(now, bool):
        yield f"{path} was {then!r}, and is {now!r}"


def assert_kept(name, now):
    lost = [*losses(recorded(name), now)]
    assert not lost, "\n".join([f"{name}.json is not kept:", *lost])


@pytest.fixture
def uids(store_url):
    """Restores the store. The uids are read before any migration, as old cursors hold them."""
    return restoring.restore(store_url)


def test_only_a_new_key_or_a_reworded_error_is_no_loss():
    then = {"a": [{"b": 1, "c": None}], "message": "old"}
    assert not [*losses(then, {"a": [{"b": 1, "c": None, "d": 2}], "message": "new"})]
    for changed in [], [{"b": 1}], [{"b": 2, "c": None}], [{"b": True, "c": None}], then["a"] * 2:
        assert [*losses(then, then | {"a": changed})]


async def test_digests_and_token_estimates_are_as_released():
    assert_kept("calls", await identities.calls())


async def test_job_fingerprints_are_as_released():
    assert_kept("jobs", await identities.jobs())


async def test_providers_keep_their_identities_and_their_jobs():
    assert_kept("providers", await identities.providers())


async def test_the_local_engine_keeps_its_identity():
    if not importlib.util.find_spec("ctranslate2"):
        pytest.skip("the local extra is not installed")
    assert_kept("local", await identities.local())


async def test_receipts_are_the_same_bytes():
    assert_kept("receipts", await receipts.receipts())


async def test_stored_json_keeps_every_released_key_and_value(store_url):
    async with open_cluster(Fake(), store=store_url) as cluster, history.played(cluster):
        blobs = history.blobs(cluster)
    assert_kept("blobs", blobs)


def test_the_recorded_store_has_a_run_in_every_state():
    states = {run["state"] for run in recorded("as_found")["runs"].values()}
    assert states == {
        *("pending", "running", "completed", "failed", "cancelled", "interrupted", "ambiguous")
    }


async def test_a_released_store_reads_as_it_did(store_url, uids):
    assert_kept("as_found", await reopening.as_found(store_url))


async def test_its_live_runs_end_as_they_would_have_at_the_same_cost(store_url, uids):
    found = await reopening.carried_on(store_url)
    assert_kept("carried_on", found)
    assert found["runs"].keys() == recorded("carried_on")["runs"].keys()


@pytest.mark.parametrize("wait", [0, 120], ids=["during recovery", "afterwards"])
async def test_its_cursors_resume_where_they_did(store_url, uids, wait):
    places = recorded("cursors")
    assert_kept("cursors", await reopening.followed(store_url, uids, places, wait=wait))


async def test_its_receipts_go_on_with_no_gap_or_repeat(store_url, uids):
    assert_kept("delivered", await reopening.delivered(store_url))
