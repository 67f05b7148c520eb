"""How each built-in dialect's provider would send a Script. To add one, add a row to DIALECTS."""

import json

import attrs
import httpx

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

    def chunk(delta, **choice):
        return sse(head | {"choices": [{"index": 0, "delta": delta, **choice}]})

    yield from (chunk({"reasoning_content": text}) for text in script.reasoning)
    yield from (chunk({"content": text}) for text in script.deltas)
    for index, call in enumerate(script.tool_calls):
        function = {"name": call.name, "arguments": ""}
        yield chunk({"tool_calls": [{"index": index, "id": call.id, "function": function}]})
        for piece in call.fragments:
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    if script.error:
        yield sse({"error": {"message": script.error, "type": "server_error"}})
    else:
        yield chunk({}, finish_reason=script.finish)
        usage = {
            "prompt_tokens": script.input_tokens,
            "completion_tokens": script.output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": script.cache_read_tokens,
                "cache_write_tokens": script.cache_write_tokens,
            },
            "completion_tokens_details": {"reasoning_tokens": script.reasoning_tokens},
        }
        yield sse(head | {"choices": [], "usage": usage | {"cost": float(script.cost)}})
    yield b"data: [DONE]\n\n"


def reasoning_item(text):
    summary = [{"type": "summary_text", "text": text}] if text else []
    return {"type": "reasoning", "id": "rs_1", "summary": summary}


def call_item(call, arguments):
    item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id}
    return item | {"name": call.name, "arguments": arguments}


def stored_response(script):
    response = {
        "id": script.request_id,
        "status": "completed",
        "output": [
            *([reasoning_item("".join(script.reasoning))] if script.reasoning else []),
            responses.message(script.text),
            *(call_item(call, "".join(call.fragments)) for call in script.tool_calls),
        ],
        "usage": {
            "input_tokens": script.input_tokens,
            "output_tokens": script.output_tokens,
            "input_tokens_details": {"cached_tokens": script.cache_read_tokens},
            "output_tokens_details": {"reasoning_tokens": script.reasoning_tokens},
        },
    }
    if script.error:
        error = {"code": "server_error", "message": script.error}
        return {"id": script.request_id, "status": "failed", "output": [], "error": error}
    if reason := {"length": "max_output_tokens", "content_filter": "content_filter"}.get(
        script.finish
    ):
        return response | {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return response


def openai_responses(script):
    event, stored = responses.event, stored_response(script)
    items = [
        *(
            [(reasoning_item(""), "reasoning_summary_text", script.reasoning)]
            * any(script.reasoning)
        ),
        (responses.message(""), "output_text", script.deltas),
        *((call_item(c, ""), "function_call_arguments", c.fragments) for c in script.tool_calls),
    ]
    frames = [event("created", response={"id": script.request_id, "status": "queued"})]
    for index, (item, kind, deltas) in enumerate(items):
        frames.append(event("output_item.added", output_index=index, item=item))
        frames += [event(f"{kind}.delta", output_index=index, delta=text) for text in deltas]
    return map(sse, responses.numbered([*frames, event(stored["status"], response=stored)]))


def background(request, script):
    if request.url.path.endswith("/cancel"):
        return [dump({"id": script.request_id, "status": "cancelled"})]
    if "starting_after" in request.url.params:
        return list(openai_responses(script))[int(request.url.params["starting_after"]) + 1 :]
    return [dump(stored_response(script))]


def anthropic(script):
    usage = {
        "input_tokens": script.input_tokens - script.cache_read_tokens - script.cache_write_tokens,
        "cache_read_input_tokens": script.cache_read_tokens,
        "cache_creation_input_tokens": script.cache_write_tokens,
        "output_tokens": 1,
    }
    yield sse({"type": "message_start", "message": {"id": script.request_id, "usage": usage}})
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", script.deltas)]
    if script.reasoning:
        block = {"type": "thinking", "thinking": ""}
        blocks.insert(0, (block, "thinking_delta", "thinking", script.reasoning))
    for call in script.tool_calls:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        blocks.append((block, "input_json_delta", "partial_json", call.fragments))
    for index, (block, kind, field, pieces) in enumerate(blocks):
        yield sse({"type": "content_block_start", "index": index, "content_block": block})
        for piece in pieces:
            delta = {"type": kind, field: piece}
            yield sse({"type": "content_block_delta", "index": index, "delta": delta})
        yield sse({"type": "content_block_stop", "index": index})
    if script.error:
        yield sse({"type": "error", "error": {"type": "api_error", "message": script.error}})
        return
    reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    reasons |= {"content_filter": "refusal", "pause": "pause_turn"}
    delta, usage = {"stop_reason": reasons[script.finish]}, {"output_tokens": script.output_tokens}
    yield sse({"type": "message_delta", "delta": delta, "usage": usage})
    yield sse({"type": "message_stop"})


def gemini(script):
    parts = [
        *({"text": text, "thought": True} for text in script.reasoning),
        *({"text": text} for text in script.deltas),
        *({"functionCall": {"name": c.name, "args": c.arguments}} for c in script.tool_calls),
    ]
    for count, part in enumerate(parts, 1):
        candidate = {"content": {"role": "model", "parts": [part]}, "index": 0}
        usage = {"promptTokenCount": script.input_tokens, "candidatesTokenCount": count}
        if count == len(parts) and not script.error:
            reasons = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
            candidate["finishReason"] = reasons.get(script.finish, "STOP")
            usage["candidatesTokenCount"] = script.output_tokens - script.reasoning_tokens
            usage["thoughtsTokenCount"] = script.reasoning_tokens
            usage["cachedContentTokenCount"] = script.cache_read_tokens
        frame = {"candidates": [candidate], "usageMetadata": usage, "responseId": script.request_id}
        yield b"data: %b\r\n\r\n" % dump(frame)
    if script.error:
        error = {"code": 500, "message": script.error, "status": "INTERNAL"}
        yield b"data: %b\r\n\r\n" % dump({"error": error})


def ollamas_card(request):
    """The adapter asks whether the model has vision before it sends an image."""
    return httpx.Response(200, json={}) if request.url.path == "/api/show" else None


def ollama(script):
    calls = [{"function": {"name": c.name, "arguments": c.arguments}} for c in script.tool_calls]
    for said in (
        *({"thinking": text} for text in script.reasoning),
        *({"content": text} for text in script.deltas),
        *({"tool_calls": [call]} for call in calls),
    ):
        yield dump({"message": {"role": "assistant", "content": "", **said}, "done": False}) + b"\n"
    usage = {"prompt_eval_count": script.input_tokens, "eval_count": script.output_tokens}
    ending = {"done": True, "done_reason": "stop" if calls else script.finish, **usage}
    yield dump({"error": script.error} if script.error else ending) + b"\n"


def sglang(script):
    *answer, usage, end = openai_chat(script)
    cache = {"cached_tokens_details": {"device": script.cache_read_tokens, "host": 0}}
    return [*answer, sse({"id": script.request_id, "choices": [], "sglext": cache}), usage, end]


@attrs.frozen
class Dialect:
    """`also` names the checks of optional capabilities that apply, and `lacks` those that don't."""

    api: str
    subject: Subject
    also: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()


FILTER = ("content_filter",)
WHOLE_CALLS = ("tool-fragments", "tool-progress", "broken-tool-call", "cache-write-usage")
DIALECTS = [
    Dialect(
        "anthropic",
        Subject(AnthropicAdapter, anthropic, finishes=(*FILTER, "pause")),
        lacks=("reasoning-usage",),
    ),
    Dialect(
        "gemini",
        Subject(GeminiAdapter, gemini, finishes=FILTER),
        ("incremental-usage",),
        WHOLE_CALLS,
    ),
    Dialect(
        "ollama",
        Subject(OllamaAdapter, ollama, intercept=ollamas_card),
        lacks=(*WHOLE_CALLS, "other-finishes", "cache-read-usage", "reasoning-usage"),
    ),
    Dialect(
        "openai-chat",
        Subject(OpenAIChatAdapter, openai_chat, wire={"cost_usage": True}, finishes=FILTER),
        ("cost-usage",),
    ),
    Dialect(
        "openai-responses",
        Subject(OpenAIResponsesAdapter, openai_responses, finishes=FILTER),
        lacks=("cache-write-usage",),
    ),
    Dialect(
        "openai-responses",
        Subject(
            OpenAIResponsesAdapter,
            openai_responses,
            background=True,
            follow_up=background,
            finishes=FILTER,
        ),
        ("resume", "reconcile"),
        ("cache-write-usage",),
    ),
    Dialect("sglang", Subject(SGLangAdapter, sglang, finishes=FILTER)),
]
