"""A loopback server that answers as the source of SGLang 1.0.1 says it would."""

import contextlib
import json

import spectre
from spectre.adapter import Endpoint
from spectre_adapters.sglang import SGLangAdapter
from tests.support.server import serve

MODEL = "Qwen/Qwen3-8B"
END = b"data: [DONE]\n\n"
TIERS = {"device": 16, "host": 8, "storage": 4, "storage_backend": "HiCacheFile"}


def sse(document):
    return b"data: %b\n\n" % json.dumps(document).encode()


def chunk(choices=(), **fields):
    head = {"id": "5f3a", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    return sse(head | {"choices": choices} | fields)


def delta(finish=None, **fields):
    said = {"role": None, "content": None, "reasoning_content": None, "tool_calls": None} | fields
    return chunk([{"index": 0, "delta": said, "finish_reason": finish, "matched_stop": None}])


def answer(*deltas, finish="stop", tiers=None, reported=None):
    """`reported` is the figure that --enable-cache-report adds to usage."""
    usage = {"prompt_tokens": 40, "completion_tokens": 2, "total_tokens": 42}
    usage["prompt_tokens_details"] = None if reported is None else {"cached_tokens": reported}
    return [
        delta(role="assistant", content=""),
        *(deltas or (delta(content="Hé"), delta(content="llo"))),
        delta(finish),
        *([] if tiers is None else [chunk(sglext={"cached_tokens_details": tiers})]),
        chunk(usage=usage),
        END,
    ]


class StandIn:
    def __init__(self, frames=None):
        self.frames = answer() if frames is None else frames
        self.statuses = {}
        self.replies = {
            "/tokenize": {"tokens": [9, 8, 7], "count": 3, "max_model_len": 131072},
            "/model_info": {
                "model_path": MODEL,
                "served_model_name": MODEL,
                "is_generation": True,
                "weight_version": "default",
                "disaggregation_mode": "null",
            },
            "/server_info": {
                "version": "1.0.1",
                "model_path": MODEL,
                "weight_version": "default",
                "quantization": None,
                "enable_hierarchical_cache": False,
                "random_seed": 71,
                "startup_time": {"load_weight": 3.25, "scheduler_e2e": 20.5},
                "api_key": "server-secret",
                "internal_states": [{"last_gen_throughput": 0.0}],
            },
        }

    async def __call__(self, request, reply):
        if request.path != "/v1/chat/completions":
            await reply.whole(self.statuses.get(request.path, 200), self.replies[request.path])
            return
        for frame in self.frames:
            await (reply.send(frame) if isinstance(frame, bytes) else frame(reply))


@contextlib.asynccontextmanager
async def open_runtime(stand_in, suffix="", **wire):
    async with serve(stand_in) as server:
        provider = spectre.Provider("gpu", api="sglang", base_url=server.url + suffix, wire=wire)
        async with spectre.open_runtime(providers=[provider]) as runtime:
            yield runtime, server


@contextlib.asynccontextmanager
async def open_user(stand_in, suffix="", **wire):
    async with open_runtime(stand_in, suffix, **wire) as (runtime, server):
        yield runtime.instance(), server


@contextlib.asynccontextmanager
async def open_adapter(stand_in, **wire):
    async with serve(stand_in) as server:
        endpoint = Endpoint(name="gpu", base_url=server.url, api_key=lambda: "k", wire=wire)
        async with contextlib.aclosing(SGLangAdapter(endpoint)) as adapter:
            yield adapter, server
