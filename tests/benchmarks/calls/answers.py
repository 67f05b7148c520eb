"""The server's side of each load. The path says which: `/calls/LOAD/SIZE/v1/...`."""

import base64
import functools
import itertools
import json
import re

import msgspec

from tests.benchmarks import frames
from tests.benchmarks.calls import loads

_CHECK = "########"  # stands for the checksum, so that an answer is encoded only once
_STEP = "@@@@"
_JSON = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


def respond(head, body):
    _, _, load, size, _, path = head.split(b" ", 2)[1].decode().split("/", 5)
    size, request = tuple(map(int, size.split("x"))), msgspec.json.decode(body)
    if path == "embeddings":
        return _embeddings(request, size[1])
    messages = request["messages"]
    # The two clients describe a turn's tool in their own words.
    check = loads.checksum(messages, () if load == "turn" else request.get("tools", ()))
    step = sum(message["role"] == "assistant" for message in messages) + 1
    calls = load == "turn" and step < size[0]
    response = _response(load, size, path.startswith("messages"), request.get("stream"), calls)
    return response.replace(_CHECK.encode(), check.encode()).replace(_STEP.encode(), b"%04d" % step)


@functools.cache
def _response(load, size, anthropic, stream, calls):
    if calls:
        tokens = ['{"', "order", '":"', _CHECK, '"}']
    elif load == "parsed":
        tokens = re.findall(r"#+|\w+|[^\w#]{1,3}", loads.invoice(*size, _CHECK).model_dump_json())
    else:
        count = size[0] if load in ("stream", "generate") else loads.SHORT_ANSWER
        tokens = loads.answer(count, _CHECK)
    call = _STEP if calls else None
    if stream:
        events = (frames.anthropic if anthropic else frames.chat)(tokens, call)
        return frames.HEAD + frames.chunks(itertools.chain(*events)) + frames.LAST_CHUNK
    return _whole(json.dumps((_message if anthropic else _completion)(tokens, call)).encode())


def _whole(body):
    return _JSON % (len(body), body)


def _completion(tokens, call):
    message = {"role": "assistant", "content": "".join(tokens), "refusal": None}
    if call:
        function = {"name": "look_up", "arguments": message["content"]}
        calls = [{"id": f"call_{call}", "type": "function", "function": function}]
        message |= {"content": None, "tool_calls": calls}
    finish = "tool_calls" if call else "stop"
    return frames.CHAT_FIELDS | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
        "usage": frames.chat_usage(tokens),
    }


def _message(tokens, call):
    block = {"type": "text", "text": "".join(tokens)}
    if call:
        block = frames.tool_use(call) | {"input": json.loads(block["text"])}
    return frames.MESSAGE_FIELDS | {
        "content": [block],
        "stop_reason": "tool_use" if call else "end_turn",
        "usage": {"input_tokens": 9, "output_tokens": len(tokens)},
    }


@functools.cache
def _vector(number, dimensions, encoding):
    vector = loads.vector(number, dimensions)
    if encoding == "base64":
        return b'"%b"' % base64.b64encode(vector)
    return b"[%b]" % b",".join(b"%.9g" % value for value in vector)


def _embeddings(request, dimensions):
    texts, encoding = request["input"], request.get("encoding_format")
    items = b",".join(
        b'{"object":"embedding","index":%d,"embedding":%b}'
        % (index, _vector(loads.vector_number(text), dimensions, encoding))
        for index, text in enumerate(texts)
    )
    usage = b'{"prompt_tokens":%d,"total_tokens":%d}' % (len(texts) * 100, len(texts) * 100)
    return _whole(b'{"object":"list","data":[%b],"model":"m","usage":%b}' % (items, usage))
