"""Zenith, a made-up provider that can say everything in a Script. Two adapters speak to it."""

import json

from spectre_conformance import Subject

REASONS = {"stop": "done", "length": "limit", "tool_calls": "tools", "content_filter": "blocked"}


def frames(script):
    yield {"id": script.request_id}
    yield from ({"thought": text} for text in script.reasoning)
    yield from ({"text": text} for text in script.deltas)
    for index, call in enumerate(script.tool_calls):
        yield {"call": {"index": index, "id": call.id, "name": call.name}}
    # The fragments of parallel calls take turns.
    for turn in range(max((len(call.fragments) for call in script.tool_calls), default=0)):
        for index, call in enumerate(script.tool_calls):
            for piece in call.fragments[turn : turn + 1]:
                yield {"call": {"index": index, "arguments": piece}}
    if script.error:
        yield {"error": {"message": script.error}}
    else:
        yield {"reason": REASONS[script.finish]}
        cached = script.cache_read_tokens + script.cache_write_tokens
        yield {
            "usage": {
                "fresh": script.input_tokens - cached,
                "cache_read": script.cache_read_tokens,
                "cache_write": script.cache_write_tokens,
                "visible": script.output_tokens - script.reasoning_tokens,
                "thought": script.reasoning_tokens,
            }
        }
    yield {"end": True}


def encode(script):
    return [f"data: {json.dumps(one, ensure_ascii=False)}\n\n".encode() for one in frames(script)]


def subject(adapter, **options):
    return Subject(adapter, encode, model="zenith-1", finishes=["content_filter"], **options)
