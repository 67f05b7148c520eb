"""Entra: the real azure-identity at a token server on loopback, and Azure on a mock transport."""

import contextlib
import functools
import json
import ssl
import sys
from urllib.parse import parse_qs

import httpx
import httpx2
import openai
import pytest
import trio
import trustme

import spectre
from spectre_adapters import _openai
from spectre_adapters._openai import entra
from tests.support.chat import frame
from tests.support.fake import raised
from tests.support.server import serve

RESOURCE = "https://res.openai.azure.com"
TOKEN = "eyJ0.claims.proof"
FILE = f"""
[providers.azure]
endpoint.base_url = "{RESOURCE}/openai/v1"
wire.entra = true
[providers.azure.profiles.app.api_key]
tenant_id = "tenant"
client_id = "the-app"
client_secret = "${{env:APP_SECRET}}"
"""


def azure(requests, refuse=()):
    def handle(request):
        requests.append(request)
        if (sent := request.headers.get("authorization")) in refuse:
            return httpx.Response(401, json={"error": {"message": f"{sent} is revoked"}})
        if request.url.path.endswith("/responses"):
            return httpx.Response(200, text='data: {"type":"response.completed","response":{}}\n\n')
        return httpx.Response(200, content=frame("ok", finish="stop"))

    return httpx.AsyncClient(transport=httpx.MockTransport(handle))


@pytest.mark.parametrize("secret", [TOKEN, "an-api-key"])
@pytest.mark.parametrize(
    ("api", "base", "sdk_address"),
    [
        ("openai-chat", "/openai/deployments/m?api-version=V", {"azure_endpoint": RESOURCE}),
        ("openai-responses", "/openai?api-version=V", {"azure_endpoint": RESOURCE}),
        ("openai-responses", "/openai/v1?api-version=V", {"base_url": f"{RESOURCE}/openai/v1"}),
    ],
)
async def test_a_request_is_the_one_that_the_sdk_builds(api, base, sdk_address, secret):
    requests, turns = [], [{"role": "user", "content": "hi"}]
    provider = spectre.Provider("azure", api=api, base_url=RESOURCE + base, api_key=lambda: secret)
    async with (
        azure(requests) as client,
        spectre.open_runtime(providers=[provider], http_client=client) as runtime,
    ):
        await runtime.instance().generate("hi", model="azure/m", max_output_tokens=50)
    mock = httpx2.MockTransport(lambda request: requests.append(request) or httpx2.Response(200))
    key = {"azure_ad_token_provider": lambda: secret} if secret == TOKEN else {"api_key": secret}
    with openai.AzureOpenAI(
        api_version="V", http_client=httpx2.Client(transport=mock), **sdk_address, **key
    ) as sdk:
        if api == "openai-chat":
            usage = {"include_usage": True}
            stream = sdk.chat.completions.create(
                model="m",
                messages=turns,
                max_completion_tokens=50,
                stream=True,
                stream_options=usage,
            )
        else:
            stream = sdk.responses.create(
                model="m",
                input=[{"type": "message", **turns[0]}],
                max_output_tokens=50,
                stream=True,
                store=False,
            )
        stream.close()

    def essence(request):
        headers = [request.headers.get(n) for n in ("authorization", "api-key", "content-type")]
        return request.method, str(request.url), headers, json.loads(request.content)

    ours, theirs = map(essence, requests)
    assert ours == theirs


@pytest.fixture
def deployed(tmp_path, monkeypatch):
    """Only the workload identity is tried, so nothing looks for a metadata service."""

    @contextlib.asynccontextmanager
    async def deployed(*failures, refuse=()):
        async def handler(request, reply):
            if request.method == "GET":
                tenant = f"{server.url}/tenant"
                paths = {"authorization_endpoint": "authorize", "token_endpoint": "token"}
                found = {name: f"{tenant}/oauth2/v2.0/{path}" for name, path in paths.items()}
                return await reply.whole(200, found | {"issuer": f"{tenant}/v2.0"})
            forms.append(parse_qs(request.body.decode()))
            if len(forms) <= len(failures):
                said = {"error": "no", "error_description": "AADSTS700024: bad the-assertion"}
                return await reply.whole(failures[len(forms) - 1], said)
            token = {"access_token": f"token-{len(forms)}", "token_type": "Bearer"}
            return await reply.whole(200, token | {"expires_in": 3600})

        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        (tmp_path / "assertion").write_text("the-assertion")
        (tmp_path / "spectre.toml").write_text(FILE)
        # Or it would ask Microsoft whether this server is one of its own.
        local = functools.partial(entra.ClientSecretCredential, disable_instance_discovery=True)
        monkeypatch.setattr(entra, "ClientSecretCredential", local)
        forms, requests = [], []
        async with serve(handler, context) as server, azure(requests, refuse) as client:
            for name, value in {
                "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential",
                "AZURE_AUTHORITY_HOST": server.url,
                "AZURE_TENANT_ID": "tenant",
                "AZURE_CLIENT_ID": "the-pod",
                "AZURE_FEDERATED_TOKEN_FILE": tmp_path / "assertion",
                "REQUESTS_CA_BUNDLE": tmp_path / "ca.pem",
                "APP_SECRET": "the-secret",
            }.items():
                monkeypatch.setenv(name, str(value))
            async with spectre.open_runtime(
                tmp_path / "spectre.toml",
                http_client=client,
                retry=spectre.Retry(initial_delay=0.001),
            ) as runtime:
                yield (
                    functools.partial(runtime.instance().generate, "hi", model="azure/m"),
                    forms,
                    requests,
                )

    return deployed


async def test_calls_share_one_sign_in_and_a_key_is_not_sent(deployed, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "an-api-key")
    async with deployed() as (ask, forms, requests), trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(ask)
    assert [form["scope"] for form in forms] == [["https://cognitiveservices.azure.com/.default"]]
    sent = [(r.headers["authorization"], r.headers.get("api-key")) for r in requests]
    assert sent == [("Bearer token-1", None)] * 3


async def test_a_profile_may_be_a_service_principal(deployed):
    async with deployed() as (ask, forms, requests):
        await ask(profile="app")
    assert [(f["client_id"], f["client_secret"]) for f in forms] == [(["the-app"], ["the-secret"])]
    assert requests[0].headers["authorization"] == "Bearer token-1"


async def test_a_refused_token_is_replaced_once_and_never_shown(deployed):
    async with deployed(refuse=["Bearer token-1", "Bearer token-2"]) as (ask, forms, requests):
        error = await raised(ask())
    assert (error.code, len(forms), len(requests)) == ("provider_auth_failed", 2, 2)
    assert "Bearer [redacted] is revoked" in error.message


async def test_a_busy_entra_is_tried_again(deployed):
    async with deployed(503) as (ask, _, _):
        result = await ask()
    assert [attempt.dispatch for attempt in result.attempts] == ["not_sent", "answered"]


async def test_a_denied_sign_in_gives_entras_code_and_none_of_its_words(deployed):
    async with deployed(400) as (ask, _, requests):
        error = await raised(ask())
    assert (error.code, error.retryable, requests) == ("missing_api_key", False, [])
    assert "(AADSTS700024)" in error.message
    assert "the-assertion" not in error.message


async def test_a_missing_extra_says_what_to_install(deployed, monkeypatch):
    async with deployed() as (ask, _, _):
        monkeypatch.delattr(_openai, "entra")
        monkeypatch.setitem(sys.modules, entra.__name__, None)
        error = await raised(ask())
    assert (error.code, error.dispatch) == ("missing_extra", "not_sent")
    assert ".[azure]" in error.message
