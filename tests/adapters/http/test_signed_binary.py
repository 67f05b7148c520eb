"""A signed API with a binary stream, on the kit's public names alone."""

import contextlib
import functools
import hmac
import json

import httpx
import pytest
import trio

import spectre
from spectre import Credential, Finish, SpectreError
from spectre.adapter import Bounds, Descriptor, ProviderFailed
from spectre_adapters.http import Frame, FrameDecoder, Framing, HttpAdapter, protocol_error
from tests.support.fake import raised
from tests.support.server import serve

SECRET = "signing-secret"


def packed(kind, **fields):
    payload = json.dumps(fields).encode()
    return kind + len(payload).to_bytes(2) + payload


class Packets(Framing):
    held = b""

    def feed(self, chunk):
        self.held += chunk
        while len(self.held) >= (end := 3 + int.from_bytes(self.held[1:3])):
            packet, self.held = self.held[:end], self.held[end:]
            if packet[0] not in b"TE":
                raise protocol_error("a packet of no known kind")
            yield "error" if packet[:1] == b"E" else "text", packet[3:]

    def finish(self):
        return [("text", self.held[3:])] if self.held else []


class Packet(Frame):
    text: str = ""
    last: bool = False


class Decoder(FrameDecoder):
    frame_type, framing = Packet, Packets

    def request_id(self, frame):
        return self.response_headers.get("x-call")

    def read(self, frame, reply):
        reply.text(frame.text)
        if frame.last:
            reply.stop(Finish.STOP)

    def map_error(self, error, payload):
        error.reason = json.loads(payload)["why"]
        return error


def signature(secret, method, target, body):
    return hmac.new(secret.encode(), f"{method} {target} ".encode() + body, "sha256").hexdigest()


class Signed(HttpAdapter):
    headers_to_decoder = True

    def compile(self, request):
        return Descriptor(path="/say a?x=1", body={"text": request.messages[0].text})

    def decoder(self, descriptor, bounds, cursor=None):
        return Decoder(descriptor, bounds, cursor)

    async def sign_http(self, request):
        secret, target = self.endpoint.credential().parts["secret"], request.url.raw_path.decode()
        request.headers["x-signature"] = signature(secret, request.method, target, request.content)

    def read_headers(self, status, headers):
        if "x-moved" in headers:
            raise SpectreError("provider_rejected", "the model has moved")

    def map_error(self, error, headers, body):
        if headers.get("x-fault") == "expired":
            return SpectreError("provider_auth_failed", body.decode(), reason="invalid_api_key")
        return error


WHOLE = packed(b"T", text="a\n\nb") + packed(b"T", text="c", last=True)


async def verifying(request, reply):
    if request.headers["x-signature"] == signature(SECRET, "POST", request.path, request.body):
        await reply.whole(200, WHOLE)
    else:
        await reply.whole(403, "stale-secret has expired", {"x-fault": "expired"})


@contextlib.asynccontextmanager
async def signed(handler, *secrets, api=Signed, **options):
    keys = [Credential(parts=parts) for parts in secrets or [{"secret": SECRET}]]
    async with serve(handler) as server:
        key = keys[0] if len(keys) == 1 else iter(keys).__next__
        provider = spectre.Provider("lab", api=api, base_url=f"{server.url}/v?y=2", api_key=key)
        async with spectre.open_runtime(providers=[provider], **options) as runtime:
            yield functools.partial(runtime.instance().generate, "hé", model="lab/m"), server


@pytest.mark.parametrize("own_client", [False, True])
async def test_what_is_signed_is_what_arrives(own_client):
    async with (
        httpx.AsyncClient(params={"z": "3"}) as client,
        signed(verifying, http_client=client if own_client else None) as (ask, server),
    ):
        result = await ask()
    assert result.text == "a\n\nbc"
    assert server.requests[0].path == "/v/say%20a?y=2&x=1" + "&z=3" * own_client


async def test_the_decoder_sees_the_responses_headers():
    async def handler(request, reply):
        await reply.whole(200, WHOLE[:-1], {"X-Call": "call-7"})

    async with signed(handler) as (ask, _):
        error = await raised(ask())
    assert (error.code, error.request_id) == ("provider_truncated", "call-7")


async def test_an_adapters_own_error_keeps_its_dispatch_and_hides_every_part():
    async with signed(verifying, {"secret": "stale-secret"}) as (ask, _):
        error = await raised(ask())
    assert (error.message, error.status) == ("[redacted] has expired", 403)
    assert error.dispatch == "refused"


async def test_an_error_that_is_mapped_to_a_bad_key_brings_a_refresh():
    async with signed(verifying, {"secret": "stale"}, {"secret": SECRET}) as (ask, server):
        assert ((await ask()).text, len(server.requests)) == ("a\n\nbc", 2)


async def test_a_signer_that_fails_has_sent_nothing():
    async with signed(verifying, {"other": "part"}) as (ask, server):
        error = await raised(ask())
    assert (error.code, error.dispatch, server.requests) == ("invalid_api_key", "not_sent", [])


async def test_a_response_can_be_failed_by_its_headers_and_is_closed():
    async def handler(request, reply):
        await reply.start(200, {"x-moved": "1"})
        await reply.hung_up()

    async with signed(handler) as (ask, server):
        assert (await raised(ask())).message == "the model has moved"
        with trio.fail_after(5):
            await server.all_closed()


def decoded(*chunks, **bounds):
    decoder = Decoder(Descriptor(body={}), Bounds(**bounds))
    events = [*(event for chunk in chunks for event in decoder.feed(chunk)), *decoder.finish()]
    return "".join(getattr(event, "text", "") for event in events), events[-1] if events else None


def test_any_split_gives_the_same_answer_and_no_cut_completes():
    for at in range(1, len(WHOLE)):
        text, last = decoded(WHOLE[:at], WHOLE[at:])
        assert (text, last.finish) == ("a\n\nbc", Finish.STOP)
        assert not hasattr(decoded(WHOLE[:at])[1], "finish")


@pytest.mark.parametrize(
    ("tail", "code", "reason"),
    [
        (packed(b"?"), "provider_protocol_error", None),
        (packed(b"E", code=429, why="mine"), "provider_rate_limited", "mine"),
        (packed(b"T", text="x" * 100), "provider_stream_overflow", None),
        (b"T\xff\xff" + b"x" * 2000, "provider_stream_overflow", None),
    ],
)
def test_a_fault_comes_after_the_frames_before_it(tail, code, reason):
    text, last = decoded(packed(b"T", text="a") + tail[:5], tail[5:], max_parser_residual_bytes=64)
    assert isinstance(last, ProviderFailed)
    assert (text, last.error.code, last.error.reason) == ("a", code, reason)
