"""Calls to a preset's own address, which a mock transport answers, and the vendors' replies."""

import contextlib
import json

import httpx

import spectre
from tests.support import clouds
from tests.support.recordings import sse

_WIRES = {
    "bedrock": {"region": "us-east-1"},
    "vertex": {"project": "p", "location": "global"},
    "vertex-anthropic": {"project": "p", "location": "global"},
}


def preset(model, **more):
    """The provider of a model's address, with a made-up key."""
    name = model.partition("/")[0]
    wire = _WIRES.get(name, {}) | more.pop("wire", {})
    return spectre.Provider(name, api_key="made-up", wire=wire, **more)


@contextlib.asynccontextmanager
async def answering(provider, *replies, **options):
    """An Instance whose calls get these replies in order, and the bodies that it has sent."""
    sent = []

    def answer(request):
        sent.append(json.loads(request.content))
        reply = replies[len(sent) - 1]
        return reply if isinstance(reply, httpx.Response) else httpx.Response(200, content=reply)

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client,
        spectre.open_runtime(providers=[provider], http_client=client, **options) as runtime,
    ):
        yield runtime.instance(), sent


def text(words):
    return {"type": "text", "text": words}


def thought(signature):
    return {"type": "thinking", "thinking": "Hm.", "signature": signature}


def call(id, name="tide", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _reason(blocks):
    return "tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn"


def claude(*blocks, reason=None):
    """A Messages stream. An `input` comes as a delta, as it does from Anthropic."""
    events = [{"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 9}}}]
    for index, block in enumerate(blocks):
        opening = block | {"input": {}} if "input" in block else block
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        if "input" in block:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    end = {"delta": {"stop_reason": reason or _reason(blocks)}, "usage": {"output_tokens": 5}}
    return sse(*events, {"type": "message_delta", **end}, {"type": "message_stop"})


def converse(*blocks):
    """The same blocks as a ConverseStream reply."""
    stream = clouds.BEGINNING
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            stream += clouds.delta(index, text=block["text"])
        elif block["type"] == "thinking":
            signed = {"text": block["thinking"], "signature": block["signature"]}
            stream += clouds.delta(index, reasoningContent=signed)
        else:
            use = {"toolUseId": block["id"], "name": block["name"], "type": block["type"]}
            stream += clouds.start(index, toolUse=use)
            stream += clouds.delta(index, toolUse={"input": json.dumps(block["input"])})
        stream += clouds.stop(index)
    return stream + clouds.ending(_reason(blocks))


def gemini(*parts, reason="STOP", **more):
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": reason, **more}
    usage = {"promptTokenCount": 9, "candidatesTokenCount": 5}
    return (
        b"data: %b\n\n" % json.dumps({"candidates": [candidate], "usageMetadata": usage}).encode()
    )
