"""A Responses server with no socket and no memory, so that any later day can go on with a call.

The last message of a prompt says what happens to it.
"""

import contextlib
import json
import re

import httpx
import trio

import spectre
from spectre.testing import ScriptedProvider
from tests.support.cluster import open_cluster
from tests.support.fake import Fake
from tests.support.responses import Job, wire

PIECES = ["Héllo,<think>secret ", "secret</think>", ' "dear" 🐢']
ANSWER = 'Héllo, "dear" 🐢'
OPTIONS = {"model": "lab/m", "max_output_tokens": 100}
JOB = spectre.Job(task="greet", input="whole", reuse_for=86_400, **OPTIONS)


TIERED = spectre.Prices(
    input=1,
    output=2,
    fees={"web_search": "0.01"},
    tiers=[spectre.PriceTier(above=100, prices=spectre.Prices(input=10))],
)


def turns(*replies, effects=None):
    """A worker's options for turns with tools. Without `effects`, `mail` never returns."""

    @spectre.tool(approval=True)
    async def refund(order: int) -> str:
        effects.append(order)
        return "Refunded."

    async def mail() -> None:
        await trio.sleep_forever() if effects is None else effects.append("mail")

    async def look() -> dict:
        return {"state": "sent"}

    provider = ScriptedProvider(*replies, models=[spectre.Model("m", prices=TIERED)])
    return {"providers": [provider], "tools": [refund, mail, look]}


class Server:
    """`calls` holds the plan of each new request, and `resume`, `poll` or `cancel` for the rest."""

    def __init__(self):
        self.calls = []

    def handle(self, request):
        job = Job("resp_1", None, PIECES, lambda: None)
        if request.url.path.endswith("/responses"):
            last = json.dumps(json.loads(request.content)["input"][-1])
            self.calls.append(plan := re.search("whole|stall|silent|busy", last)[0])
            if plan == "busy" and self.calls.count("busy") == 1:
                return httpx.Response(429, headers={"retry-after": "50"}, json={})
            job.advance() if plan == "stall" else job.finish()
            return _stream([] if plan == "silent" else job.events, ends=plan in ("whole", "busy"))
        if after := request.url.params.get("starting_after"):
            self.calls.append("resume")
            job.finish()
            return _stream(job.events[int(after) + 1 :], ends=True)
        self.calls.append("cancel" if request.method == "POST" else "poll")
        job.advance()
        job.end("cancelled")
        return httpx.Response(200, json=job.snapshot)


def _stream(events, *, ends):
    class Body(httpx.AsyncByteStream):
        def __aiter__(self):
            return self

        async def __anext__(self):
            if events:
                return wire([events.pop(0)])
            if not ends:
                await trio.sleep_forever()
            raise StopAsyncIteration

    return httpx.Response(200, headers={"content-type": "text/event-stream"}, stream=Body())


class Sink:
    def __init__(self, refuses=None):
        self.receipts, self.payloads, self._refuses = {}, {}, refuses

    async def append(self, receipt):
        if receipt.kind == self._refuses:
            raise ConnectionError
        self.receipts[receipt.id] = receipt

    async def lookup(self, receipt_id):
        return self.receipts.get(receipt_id)

    async def put_payload(self, digest, payload):
        self.payloads[digest] = payload

    async def get_payload(self, digest):
        return self.payloads.get(digest)


@contextlib.asynccontextmanager
async def open_kept(store, server):
    lab = spectre.Provider(
        "lab",
        api="openai-responses",
        base_url="https://kept.invalid/v1",
        background=True,
        models=[spectre.Model("m", prices=spectre.Prices(input=1_000, output=2_000))],
    )
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(server.handle)) as client,
        open_cluster(Fake(), store=store, providers=[lab], http_client=client) as cluster,
    ):
        yield cluster
