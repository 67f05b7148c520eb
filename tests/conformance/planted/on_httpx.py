"""A sound adapter for Zenith on raw httpx. `bugs.py` plants its faults in this source."""

import contextlib
import json

import httpx
import trio

from spectre import (
    Decision,
    Dispatch,
    Disposition,
    Finish,
    SpectreError,
    Text,
    ToolCall,
    Usage,
)
from spectre.adapter import (
    Adapter,
    Capability,
    Decoder,
    Descriptor,
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderFailed,
    ProviderReasoning,
    ProviderStarted,
    ProviderUsage,
    Transport,
)

FINISHES = {"done": "stop", "limit": "length", "tools": "tool_calls", "blocked": "content_filter"}
TRANSIENT = {408, 429, 500, 502, 503, 504, 529}
MAY_HAVE_RUN = {502, 504, 520, 522, 524, 527}


def overflow():
    return SpectreError("provider_stream_overflow", "Zenith sent too much at once")


class ZenithDecoder(Decoder):
    def __init__(self, bounds):
        self.bounds = bounds
        self.rest = b""
        self.events = []
        self.calls = {}
        self.reason = None
        self.started = self.ended = False

    def feed(self, item):
        if len(item) > self.bounds.max_transport_chunk_bytes:
            raise overflow()
        *blocks, self.rest = (self.rest + item).split(b"\n\n")
        for block in blocks:
            if len(block) > self.bounds.max_parser_residual_bytes:
                raise overflow()
            if block.startswith(b"data:") and not self.ended:
                self.parse(block[5:])
        if len(self.rest.rstrip(b"\n")) > self.bounds.max_parser_residual_bytes:
            raise overflow()
        return self.more()

    def parse(self, data):
        try:
            self.read(json.loads(data))
        except ValueError:
            raise SpectreError("provider_protocol_error", "Zenith sent broken JSON") from None

    def read(self, frame):
        if not self.started:
            self.started = True
            self.events.append(ProviderStarted(frame.get("id")))
        self.output(ProviderReasoning, frame.get("thought", ""))
        self.output(ProviderDelta, frame.get("text", ""))
        if piece := frame.get("call"):
            call = self.calls.setdefault(piece["index"], {**piece, "arguments": ""})
            call["arguments"] += piece.get("arguments", "")
            self.output(ProviderArguments, piece.get("arguments", ""))
        if counts := frame.get("usage"):
            usage = Usage(
                input_tokens=counts["fresh"] + counts["cache_read"] + counts["cache_write"],
                output_tokens=counts["visible"] + counts["thought"],
                cache_read_tokens=counts["cache_read"],
                cache_write_tokens=counts["cache_write"],
                reasoning_tokens=counts["thought"],
            )
            self.events.append(ProviderUsage(usage))
        self.reason = frame.get("reason", self.reason)
        if "error" in frame:
            self.end(ProviderFailed(SpectreError("provider_error", frame["error"]["message"])))
        elif frame.get("end"):
            self.complete()

    def output(self, kind, text):
        data, size = text.encode(), self.bounds.max_delta_bytes
        self.events += [kind(data[at : at + size]) for at in range(0, len(data), size)]

    def complete(self):
        calls = tuple(
            ToolCall(call["id"], call["name"], json.loads(call["arguments"] or "{}"))
            for call in self.calls.values()
        )
        if self.reason not in (None, *FINISHES):
            raise SpectreError("provider_error", f"Zenith gave up: {self.reason}")
        self.end(ProviderCompleted(Finish(FINISHES.get(self.reason, "stop")), calls))

    def end(self, event):
        self.ended = True
        self.events.append(event)

    def more(self):
        size = self.bounds.max_events_per_item
        batch, self.events = self.events[:size], self.events[size:]
        return batch

    def finish(self):
        return ()


class Body(Transport):
    def __init__(self, response, limit):
        self.response, self.limit, self.held = response, limit, b""
        self.chunks = response.aiter_bytes()

    async def receive(self):
        try:
            self.held = self.held or await anext(self.chunks, b"")
        except httpx.HTTPError as error:
            raise SpectreError("provider_truncated", "broke off", retryable=True) from error
        item, self.held = self.held[: self.limit], self.held[self.limit :]
        return item or None

    async def aclose(self):
        with trio.CancelScope(shield=True):
            await self.response.aclose()


async def refusal(response):
    status, wait = response.status_code, response.headers.get("retry-after", "")
    async with contextlib.aclosing(Body(response, 2000)) as body:
        words = (await body.receive() or b"").decode(errors="replace")
    return SpectreError(
        "provider_error",
        f"Zenith answered {status}: {words}",
        dispatch=Dispatch.UNKNOWN if status in MAY_HAVE_RUN else Dispatch.REFUSED,
        retryable=status in TRANSIENT,
        status=status,
        retry_after=float(wait) if wait.isdigit() else None,
    )


class Zenith(Adapter):
    fields = frozenset({"messages", "system", "max_output_tokens", "seed", "tools"})

    def __init__(self, endpoint):
        super().__init__(endpoint)
        # The tests have no TLS, and loading the certificates would take most of their time.
        self.own = httpx.AsyncClient(verify=False, timeout=httpx.Timeout(None, connect=10))
        self.client = endpoint.http_client or self.own

    def capabilities(self, model):
        return {Capability.STREAM, Capability.PULL_TRANSPORT}

    def compile(self, request):
        body = {
            "model": request.model,
            "system": request.system,
            "turns": [{"role": turn.role.value, "text": turn.text} for turn in request.messages],
            "limit": request.max_output_tokens,
            "seed": request.seed,
            "tools": [[tool.name, tool.description, tool.parameters] for tool in request.tools],
        }
        decisions = [
            Decision(f"messages[{at}]", Disposition.REJECTED, "Zenith takes text only")
            for at, turn in enumerate(request.messages)
            if not all(isinstance(part, Text) for part in turn.content)
        ]
        return Descriptor(path="/chat", body=body, decisions=decisions)

    def decoder(self, descriptor, bounds, cursor=None):
        return ZenithDecoder(bounds)

    async def open(self, descriptor, bounds):
        response = await self.send(descriptor)
        if not response.is_success:
            raise await refusal(response)
        return Body(response, bounds.max_transport_chunk_bytes)

    async def send(self, descriptor):
        url = self.endpoint.base_url + descriptor.path
        headers = {"authorization": f"Bearer {self.endpoint.api_key()}", **self.endpoint.headers}
        request = self.client.build_request("POST", url, headers=headers, json=descriptor.body)
        try:
            return await self.client.send(request, stream=True, follow_redirects=False)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise SpectreError(
                "provider_unreachable", "no connection", dispatch=Dispatch.NOT_SENT, retryable=True
            ) from error
        except httpx.HTTPError as error:
            raise SpectreError(
                "provider_disconnected", "no answer", dispatch=Dispatch.UNKNOWN, retryable=True
            ) from error

    async def aclose(self):
        await self.own.aclose()
