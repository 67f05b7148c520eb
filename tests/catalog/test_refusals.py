import httpx
import pytest

import spectre
from spectre import Message, Provider, SpectreError
from tests.support.fake import DONE, Fake, open_lab, raised, refusal


@pytest.mark.parametrize(
    ("prompt", "options", "code", "words"),
    [
        ("hi", {"model": "m"}, "invalid_request", '"provider/name"'),
        ("hi", {"model": None}, "invalid_request", '"provider/name"'),
        ("hi", {"model": "lap/m"}, "unknown_provider", 'did you mean "lab"'),
        ("hi", {"model": "lab/mm"}, "unknown_model", 'did you mean "m"'),
        ("hi", {"max_tokens": 5}, "invalid_request", 'did you mean "max_output_tokens"'),
        ("hi", {"max_output_tokens": 0}, "invalid_request", "max_output_tokens"),
        ("hi", {"max_output_tokens": 101}, "request_rejected", "maximum is 100"),
        ("hi", {"temperature": float("nan")}, "invalid_request", "temperature"),
        ("hi", {"seed": 1}, "request_rejected", "seed"),
        ("hi", {"budget": 5}, "invalid_request", "spectre.Budget"),
        ("hi", {"run_id": ""}, "invalid_request", "run_id"),
        ("hi", {"run_id": "a\0b"}, "invalid_request", "run_id"),
        ("hi", {"guard": print}, "invalid_request", "registered"),
        ("hi", {"tool_choice": "x"}, "invalid_request", "needs tools"),
        (
            "hi",
            {"tools": [spectre.Tool("t", parameters={"a": print})]},
            "invalid_request",
            "not JSON",
        ),
        ("hi", {"output_schema": {"type": "thing"}}, "invalid_request", "not a JSON Schema"),
        (" ", {}, "invalid_request", "empty"),
        (b"hi", {}, "invalid_request", "a string or a list"),
        ("\ud800", {}, "invalid_request", "surrogate"),
        (["hi"], {}, "invalid_request", "messages[0] is malformed"),
        ([{"role": "user"}], {}, "invalid_request", "messages[0] lacks 'content'"),
        ([{"role": "bot", "content": "x"}], {}, "invalid_request", "role must be one of"),
        ([{"role": "user", "contents": "x"}], {}, "invalid_request", 'did you mean "content"'),
    ],
)
async def test_a_bad_call_is_refused_with_its_cause(prompt, options, code, words):
    async with open_lab([DONE], models=[spectre.Model("m", max_output_tokens=100)]) as lab:
        error = await raised(lab.stream(prompt, **options))
        assert await lab.user.runs() == []
    assert error.code == code
    assert words in error.message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "needs api="),
        ({"api": "openai_chat"}, 'did you mean "openai-chat"'),
        ({"api": "openai-chat", "base_url": "localhost:8080"}, "whole URL"),
        ({"api": "openai-chat", "base_url": "http://h:port"}, "whole URL"),
        ({"api": "openai-chat", "base_url": "http://me:hunter2@h"}, "user name"),
        ({"api": "openai-chat", "models": ["m", "m"]}, "twice"),
    ],
)
async def test_a_bad_provider_is_refused_when_the_runtime_opens(settings, words):
    with pytest.raises(SpectreError, match=words) as caught:
        async with spectre.open_runtime(providers=[Provider("lab", **settings)]):
            pass
    assert "hunter2" not in caught.value.message


async def authorization(*providers, model):
    """What the call would have sent. No socket is opened."""
    requests = []

    def answer(request):
        requests.append(request)
        return httpx.Response(400, text="enough")

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client,
        spectre.open_runtime(providers=providers, http_client=client) as runtime,
    ):
        error = await raised(runtime.instance().generate("hi", model=model))
    return (str(requests[0].url), requests[0].headers.get("authorization")) if requests else error


async def test_a_preset_supplies_its_endpoint_and_key_variable(monkeypatch):
    error = await authorization(model="openai/m")
    assert error.message == 'provider "openai" has no key: set OPENAI_API_KEY or pass api_key='
    monkeypatch.setenv("OPENAI_API_KEY", "sk-one\n")
    sent = await authorization(model="openai/m")
    assert sent == ("https://api.openai.com/v1/chat/completions", "Bearer sk-one")


async def test_a_preset_at_another_address_needs_no_key():
    provider = Provider("openai", base_url="http://127.0.0.1:9/v1/")
    sent = await authorization(provider, model="openai/org/m")
    assert sent == ("http://127.0.0.1:9/v1/chat/completions", None)


async def test_a_key_goes_over_plain_http_only_on_opt_in():
    settings = {"api": "openai-chat", "base_url": "http://lab.test/v1", "api_key": "k"}
    error = await authorization(Provider("lab", **settings), model="lab/m")
    assert error.code == "insecure_endpoint"
    sent = await authorization(Provider("lab", **settings, allow_http=True), model="lab/m")
    assert sent[1] == "Bearer k"


async def test_a_key_that_would_break_a_header_is_refused_unshown():
    provider = Provider("openai", api_key="sk-a\r\nx: y")
    error = await authorization(provider, model="openai/m")
    assert error.code == "invalid_api_key"
    assert "sk-a" not in error.message + repr(provider)


async def test_keys_are_scrubbed_from_a_providers_words():
    echo = refusal(401, retryable=False)
    echo.message = "bad key sk-123456 and token-abcdef"
    fake = Fake(echo, api_key="sk-123456", headers={"X-Auth": "token-abcdef"})
    async with open_lab(fake=fake) as lab:
        assert (await lab.failure()).message == "bad key [redacted] and [redacted]"


async def test_chat_completions_dicts_are_messages():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,eA=="}}
    async with open_lab([DONE]) as lab:
        await lab.generate(
            [
                {"role": "user", "content": [{"type": "text", "text": "see"}, image]},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": "2"},
            ],
            tools=[{"type": "function", "function": {"name": "f", "description": "d"}}],
        )
    request = lab.fake.calls[0].request
    assert request.tools == (spectre.Tool("f", "d"),)
    assert request.messages == (
        Message("user", ["see", spectre.Image(data=b"x", media_type="image/png")]),
        Message("assistant", spectre.ToolCall("c", "f", {"a": 1})),
        Message("tool", spectre.ToolResult("c", "2")),
    )
