"""An adapter that plays scripts, for tests on a mock clock.

A script is a list of steps. A string or bytes is one delta; a provider event is itself; a list is
several of those in one transport item; a number is a pause in seconds; a `trio.Event` is waited
for; an exception is raised. An exception in place of a script is raised by `open`.
"""

import contextlib
import math

import attrs
import trio
import trio.testing

import spectre
from spectre.adapter import (
    Adapter,
    Capability,
    Decoder,
    Descriptor,
    ProviderCompleted,
    ProviderDelta,
    ProviderStarted,
    ProviderUsage,
    Request,
    Transport,
)

MODEL = "lab/m"
DONE = ProviderCompleted(spectre.Finish.STOP)
STARTED = ProviderStarted("req-1")
HANG = math.inf
PULL = frozenset({Capability.STREAM, Capability.PULL_TRANSPORT})
RESUMABLE = PULL | {Capability.RESUME}
RECONCILABLE = PULL | {Capability.RECONCILE}


def usage(input_tokens=None, output_tokens=None, **more):
    return ProviderUsage(
        spectre.Usage(input_tokens=input_tokens, output_tokens=output_tokens, **more)
    )


def asks(*calls, **more):
    """The end of an answer that calls tools. Each call is a name, or a name and its arguments."""
    named = [(call, {}) if isinstance(call, str) else call for call in calls]
    made = tuple(spectre.ToolCall(f"c{n}", *call) for n, call in enumerate(named, 1))
    return ProviderCompleted(spectre.Finish.TOOL_CALLS, made, **more)


def refusal(status=429, *, retryable=True, dispatch=spectre.Dispatch.REFUSED, **more):
    return spectre.SpectreError(
        "provider_error",
        f"status {status}",
        dispatch=dispatch,
        retryable=retryable,
        status=status,
        **more,
    )


def reset():
    return spectre.SpectreError("provider_truncated", "reset", retryable=True)


def _events(step):
    steps = step if isinstance(step, list) else [step]
    return [ProviderDelta(one) if isinstance(one, str | bytes) else one for one in steps]


@attrs.define(eq=False)
class Call:
    """One generation request, however many connections it took."""

    number: int
    request: Request
    script: list
    raised: set = attrs.Factory(set)
    reads: int = 0
    connections: int = 0


class _Transport(Transport):
    def __init__(self, call, position):
        self._call, self._position = call, position
        call.connections += 1

    async def receive(self):
        call = self._call
        await trio.lowlevel.checkpoint()
        while self._position < len(call.script):
            step = call.script[self._position]
            self._position += 1
            if isinstance(step, BaseException):
                if self._position not in call.raised:
                    call.raised.add(self._position)
                    raise step
            elif isinstance(step, int | float):
                await trio.sleep(step)
            elif isinstance(step, trio.Event):
                await step.wait()
            else:
                call.reads += 1
                return f"{call.number}:{self._position}", _events(step)
        return None

    async def aclose(self):
        self._call.connections -= 1


class _Decoder(Decoder):
    def __init__(self, cursor):
        self._cursor = cursor

    def feed(self, item):
        self._cursor, events = item
        return events

    def cursor(self):
        return self._cursor


class Fake:
    """The provider's side. Call n plays script n, and the last script is repeated."""

    def __init__(self, *scripts, capabilities=PULL, models=(), reserved=None, **provider):
        self.reserved = reserved
        self.scripts = scripts
        self.capabilities = capabilities
        self.calls = []
        self.resumes = []
        self.cancels = []
        self.on_cancel = None
        self.resume_errors = []
        self.reconciliations = []
        self.count = None
        self.identity = {}
        fake = self

        class FakeAdapter(Adapter):
            fields = frozenset(attrs.fields_dict(Request)) - {"seed"}
            reserved = fake.reserved

            def capabilities(self, model):
                return fake.capabilities

            def compile(self, request):
                return Descriptor(body={"request": request})

            def decoder(self, descriptor, bounds, cursor=None):
                return _Decoder(cursor)

            async def open(self, descriptor, bounds):
                request = descriptor.body["request"]
                call = Call(len(fake.calls), request, fake.script_for(request))
                fake.calls.append(call)
                if isinstance(call.script, BaseException):
                    raise call.script
                return _Transport(call, 0)

            async def resume(self, descriptor, bounds, cursor):
                fake.resumes.append(cursor)
                if fake.resume_errors:
                    raise fake.resume_errors.pop(0)
                number, position = map(int, cursor.split(":"))
                return _Transport(fake.calls[number], position)

            async def reconcile(self, descriptor, bounds, request_id):
                answer = fake.reconciliations.pop(0)
                if isinstance(answer, Exception):
                    raise answer
                return answer and _events(answer)

            async def count_tokens(self, descriptor, bounds):
                if isinstance(fake.count, Exception):
                    raise fake.count
                return fake.count

            async def identify(self, model, bounds):
                return fake.identity

            async def cancel(self, descriptor, request_id):
                fake.cancels.append(request_id)
                return await fake.on_cancel() if fake.on_cancel else spectre.RemoteStatus.CLOSED

        self.provider = spectre.Provider(
            provider.pop("name", "lab"), api=FakeAdapter, models=models, **provider
        )

    def script_for(self, request):
        return self.scripts[min(len(self.calls), len(self.scripts) - 1)]

    @property
    def connections(self):
        return sum(call.connections for call in self.calls)


@attrs.define
class Lab:
    runtime: spectre.Runtime
    fake: Fake

    @property
    def user(self):
        return self.runtime.instance("user")

    @property
    def engine(self):
        """The one way in which tests reach a Runtime's parts."""
        return self.runtime._engine

    @property
    def slots(self):
        return len(self.engine.capacity.in_use)

    async def stream(self, prompt="hi", **options):
        return await self.user.stream(prompt, **{"model": MODEL, **options})

    async def generate(self, prompt="hi", **options):
        return await self.user.generate(prompt, **{"model": MODEL, **options})

    async def start(self, prompt="hi", **options):
        return await self.user.start(prompt, **{"model": MODEL, **options})

    async def events(self, prompt="hi", **options):
        return await collect(await self.stream(prompt, **options))

    async def failure(self, prompt="hi", **options):
        return await raised(self.generate(prompt, **options))


@contextlib.asynccontextmanager
async def open_lab(*scripts, fake=None, capabilities=PULL, models=(), **options):
    """A Runtime on a fake provider. Leaving it checks that no slot or connection is left."""
    own = fake is None
    fake = fake or Fake(*scripts, capabilities=capabilities, models=models)
    async with spectre.open_runtime(providers=[fake.provider], **options) as runtime:
        lab = Lab(runtime, fake)
        yield lab
    assert lab.slots == 0
    assert not own or fake.connections == 0


async def collect(events):
    return [event async for event in events]


def text_of(events):
    return "".join(event.text for event in events if event.kind == "delta")


def kinds(events):
    return [event.kind for event in events]


async def raised(awaitable):
    try:
        value = await awaitable
    except spectre.SpectreError as error:
        return error
    raise AssertionError(f"expected a SpectreError, got {value!r}")


async def settle():
    """Let every task run until it blocks, without moving the clock."""
    await trio.testing.wait_all_tasks_blocked()
