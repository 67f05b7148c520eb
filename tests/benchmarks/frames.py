"""A reply in each dialect, with the fields that its vendor sends.

Each function gives the events before the tokens, one event per token, and those after.
"""

import json

LAST_CHUNK = b"0\r\n\r\n"
CHAT_FIELDS = {
    "id": "chatcmpl-B7q2LmXw4TzR9cVn1KpYd6HsJ0aEf",
    "object": "chat.completion.chunk",
    "created": 1_750_000_000,
    "model": "bench-2025-06-15",
    "service_tier": "default",
    "system_fingerprint": "fp_3c9e1a70b4",
}
MESSAGE_FIELDS = {"id": "msg_01", "type": "message", "role": "assistant", "model": "m"}
HEAD = (
    b"HTTP/1.1 200 OK\r\n"
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n"
    b"x-request-id: req_5f0c1d7e9b3a4c62\r\n\r\n"
)


def chunks(events):
    return b"".join(b"%x\r\n%b\r\n" % (len(data), data) for data in map(str.encode, events))


def _json(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _named(kind, **fields):
    return f"event: {kind}\ndata: {_json({'type': kind, **fields})}\n\n"


def chat_usage(tokens):
    return {"prompt_tokens": 9, "completion_tokens": len(tokens), "total_tokens": len(tokens) + 9}


def chat(tokens, call=None):
    """With a `call` number, the tokens are the arguments of a call of the tool `look_up`."""

    def frame(choices, usage=None, padding=""):
        fields = CHAT_FIELDS | {"choices": choices, "usage": usage, "obfuscation": padding}
        return f"data: {_json(fields)}\n\n"

    def delta(fields, finish=None):
        choice = {"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish}
        return frame([choice], padding="x7Kq2mPz9Lw4"[len(fields.get("content", "")) :])

    usage = chat_usage(tokens)
    if call is not None:
        head = {"index": 0, "id": f"call_{call}", "type": "function"}
        return (
            [
                delta(
                    {"role": "assistant", "tool_calls": [head | {"function": {"name": "look_up"}}]}
                )
            ],
            [
                delta({"tool_calls": [{"index": 0, "function": {"arguments": one}}]})
                for one in tokens
            ],
            [delta({}, "tool_calls"), frame([], usage), "data: [DONE]\n\n"],
        )
    return (
        [delta({"role": "assistant", "content": "", "refusal": None})],
        [delta({"content": token}) for token in tokens],
        [delta({}, "stop"), frame([], usage), "data: [DONE]\n\n"],
    )


def responses(tokens):
    place = {"item_id": "msg_" + "5f" * 24, "output_index": 0, "content_index": 0, "logprobs": []}
    begun = {"id": "resp_" + "3c" * 24, "status": "in_progress", "output": []}
    text = {"type": "output_text", "text": "".join(tokens)}
    whole = begun | {
        "status": "completed",
        "output": [{"type": "message", "id": place["item_id"], "content": [text]}],
        "usage": {"input_tokens": 9, "output_tokens": len(tokens)},
    }
    return (
        [_named("response.created", sequence_number=0, response=begun)],
        [
            _named("response.output_text.delta", sequence_number=number, delta=token, **place)
            for number, token in enumerate(tokens, 1)
        ],
        [_named("response.completed", sequence_number=len(tokens) + 1, response=whole)],
    )


def tool_use(call):
    return {"type": "tool_use", "id": f"toolu_{call}", "name": "look_up", "input": {}}


def anthropic(tokens, call=None):
    message = MESSAGE_FIELDS | {"content": [], "usage": {"input_tokens": 9, "output_tokens": 1}}
    usage = {"output_tokens": len(tokens)}
    if call is None:
        block, stop = {"type": "text", "text": ""}, "end_turn"
        deltas = [{"type": "text_delta", "text": token} for token in tokens]
    else:
        block, stop = tool_use(call), "tool_use"
        deltas = [{"type": "input_json_delta", "partial_json": token} for token in tokens]
    return (
        [
            _named("message_start", message=message),
            _named("content_block_start", index=0, content_block=block),
        ],
        [_named("content_block_delta", index=0, delta=delta) for delta in deltas],
        [
            _named("content_block_stop", index=0),
            _named("message_delta", delta={"stop_reason": stop}, usage=usage),
            _named("message_stop"),
        ],
    )


def gemini(tokens):
    def frame(text, count, **finish):
        candidate = {"content": {"parts": [{"text": text}], "role": "model"}, "index": 0, **finish}
        usage = {"promptTokenCount": 9, "candidatesTokenCount": count, "totalTokenCount": count + 9}
        fields = {"candidates": [candidate], "usageMetadata": usage, "responseId": "q8bXaP3mK9"}
        return f"data: {_json(fields)}\r\n\r\n"

    each = [frame(token, count) for count, token in enumerate(tokens, 1)]
    return [], each, [frame("", len(tokens), finishReason="STOP")]


def ollama(tokens):
    def line(text, **fields):
        message = {"role": "assistant", "content": text}
        stamp = "2025-06-15T12:00:00.123456789Z"
        return _json({"model": "m", "created_at": stamp, "message": message, **fields}) + "\n"

    last = line("", done=True, done_reason="stop", prompt_eval_count=9, eval_count=len(tokens))
    return [], [line(token, done=False) for token in tokens], [last]


BY_PATH = {
    b"/chat/completions": chat,
    b"/responses": responses,
    b"/messages": anthropic,
    b":streamGenerateContent": gemini,
    b"/api/chat": ollama,
}
