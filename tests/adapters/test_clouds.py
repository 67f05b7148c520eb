"""What Bedrock, Vertex AI and Entra have in common. No SDK is called."""

import threading

import httpx
import pytest
import trio

import spectre
from spectre import Provider
from spectre._catalog.catalog import Catalog
from spectre.adapter import Operation
from tests.support.clouds import offline  # noqa: F401
from tests.support.fake import raised


@pytest.mark.parametrize(
    ("provider", "sign_in"),
    [
        (Provider("bedrock", wire={"region": "eu-west-1"}), "bedrock._aws.find_credential"),
        (Provider("vertex", wire={"project": "lab"}), "vertex._place.fetch_token"),
        (
            Provider("azure", base_url="https://lab.test", wire={"entra": True}),
            "_openai.entra.sign_in",
        ),
    ],
    ids=["bedrock", "vertex", "entra"],
)
async def test_sign_ins_that_hang_leave_the_threads_that_look_hosts_up(
    monkeypatch, provider, sign_in
):
    gate, entered = threading.Event(), []
    monkeypatch.setattr(f"spectre_adapters.{sign_in}", lambda *_: entered.append(1) or gate.wait(9))
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(pytest.fail)) as client,
        spectre.open_runtime(
            providers=[provider],
            http_client=client,
            limits=spectre.Limits(open_timeout=0.03),
            retry=spectre.Retry(max_attempts=8, initial_delay=0.001, max_delay=0.001),
        ) as runtime,
    ):
        error = await raised(runtime.instance().generate("hi", model=f"{provider.name}/m"))
        borrowed = trio.to_thread.current_default_thread_limiter().borrowed_tokens
        gate.set()
    assert (error.code, error.dispatch, borrowed) == ("missing_api_key", "not_sent", 0)
    assert 1 <= len(entered) <= 4


@pytest.mark.parametrize(
    ("api", "here", "there"),
    [
        ("bedrock", {"region": "eu-west-1"}, {"region": "us-east-1"}),
        ("vertex-gemini", {"project": "one"}, {"project": "other"}),
        ("vertex-anthropic", {"project": "p", "location": "eu"}, {"project": "p"}),
    ],
)
def test_an_orphan_is_not_carried_on_in_another_region_or_project(api, here, there):
    owner = Catalog([Provider("here", api=api, wire=here)])
    other = Catalog([Provider("there", api=api, wire=there)])
    orphan = owner.sources["here"].identity, "here/m", None, Operation.GENERATE
    assert owner.same_endpoint(*orphan).address == "here/m"
    assert other.same_endpoint(*orphan) is None
