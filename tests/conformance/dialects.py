"""How each built-in dialect's provider would send a Script. To add one, add a row to DIALECTS."""

import json

import attrs

from spectre_adapters.anthropic import AnthropicAdapter
from spectre_adapters.gemini import GeminiAdapter
from spectre_adapters.ollama import OllamaAdapter
from spectre_adapters.openai_chat import OpenAIChatAdapter
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from spectre_adapters.sglang import SGLangAdapter
from spectre_conformance import Subject
from tests.support import responses


def dump(frame):
    return json.dumps(frame, ensure_ascii=False).encode()


def sse(frame):
    name = b"event: %b\n" % frame["type"].encode() if "type" in frame else b""
    return name + b"data: %b\n\n" % dump(frame)


def openai_chat(script):
    head = {"id": script.request_id}
    for text in script.deltas:
        yield sse(head | {"choices": [{"index": 0, "delta": {"content": text}}]})
    yield sse(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": script.finish}]})
    usage = {"prompt_tokens": script.input_tokens, "completion_tokens": script.output_tokens}
    yield sse(head | {"choices": [], "usage": usage | {"cost": float(script.cost)}})
    yield b"data: [DONE]\n\n"


def stored_response(script):
    response = {
        "id": script.request_id,
        "status": "completed",
        "output": [responses.message(script.text)],
        "usage": {"input_tokens": script.input_tokens, "output_tokens": script.output_tokens},
    }
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return response | cut if script.finish == "length" else response


def openai_responses(script):
    event, stored = responses.event, stored_response(script)
    frames = [
        event("created", response={"id": script.request_id, "status": "queued"}),
        event("output_item.added", output_index=0, item=responses.message("")),
        *(event("output_text.delta", output_index=0, delta=text) for text in script.deltas),
        event(stored["status"], response=stored),
    ]
    return map(sse, responses.numbered(frames))


def background(request, script):
    if request.url.path.endswith("/cancel"):
        return [dump({"id": script.request_id, "status": "cancelled"})]
    if "starting_after" in request.url.params:
        return list(openai_responses(script))[int(request.url.params["starting_after"]) + 1 :]
    return [dump(stored_response(script))]


def anthropic(script):
    usage = {"input_tokens": script.input_tokens, "output_tokens": 1}
    yield sse({"type": "message_start", "message": {"id": script.request_id, "usage": usage}})
    block = {"type": "text", "text": ""}
    yield sse({"type": "content_block_start", "index": 0, "content_block": block})
    for text in script.deltas:
        delta = {"type": "text_delta", "text": text}
        yield sse({"type": "content_block_delta", "index": 0, "delta": delta})
    yield sse({"type": "content_block_stop", "index": 0})
    delta = {"stop_reason": "max_tokens" if script.finish == "length" else "end_turn"}
    usage = {"output_tokens": script.output_tokens}
    yield sse({"type": "message_delta", "delta": delta, "usage": usage})
    yield sse({"type": "message_stop"})


def gemini(script):
    for count, text in enumerate(script.deltas, 1):
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "index": 0}
        usage = {"promptTokenCount": script.input_tokens, "candidatesTokenCount": count}
        if count == len(script.deltas):
            candidate["finishReason"] = "MAX_TOKENS" if script.finish == "length" else "STOP"
            usage["candidatesTokenCount"] = script.output_tokens
        frame = {"candidates": [candidate], "usageMetadata": usage, "responseId": script.request_id}
        yield b"data: %b\r\n\r\n" % dump(frame)


def ollama(script):
    for text in script.deltas:
        yield dump({"message": {"role": "assistant", "content": text}, "done": False}) + b"\n"
    usage = {"prompt_eval_count": script.input_tokens, "eval_count": script.output_tokens}
    yield dump({"done": True, "done_reason": script.finish, **usage}) + b"\n"


def sglang(script):
    *answer, usage, end = openai_chat(script)
    cache = {"cached_tokens_details": {"device": 3, "host": 0}}
    return [*answer, sse({"id": script.request_id, "choices": [], "sglext": cache}), usage, end]


@attrs.frozen
class Dialect:
    """`also` names the checks of optional capabilities that apply to it."""

    api: str
    subject: Subject
    also: tuple[str, ...] = ()


DIALECTS = [
    Dialect("anthropic", Subject(AnthropicAdapter, anthropic)),
    Dialect("gemini", Subject(GeminiAdapter, gemini), ("incremental-usage",)),
    Dialect("ollama", Subject(OllamaAdapter, ollama)),
    Dialect(
        "openai-chat",
        Subject(OpenAIChatAdapter, openai_chat, wire={"cost_usage": True}),
        ("cost-usage",),
    ),
    Dialect("openai-responses", Subject(OpenAIResponsesAdapter, openai_responses)),
    Dialect(
        "openai-responses",
        Subject(OpenAIResponsesAdapter, openai_responses, background=True, follow_up=background),
        ("resume", "reconcile"),
    ),
    Dialect("sglang", Subject(SGLangAdapter, sglang)),
]
