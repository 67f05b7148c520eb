"""LangChain's own suite for chat models, on `ChatOpenAI` with Spectre's client.

The model is a script behind the real `openai-chat` adapter. It answers from what reaches it, so a
tool, a choice of tool or a schema that was lost on the way fails the test that needs it.
"""

import inspect
import json
import re

import httpx
import pytest
from langchain_openai import ChatOpenAI
from langchain_tests.integration_tests import ChatModelIntegrationTests

import spectre
import spectre.aio
import spectre.sync
from spectre.compat import openai_client

USAGE = {
    "prompt_tokens": 20,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 8},
    "completion_tokens_details": {"reasoning_tokens": 4},
}
JOKE = {"setup": "Why do cats sit on keyboards?", "punchline": "To watch the mouse."}
# The suite downloads a picture, a document and a sound. These stand in for them.
FILES = {"png": b"\x89PNG\r\n\x1a\n", "pdf": b"%PDF-1.4\n", "wav": b"RIFF\0\0\0\0WAVE"}


def deltas_for(body):
    last, choice = body["messages"][-1], body.get("tool_choice")
    tools = {one["function"]["name"]: one["function"] for one in body.get("tools", ())}
    if tools and last["role"] == "user":
        name = choice["function"]["name"] if isinstance(choice, dict) else next(iter(tools))
        quoted = re.search(r"'(.+)'", str(last["content"]))
        values = {"integer": 3, "string": quoted[1] if quoted else "Pirate"}
        fields = tools[name].get("parameters", {}).get("properties", {})
        arguments = json.dumps({key: values[field["type"]] for key, field in fields.items()})
        call = {"index": 0, "id": "c1", "function": {"name": name, "arguments": arguments}}
        return [{"tool_calls": [call]}], "tool_calls"
    text = json.dumps(JOKE) if "response_format" in body else "Hello to you too."
    return [{"content": word} for word in re.findall(r"\S+ ?", text)], "stop"


def scripted_model(request):
    deltas, finish = deltas_for(json.loads(request.content))
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    chunks = [*({"choices": [{"index": 0, **one}]} for one in choices), {"usage": USAGE}]
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return httpx.Response(200, text=events, headers={"content-type": "text/event-stream"})


def opened(face):
    lab = spectre.Provider("lab", api="openai-chat", base_url="https://lab.example/v1")
    http = httpx.AsyncClient(transport=httpx.MockTransport(scripted_model))
    return face.open_runtime(providers=[lab], http_client=http)


@pytest.fixture
def blocking_client():
    with opened(spectre.sync) as runtime:
        client = openai_client(runtime.instance())
        yield {"root_client": client, "client": client.chat.completions}


@pytest.fixture
async def async_client():
    async with opened(spectre.aio) as runtime:
        client = openai_client(runtime.instance())
        yield {"root_async_client": client, "async_client": client.chat.completions}


class TestChatOpenAI(ChatModelIntegrationTests):
    chat_model_class = ChatOpenAI
    model_override_value = "lab/other"
    supports_anthropic_inputs = True
    supports_audio_inputs = True
    supports_image_inputs = True
    supports_image_tool_message = True
    supports_image_urls = True
    supports_json_mode = True
    supports_pdf_inputs = True
    supports_pdf_tool_message = True

    @pytest.fixture(autouse=True)
    def _client_and_files(self, request, monkeypatch):
        is_async = inspect.iscoroutinefunction(request.function)
        self._client = request.getfixturevalue("async_client" if is_async else "blocking_client")
        monkeypatch.setenv("LANGCHAIN_TESTS_USER_AGENT", "unused")
        monkeypatch.setattr(
            httpx, "get", lambda url, **_: httpx.Response(200, content=FILES[url[-3:]])
        )

    @property
    def chat_model_params(self):
        unused = {"api_key": "unused", "base_url": "http://spectre.invalid"}
        return {"model": "lab/m", "stream_usage": True, **unused, **self._client}

    @property
    def supported_usage_metadata_details(self):
        details = ["cache_read_input", "reasoning_output"]
        return {"invoke": details, "stream": details}

    def invoke_with_cache_read_input(self, *, stream=False):
        model = ChatOpenAI(**self.chat_model_params)
        if not stream:
            return model.invoke("Hello")
        first, *rest = model.stream("Hello")
        return sum(rest, first)

    invoke_with_reasoning_output = invoke_with_cache_read_input
