"""A provider with no memory, so that any later day can go on with a call that it began.

The last message of a prompt names its script, and a model's name says how a call is recovered.
"""

import math
from decimal import Decimal

import attrs
import trio

import spectre
from spectre.adapter import (
    Adapter,
    Capability,
    Decoder,
    Descriptor,
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderReasoning,
    ProviderStarted,
    ProviderUsage,
    Request,
    Transport,
)
from tests.support.fake import PULL, RECONCILABLE, RESUMABLE, refusal, reset, usage

PAUSE = 0.125  # seconds before each event, which a float holds exactly
_CALL = spectre.ToolCall("call-1", "lookup", {"order": 7}, signature="signed")
_TRACE = spectre.Reasoning(text="Hmm", id="trace-1", signature="signed", encrypted="sealed")
_SPEECH = spectre.Speech(
    language="fr", duration=1.5, segments=(spectre.Segment(text="Allô", start=0.0, end=1.5),)
)
_BILL = usage(12, 9, cache_read_tokens=4, cache_write_tokens=2, reasoning_tokens=3)
# It ends in half a character of reasoning, as UTF-16, and half a character of text, as UTF-8.
_FIRST_HALF = [
    ProviderStarted("req-1", sequence=1),
    ProviderReasoning("Hmm \ud83d", sequence=2),
    ProviderDelta("Héllo,<think>secret", sequence=3),
    ProviderDelta(b"</think> d\xc3\xa9ar\xf0\x9f", sequence=4),
]
_WHOLE = [
    *_FIRST_HALF,
    ProviderDelta(b"\x90\xa2 friend", sequence=5),
    ProviderReasoning("\udc22", sequence=6),
    ProviderUsage(_BILL.usage, sequence=7),
    ProviderCompleted(spectre.Finish.STOP, traces=(_TRACE,), details={"tier": "a"}, sequence=8),
]
_SCRIPTS = {
    "whole": _WHOLE,
    "stall": [*_FIRST_HALF, math.inf],
    "late": [*_FIRST_HALF, 1, _WHOLE[4], math.inf],
    "silent": [math.inf],
    "begun": [_WHOLE[0], math.inf],
    "cut": [reset()],
    "tool": [
        ProviderArguments('{"order":7}'),
        _BILL,
        ProviderCompleted(spectre.Finish.TOOL_CALLS, tool_calls=(_CALL,)),
    ],
    "embed": [usage(3), ProviderCompleted(spectre.Finish.STOP, vectors=((0.5, -1.0),))],
    "transcribe": [
        ProviderDelta("Allô"),
        usage(audio_seconds=1.5),
        ProviderCompleted(spectre.Finish.STOP, speech=_SPEECH),
    ],
}
_PRICES = spectre.Prices(input=1_000, output=2_000, cache_read=100, cache_write=Decimal("1250.5"))
_CAPABILITIES = {"resumable": RESUMABLE, "reconcilable": RECONCILABLE}
_MODELS = [
    *(
        spectre.Model(name, prices=_PRICES, reasoning_rate=0)
        for name in ("m", "busy", "down", *_CAPABILITIES)
    ),
    spectre.Model("retired", lifecycle="retired"),
    spectre.Model("vectors", kind="embed", prices=spectre.Prices(input=10), custom_dimensions=True),
    spectre.Model("ears", kind="transcribe", prices=spectre.Prices(audio_minute=6)),
]


class _Transport(Transport):
    def __init__(self, script, position=0):
        self._steps = iter(list(enumerate(script, 1))[position:])

    async def receive(self):
        for position, step in self._steps:
            if isinstance(step, int | float):
                await trio.sleep(step)
                continue
            await trio.sleep(PAUSE)
            if isinstance(step, Exception):
                raise reset()
            return position, step
        return None

    async def aclose(self):
        pass


class _Decoder(Decoder):
    def __init__(self, cursor):
        self._cursor = cursor

    def feed(self, item):
        self._cursor = str(item[0])
        return [item[1]]

    def cursor(self):
        return self._cursor


class _Adapter(Adapter):
    fields = frozenset(attrs.fields_dict(Request))
    reserved = frozenset()

    def __init__(self, endpoint, vendor):
        super().__init__(endpoint)
        self._vendor = vendor

    def for_operation(self, operation):
        return self

    def capabilities(self, model):
        return _CAPABILITIES.get(model, PULL) | {Capability.INCREMENTAL_USAGE}

    def compile(self, request):
        said = [f"{message.role}: {message.text}" for message in request.messages]
        script = request.messages[-1].text if request.operation == "generate" else request.operation
        return Descriptor(body={"model": request.model, "script": script, "said": said})

    def decoder(self, descriptor, bounds, cursor=None):
        return _Decoder(cursor)

    async def open(self, descriptor, bounds):
        model, script, said = (descriptor.body[name] for name in ("model", "script", "said"))
        self._vendor.calls.append(f"open {model} with {self.endpoint.api_key()}: {said}")
        if self._vendor.hangs:
            await trio.sleep_forever()
        if model == "down":
            raise refusal(503)
        if model == "busy" and self._vendor.busy:
            raise refusal(429, retry_after=50)
        if script == "refuse":
            raise refusal(400, retryable=False, request_id="req-0", retry_after=1.5)
        return _Transport(_SCRIPTS[script])

    async def resume(self, descriptor, bounds, cursor):
        self._vendor.calls.append(f"resume after {cursor}")
        stalls = self._vendor.busy and descriptor.body["said"][0] == "user: twice"
        return _Transport([math.inf]) if stalls else _Transport(_WHOLE, int(cursor))

    async def reconcile(self, descriptor, bounds, request_id):
        return _WHOLE


@attrs.define
class Vendor:
    """`calls` lists what it was asked. While it is `busy`, the model of that name refuses, and a
    conversation that opens with "twice" stalls again when it is resumed."""

    busy: bool = False
    hangs: bool = False
    calls: list = attrs.Factory(list)

    def __call__(self, endpoint):
        return _Adapter(endpoint, self)

    def options(self, **provider):
        """Those of a Runtime that can take any of the recorded Runs."""
        keys = {"api_key": "first-key", "profiles": {"eu": "second-key"}}
        last = spectre.RouteTarget("lab/busy", profile="eu")
        tiers = {"fallback": ["lab/retired", "lab/down", "lab/m"], "patient": ["lab/retired", last]}
        return {
            "providers": [spectre.Provider("lab", api=self, models=_MODELS, **keys, **provider)],
            "routes": [spectre.Route(name, [spectre.Tier("all", t)]) for name, t in tiers.items()],
            "extensions": {"drop": _Drop(), "also": _Drop()},
            "guards": {"gate": self._gate, "also": self._gate},
            "retry": spectre.Retry(max_attempts=2, jitter="none", max_delay=60),
        }

    async def _gate(self, result, *, verdict=None, slow=False):
        self.calls.append(f"guard {result.run_id} with verdict={verdict}, slow={slow}")
        if slow and self.busy:
            await trio.sleep_forever()
        return verdict


# A stored Run names its adapter by path, so that stays the same wherever this file moves.
Vendor.__module__ = "released"


class _Drop:
    def sanitize(self, text, letter="o"):
        return text.replace(letter, "")

    def init_stream(self, letter="o"):
        return [letter]

    def sanitize_chunk(self, state, text):
        return self.sanitize(text, *state)

    def finish_stream(self, state):
        return ""
