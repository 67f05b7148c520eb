"""What the SDK lets a program set on a client is either honoured or refused."""

import inspect
import subprocess
import sys

import httpx2
import openai
import pytest

import spectre.sync
from spectre import Provider
from spectre.compat import openai_client
from spectre.testing import ScriptedProvider
from tests.cli.test_ask import serving
from tests.compat.conftest import ASK, on_every_face
from tests.support.chat import answer

ELSEWHERE = "https://tenant.example/v1"
REFUSED = {
    "api_key": "tenant-key",
    "admin_api_key": "admin-key",
    "workload_identity": {"provider": {}},
    "provider": object(),
    "organization": "org-2",
    "project": "project-2",
    "base_url": ELSEWHERE,
    "websocket_base_url": "wss://tenant.example",
    "data_residency": "eu",
    "http_client": httpx2.Client(transport=httpx2.MockTransport(pytest.fail)),
    "default_headers": {"X-Tenant": "acme"},
    "set_default_headers": {"X-Tenant": "acme"},
    "default_query": {"x-tenant": "acme"},
    "set_default_query": {"x-tenant": "acme"},
}
KEPT = {"timeout", "max_retries", "on_retry", "on_call_finished", "webhook_secret"}


@pytest.fixture
def script():
    return ScriptedProvider("Here")


@pytest.fixture
def client(script):
    with spectre.sync.open_runtime(providers=[script]) as runtime:
        yield openai_client(runtime.instance("ada"))


def test_every_option_of_a_copy_is_accounted_for():
    options = inspect.signature(openai.OpenAI.copy).parameters.keys() - {"self"}
    assert {name for name in options if not name.startswith("_")} == REFUSED.keys() | KEPT


@pytest.mark.parametrize("name", REFUSED)
@on_every_face
async def test_copy_with_a_key_an_address_or_a_header_is_refused(opened, name, script):
    async with opened(script) as bridge:
        with pytest.raises(openai.BadRequestError) as raised:
            await bridge.create(bridge.client().copy().with_options(**{name: REFUSED[name]}))
    assert raised.value.param == ("x-tenant" if "default" in name else name)
    assert (raised.value.code, script.requests) == ("invalid_request", [])
    assert "tenant-key" not in str(raised.value)


@pytest.mark.parametrize("name", ["api_key", "base_url", "organization", "project"])
def test_assigned_key_or_address_is_refused(client, script, name):
    setattr(client, name, REFUSED[name])
    with pytest.raises(openai.BadRequestError, match="Provider") as raised:
        client.embeddings.create(model="test/e", input="Hi")
    assert (raised.value.param, script.requests) == (name, [])


@pytest.mark.parametrize("header", ["Authorization", "api-key", "OpenAI-Project", "anthropic-beta"])
def test_header_of_one_request_is_refused(client, script, header):
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(**ASK, extra_headers={header: "other"})
    assert script.requests == []


def test_what_frameworks_and_the_environment_add_is_no_mistake(script, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: blue\nauthorization: Bearer team")
    with spectre.sync.open_runtime(providers=[script]) as runtime:
        client = openai_client(runtime.instance()).with_options(max_retries=0, http_client=None)
        headers = {"User-Agent": "agents/1", "traceparent": "00-1-2-01"}
        reply = client.chat.completions.create(**ASK, extra_headers=headers)
    assert reply.choices[0].message.content == "Here"


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        ("test/m", "test/m"),
        ("own/test/m", "test/m"),
        ("own/test/other", "test/other"),
        ("test/other", None),
    ],
)
def test_client_with_a_model_never_leaves_that_provider(script, asked, sent):
    with serving(answer("Here")) as server:
        own = Provider("own", api="openai-chat", base_url=server.url)
        with spectre.sync.open_runtime(providers=[own, script]) as runtime:
            create = openai_client(runtime.instance(), model="own/test/m").chat.completions.create
            if sent:
                create(**ASK | {"model": asked})
            else:
                with pytest.raises(openai.BadRequestError, match='client is for "own/test/m"'):
                    create(**ASK | {"model": asked})
    assert [request.json["model"] for request in server.requests] == ([sent] if sent else [])
    assert script.requests == []


def test_client_with_a_binding_keeps_its_key():
    with serving(answer("Here")) as server:
        keys = {"api_key": "house-key", "profiles": {"tenant": "tenant-key"}}
        lab = Provider("test", api="openai-chat", base_url=server.url, **keys)
        with spectre.sync.open_runtime(providers=[lab]) as runtime:
            bound = runtime.bind("test/m", profile="tenant")
            create = openai_client(runtime.instance(), model=bound).chat.completions.create
            create(**ASK)
            with pytest.raises(openai.BadRequestError):
                create(**ASK | {"model": "test/other"})
    assert [one.headers["authorization"] for one in server.requests] == ["Bearer tenant-key"]


def test_httpx_is_whole_before_the_first_call():
    """The SDK looks into it from the caller's thread, so no other may be importing it then."""
    program = """
import sys, spectre.compat, spectre.sync
with spectre.sync.open_runtime() as runtime:
    spectre.compat.openai_client(runtime.instance())
    sys.modules["httpx"].Timeout
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
