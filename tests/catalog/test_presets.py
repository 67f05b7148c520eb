import json
from pathlib import Path

import httpx
import pytest

import spectre
from spectre import Provider, SpectreError
from spectre._catalog.presets import PRESETS

CHAT = "/chat/completions"
AZURE = "https://mine.openai.azure.com/openai/v1"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/m:streamGenerateContent?alt=sse"
BEARER = {"authorization": "Bearer the-key"}
HOSTED = {
    "anthropic": ("ANTHROPIC", "https://api.anthropic.com/v1/messages", {"x-api-key": "the-key"}),
    "ark": ("ARK", "https://ark.cn-beijing.volces.com/api/v3" + CHAT, BEARER),
    "azure": ("AZURE_OPENAI", AZURE + CHAT, {"api-key": "the-key"}),
    "deepseek": ("DEEPSEEK", "https://api.deepseek.com" + CHAT, BEARER),
    "gemini": ("GEMINI", GEMINI, {"x-goog-api-key": "the-key"}),
    "groq": ("GROQ", "https://api.groq.com/openai/v1" + CHAT, BEARER),
    "kimi": ("MOONSHOT", "https://api.moonshot.ai/v1" + CHAT, BEARER),
    "minimax": (
        "MINIMAX",
        "https://api.minimax.io/anthropic/v1/messages",
        {"x-api-key": "the-key"},
    ),
    "mistral": ("MISTRAL", "https://api.mistral.ai/v1" + CHAT, BEARER),
    "openai": ("OPENAI", "https://api.openai.com/v1" + CHAT, BEARER),
    "openrouter": ("OPENROUTER", "https://openrouter.ai/api/v1" + CHAT, BEARER),
}
SELF_HOSTED = {
    "llamacpp": "http://127.0.0.1:8080/v1" + CHAT,
    "ollama": "http://127.0.0.1:11434/api/chat",
    "sglang": "http://127.0.0.1:30000/v1" + CHAT,
    "vllm": "http://127.0.0.1:8000/v1" + CHAT,
}
# These have tests of their own, which keep their SDKs from looking for real credentials.
CLOUDS = ("bedrock", "vertex", "vertex-anthropic")


async def call(name, *providers, **options):
    """The requests that a call made, none of which leaves the process, and its error."""
    requests = []

    def refuse(request):
        requests.append(request)
        return httpx.Response(400)

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(refuse)) as client,
        spectre.open_runtime(providers=providers, http_client=client) as runtime,
    ):
        with pytest.raises(SpectreError) as caught:
            await runtime.instance().generate("Hello", model=f"{name}/m", **options)
    return requests, caught.value


def declared(name):
    return [Provider("azure", base_url=AZURE)] if name == "azure" else []


def keys(request):
    return {name: value for name, value in request.headers.items() if "the-key" in value}


def test_every_preset_is_tested_and_documented():
    assert set(PRESETS) == {*HOSTED, *SELF_HOSTED, *CLOUDS, "local"}
    page = (Path(__file__).parents[2] / "docs" / "providers.md").read_text()
    for name, preset in PRESETS.items():
        row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        facts = filter(None, (preset.api, preset.base_url, preset.key_variable))
        assert [fact for fact in facts if f"`{fact}`" not in row] == []


@pytest.mark.parametrize("name", HOSTED)
async def test_hosted_preset_needs_its_key_and_sends_it_to_its_address(name, monkeypatch):
    vendor, url, auth = HOSTED[name]
    requests, error = await call(name, *declared(name))
    assert (requests, error.code) == ([], "missing_api_key")
    assert f"set {vendor}_API_KEY" in error.message
    monkeypatch.setenv(f"{vendor}_API_KEY", "the-key")
    [request], _ = await call(name, *declared(name))
    assert (str(request.url), keys(request)) == (url, auth)


@pytest.mark.parametrize("name", SELF_HOSTED)
async def test_self_hosted_preset_needs_no_key_but_takes_one(name):
    [request], _ = await call(name)
    assert (str(request.url), request.headers.get("authorization")) == (SELF_HOSTED[name], None)
    [request], _ = await call(name, Provider(name, api_key="the-key"))
    assert keys(request) == BEARER


async def test_azure_asks_for_its_address(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "the-key")
    requests, error = await call("azure")
    assert (requests, error.code) == ([], "invalid_provider")
    assert "base_url" in error.message


@pytest.mark.parametrize(
    ("name", "options", "fields"),
    [
        *(
            (name, {"max_output_tokens": 5}, {"max_completion_tokens": 5, "max_tokens": None})
            for name in ("ark", "azure", "groq", "kimi", "openai")
        ),
        *((name, {"top_k": 3}, {"top_k": 3}) for name in ("llamacpp", "openrouter", "vllm")),
        ("mistral", {"seed": 1}, {"random_seed": 1, "seed": None, "stream_options": None}),
        ("minimax", {"output_schema": {"type": "string"}}, {"output_config": None}),
        ("deepseek", {"output_schema": {}}, {"response_format": {"type": "json_object"}}),
    ],
)
async def test_preset_words_a_request_as_its_vendor_wants(name, options, fields):
    provider = Provider(name, base_url=AZURE if name == "azure" else None, api_key="the-key")
    [request], _ = await call(name, provider, **options)
    body = json.loads(request.content)
    assert {field: body.get(field) for field in fields} == fields


@pytest.mark.parametrize("option", [{"stop": "END"}, {"top_k": 3}])
async def test_option_that_minimax_would_ignore_is_rejected(option):
    requests, error = await call("minimax", Provider("minimax", api_key="the-key"), **option)
    assert (requests, error.code) == ([], "request_rejected")
