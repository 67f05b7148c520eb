"""The vendors' variables, and where a preset's key may go. No request leaves the process."""

import anthropic
import groq
import ollama
import openai
import pytest

from spectre import Provider, SpectreError
from spectre._catalog.catalog import Catalog
from tests.catalog.test_presets import CHAT, HOSTED, call, keys

GATEWAY = "https://llm.corp.example"
OTHER = "https://other-company.example/v1"
BEARER = {"authorization": "Bearer the-key"}


@pytest.fixture
def env(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.mark.parametrize(
    ("name", "variable", "path"),
    [
        ("openai", "OPENAI_BASE_URL", CHAT),
        ("anthropic", "ANTHROPIC_BASE_URL", "/v1/messages"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "/openai/v1" + CHAT),
        ("groq", "GROQ_BASE_URL", "/openai/v1" + CHAT),
        ("gemini", "GOOGLE_GEMINI_BASE_URL", "/v1beta/models/m:streamGenerateContent?alt=sse"),
    ],
)
async def test_call_and_key_go_to_the_address_in_the_variable(name, variable, path, env):
    vendor, usual, auth = HOSTED[name]
    env(**{variable: f"{GATEWAY}/team/", f"{vendor}_API_KEY": "the-key"})
    [request], _ = await call(name)
    assert (str(request.url), keys(request)) == (f"{GATEWAY}/team{path}", auth)
    # The gateway's key is for neither the vendor itself nor another of the gateway's paths.
    for elsewhere in (usual.removesuffix(path), f"{GATEWAY}/team-b"):
        requests, error = await call(name, Provider(name, base_url=elsewhere))
        assert (requests, error.code) == ([], "missing_api_key")


@pytest.mark.parametrize(
    ("name", "sdk", "path"),
    [
        ("openai", openai.OpenAI, ""),
        ("anthropic", anthropic.Anthropic, ""),
        ("groq", groq.Groq, "/openai/v1"),
    ],
)
async def test_address_and_headers_are_those_that_the_vendors_sdk_reads(name, sdk, path, env):
    env(OPENAI_ORG_ID="org-1", OPENAI_PROJECT_ID="project-1")
    for suffix, value in [
        ("API_KEY", "the-key"),
        ("BASE_URL", GATEWAY),
        ("CUSTOM_HEADERS", "X-Team: blue:green\nno header\n X-Site : oslo"),
    ]:
        env(**{f"{name.upper()}_{suffix}": value})
    [request], _ = await call(name)
    with sdk() as client:
        assert str(request.url).startswith(str(client.base_url).rstrip("/") + path + "/")
        for header in ("X-Team", "X-Site", "OpenAI-Organization", "OpenAI-Project"):
            assert request.headers.get(header) == client.default_headers.get(header)
    assert request.headers["x-team"] == "blue:green"


async def test_declared_headers_take_precedence_and_the_variables_go_nowhere_else(env):
    env(OPENAI_API_KEY="the-key", OPENAI_ORG_ID="org-1", OPENAI_CUSTOM_HEADERS="X-Team: blue")
    [request], _ = await call("openai", Provider("openai", headers={"openai-organization": "o2"}))
    assert request.headers.get_list("openai-organization") == ["o2"]
    [request], _ = await call("openai", Provider("openai", base_url=OTHER, api_key="theirs"))
    assert not {"openai-organization", "x-team"} & request.headers.keys()


async def test_declared_key_is_not_replaced_by_a_header_from_the_environment(env):
    env(OPENAI_CUSTOM_HEADERS="Authorization: Bearer the-teams")
    [request], _ = await call("openai", Provider("openai", api_key="the-key"))
    assert request.headers["authorization"] == "Bearer the-key"


async def test_openrouter_is_told_which_application_calls(env):
    env(OPENROUTER_API_KEY="the-key", OPENROUTER_X_OPEN_ROUTER_TITLE="Notes")
    [request], _ = await call("openrouter")
    assert request.headers["x-openrouter-title"] == "Notes"
    assert "http-referer" not in request.headers


@pytest.mark.parametrize("name", sorted(HOSTED.keys() - {"azure"}))
async def test_another_address_needs_its_own_key(name, env):
    variable = f"{HOSTED[name][0]}_API_KEY"
    env(**{variable: "the-key"})
    requests, error = await call(name, Provider(name, base_url=OTHER))
    assert (requests, error.code) == ([], "missing_api_key")
    assert f"{variable} is not sent to another base_url, so pass api_key=" in error.message
    [request], _ = await call(name, Provider(name, base_url=OTHER, api_key=f"${{env:{variable}}}"))
    assert keys(request)


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "http://127.0.0.1:8080/v1"},
        {"base_url": OTHER, "api_key": ""},
        {"base_url": OTHER, "headers": {"x-api-key": "theirs"}},
        {"base_url": "https://api.openai.com.other.example/v1", "api_key": ""},
    ],
)
async def test_server_that_needs_no_key_is_called_without_the_vendors(settings, env):
    env(OPENAI_API_KEY="the-key")
    [request], _ = await call("openai", Provider("openai", **settings))
    assert (keys(request), request.headers.get("authorization")) == ({}, None)


async def test_key_goes_to_any_path_of_the_vendors_own_server(env):
    env(DEEPSEEK_API_KEY="the-key")
    beta = Provider("deepseek", base_url="https://api.deepseek.com/beta")
    [request], _ = await call("deepseek", beta)
    assert keys(request) == BEARER


@pytest.mark.parametrize(
    ("name", "variables", "auth"),
    [
        ("anthropic", {"ANTHROPIC_AUTH_TOKEN": "the-key"}, BEARER),
        (
            "anthropic",
            {"ANTHROPIC_API_KEY": "the-key", "ANTHROPIC_AUTH_TOKEN": "not the-key"},
            {"x-api-key": "the-key"},
        ),
        (
            "gemini",
            {"GOOGLE_API_KEY": "the-key", "GEMINI_API_KEY": "not the-key"},
            {"x-goog-api-key": "the-key"},
        ),
        (
            "azure",
            {"AZURE_OPENAI_AD_TOKEN": "eyJ.the-key.x", "AZURE_OPENAI_API_KEY": "not the-key"},
            {"authorization": "Bearer eyJ.the-key.x"},
        ),
        ("ollama", {"OLLAMA_HOST": "https://ollama.com", "OLLAMA_API_KEY": "the-key"}, BEARER),
    ],
)
async def test_key_is_chosen_among_the_variables_as_the_sdk_does(name, variables, auth, env):
    env(AZURE_OPENAI_ENDPOINT=GATEWAY, **variables)
    [request], _ = await call(name)
    assert keys(request) == auth


@pytest.mark.parametrize(
    "host",
    ["gpu", "gpu:1234", ":1234", "http://gpu", "https://gpu/a/", "gpu/a", "[::1]", "[::1]:1234"],
)
async def test_ollama_host_is_read_as_its_sdk_reads_it(host, env):
    env(OLLAMA_HOST=host)
    [request], _ = await call("ollama")
    with ollama.Client()._client as client:
        assert request.url == client.build_request("POST", "/api/chat").url


@pytest.mark.parametrize("host", ["0.0.0.0", "0.0.0.0:11434", "[::]:11434", " "])
def test_ollama_that_listens_on_every_interface_keeps_its_identity(host, env):
    env(OLLAMA_HOST=host)
    assert Catalog([Provider("ollama")]).in_use == {"ollama http://127.0.0.1:11434"}


@pytest.mark.parametrize(
    ("api", "variable"),
    [
        ("bedrock", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"),
        ("bedrock", "AWS_ENDPOINT_URL"),
        ("vertex-gemini", "GOOGLE_VERTEX_BASE_URL"),
        ("vertex-anthropic", "ANTHROPIC_VERTEX_BASE_URL"),
    ],
)
async def test_cloud_is_called_at_the_address_in_its_variable(api, variable, env):
    env(**{variable: GATEWAY})
    wire = {"region": "us-east-1"} if api == "bedrock" else {"project": "lab"}
    [request], _ = await call("cloud", Provider("cloud", api=api, api_key="the-key", wire=wire))
    assert request.url.host == "llm.corp.example"


def test_aws_can_be_told_to_ignore_its_address_variables(env):
    env(AWS_ENDPOINT_URL=GATEWAY, AWS_IGNORE_CONFIGURED_ENDPOINT_URLS="True")
    assert Catalog([Provider("bedrock")]).in_use == {"bedrock"}


async def test_mistyped_variable_is_named_and_nothing_is_sent(env):
    env(OPENAI_API_KEY="the-key", OPENAI_BASE_URL="llm.corp.example/v1")
    requests, error = await call("openai")
    assert (requests, error.code) == ([], "invalid_provider")
    assert "OPENAI_BASE_URL" in error.message
    [request], _ = await call("openai", Provider("openai", base_url=OTHER, api_key="theirs"))
    assert request.url.host == "other-company.example"


@pytest.mark.parametrize(
    ("url", "field"),
    [("https://eu.api.openai.com/v1", b'"max_completion_tokens"'), (GATEWAY, b'"max_tokens"')],
)
async def test_openais_own_fields_are_sent_only_to_its_own_servers(url, field, env):
    env(OPENAI_API_KEY="the-key", OPENAI_BASE_URL=url)
    [request], _ = await call("openai", max_output_tokens=5)
    assert field in request.content


def test_name_of_an_own_servers_model_is_not_taken_for_a_presets():
    own = Provider("vllm", models=["openai/gpt-oss-120b"])
    with pytest.raises(SpectreError, match='write "vllm/openai/gpt-oss-120b"'):
        Catalog([own]).check_address("openai/gpt-oss-120b", None)
    Catalog([own]).check_address("openai/gpt-4o", None)
    Catalog([own, Provider("openai")]).check_address("openai/gpt-oss-120b", None)
