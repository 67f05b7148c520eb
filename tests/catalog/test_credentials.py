import contextlib
import contextvars
import errno
import functools
import itertools
import math
import threading
import time
from urllib.error import HTTPError
from urllib.parse import quote

import httpx
import pytest
import trio
import trio.testing

import spectre
from spectre import Credential
from spectre._catalog import key_cache
from spectre._config import load
from spectre.adapter import Bounds
from spectre_adapters.openai_chat import OpenAIChatAdapter
from tests.support.chat import frame
from tests.support.fake import raised

QUICK = spectre.Retry(initial_delay=0.001)


class Clock:
    def __init__(self):
        self.now = time.time()

    def time(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(key_cache, "time", clock := Clock())
    return clock


class Vault:
    """Gives token-1, token-2 and so on. `troubles` are raised, or waited for, by number."""

    def __init__(self, clock=time, lifetime=3600, **troubles):
        self.clock, self.lifetime, self.troubles, self.calls = clock, lifetime, troubles, 0

    async def __call__(self):
        number = self.calls = self.calls + 1
        await trio.testing.wait_all_tasks_blocked(0.002)
        if isinstance(trouble := self.troubles.get(f"at{number}"), Exception):
            raise trouble
        if trouble is not None:
            await trouble.wait()
        return Credential(f"token-{number}", expires_at=self.clock.time() + self.lifetime)


@contextlib.asynccontextmanager
async def lab(key, *, refuse=(), api="openai-chat", url="https://lab.test", **options):
    """Yields a way to ask, the keys that were sent, and the Runtime."""
    sent = []

    async def handle(request):
        sent.append(token := request.headers.get("authorization", "").removeprefix("Bearer "))
        await trio.sleep(0.005)
        if token in refuse:
            echo = f"no: {token} {quote(token, safe='')}"
            return httpx.Response(401, json={"error": echo}, headers={"x-request-id": token})
        if request.url.path == "/token":
            return httpx.Response(200, json={"token": f"for-{token}"})
        return httpx.Response(200, content=frame("ok", finish="stop"))

    provider = spectre.Provider("lab", api=api, base_url=url, api_key=key)
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(handle)) as client,
        spectre.open_runtime(
            providers=[provider], http_client=client, **{"retry": QUICK, **options}
        ) as runtime,
    ):
        yield functools.partial(runtime.instance().generate, "hi", model="lab/m"), sent, runtime


async def together(ask, times=5):
    async with trio.open_nursery() as nursery:
        for _ in range(times):
            nursery.start_soon(ask)


async def test_a_plain_function_runs_once_a_call_off_the_loop_and_never_twice_at_once():
    def key():
        assert alone.acquire(blocking=False)
        threads.append(threading.get_ident())
        time.sleep(0.002)
        alone.release()
        return f"key-{len(threads)}"

    threads, alone = [], threading.Lock()
    async with lab(key) as (ask, sent, _):
        await together(ask)
    assert sorted(sent) == [f"key-{n}" for n in range(1, 6)]
    assert len(threads) == 5
    assert threading.get_ident() not in threads


async def test_a_key_with_no_expiry_is_never_given_to_another_caller():
    async def call(name):
        tenant.set(name)
        if name == "nobody":
            assert (await raised(ask())).code == "missing_api_key"
        else:
            assert f"no: {name}" in (await raised(ask())).message

    tenant, names = contextvars.ContextVar("tenant"), ["a", "b", "c"]
    async with (
        lab(lambda: names[names.index(tenant.get())], refuse=names) as (ask, sent, _),
        trio.open_nursery() as nursery,
    ):
        for name in "nobody", *names:
            nursery.start_soon(call, name)
    assert sorted(sent) == names


@pytest.mark.parametrize("shared", [False, True])
async def test_an_expiring_credential_serves_one_key_unless_it_is_shared(shared):
    signed_in, fetched = contextvars.ContextVar("signed_in"), []

    async def key():
        fetched.append(signed_in.get())
        await trio.sleep(0.002)
        return Credential(f"of-{signed_in.get()}", expires_at=time.time() + 3600, shared=shared)

    async def ask(name):
        signed_in.set(name)
        await runtime.instance(name).generate("hi", model="lab/m")

    async with lab(key) as (_, sent, runtime):
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for name in "abab":
                    nursery.start_soon(ask, name)
    assert len(fetched) == (1 if shared else 2)
    assert sorted(sent) == sorted(f"of-{name}" for name in fetched * (8 // len(fetched)))


async def test_a_bindings_credential_never_serves_a_call_without_it():
    tenant = contextvars.ContextVar("tenant")
    key = lambda: Credential(tenant.get(), expires_at=time.time() + 3600)  # noqa: E731
    async with lab(key) as (ask, sent, runtime):
        tenant.set("binder")
        bound = runtime.bind("lab/m")
        tenant.set("caller")
        for model in (bound, "lab/m", bound):
            await ask(model=model)
    assert sent == ["binder", "caller", "binder"]


async def test_calls_share_a_credential_until_it_nears_its_expiry(clock):
    async with lab(vault := Vault(clock)) as (ask, sent, _):
        await together(ask)
        clock.now += 3500
        await ask()
        assert (vault.calls, set(sent)) == (1, {"token-1"})
        clock.now += 50
        await together(ask)
        await ask()
    assert (vault.calls, sent[-1]) == (2, "token-2")


async def test_a_credential_that_lives_briefly_is_still_shared(clock):
    async with lab(vault := Vault(clock, lifetime=30)) as (ask, _, _):
        await ask()
        await ask()
    assert vault.calls == 1


async def test_a_failed_refresh_does_no_harm_while_the_old_credential_lasts(clock):
    async with lab(Vault(clock, at2=ConnectionError())) as (ask, sent, _):
        await ask()
        clock.now += 3590
        assert len((await ask()).attempts) == 1
        await ask()
    assert sent == ["token-1", "token-1", "token-3"]


async def test_calls_that_are_refused_together_bring_one_more_refresh():
    async with lab(vault := Vault(), refuse=["token-1"]) as (ask, sent, _):
        await together(functools.partial(ask, retry=spectre.Retry(max_attempts=1)))
    assert (vault.calls, sent.count("token-2")) == (2, 5)


async def test_a_second_refusal_is_final_and_shows_no_token():
    async with lab(vault := Vault(), refuse=["token-1", "token-2"]) as (ask, sent, _):
        error = await raised(ask())
    assert (error.code, error.dispatch, vault.calls) == ("provider_auth_failed", "refused", 2)
    assert sent == ["token-1", "token-2"]
    assert "token-" not in error.message + error.request_id


@pytest.mark.parametrize("key", ["a/b+c=d", lambda: "a/b+c=d"])
async def test_a_refused_key_is_not_sent_again_nor_shown_in_any_form(key):
    async with lab(key, refuse=["a/b+c=d"]) as (ask, sent, _):
        error = await raised(ask())
    assert (len(sent), error.dispatch) == (1, "refused")
    assert error.message.endswith("no: [redacted] [redacted]")


async def test_a_key_is_redacted_however_many_were_fetched_since():
    async def key():
        return next(fresh)

    async def call():
        errors.append(await raised(ask()))

    keys, errors = [f"secret-{n:03}" for n in range(80)], []
    fresh = iter(keys)
    async with lab(key, refuse=keys) as (ask, _, _):
        await together(call, 40)
    assert {error.message.rpartition("no: ")[2] for error in errors} == {"[redacted] [redacted]"}


def caused_by(cause):
    error = RuntimeError("hunter2")
    error.__cause__ = cause
    return error


def from_urllib(code):
    with HTTPError("https://lab.test", code, "hunter2", None, None) as error:
        return error


def status(code):
    return httpx.HTTPStatusError("hunter2", request=None, response=httpx.Response(code))


@pytest.mark.parametrize(
    ("trouble", "passes"),
    [
        (TimeoutError("hunter2"), True),
        (caused_by(ConnectionResetError()), True),
        (httpx.ConnectError("hunter2"), True),
        (httpx.RemoteProtocolError("hunter2"), True),
        (caused_by(OSError(errno.ENETUNREACH, "hunter2")), True),
        (status(503), True),
        (from_urllib(503), True),
        (from_urllib(403), False),
        (spectre.SpectreError("busy", "hunter2", retryable=True), True),
        (status(400), False),
        (FileNotFoundError("hunter2"), False),
    ],
)
async def test_a_refresh_that_fails_is_not_sent_and_retryable_if_it_may_pass(trouble, passes):
    async with lab(Vault(at1=trouble), retry=spectre.Retry(max_attempts=1)) as (ask, sent, _):
        error = await raised(ask())
    assert (error.code, error.dispatch, sent) == ("missing_api_key", "not_sent", [])
    assert error.retryable is passes
    assert "hunter2" not in error.message


async def test_one_failed_refresh_fails_all_who_waited_and_their_retries_share_the_next():
    async def call():
        traces.append([attempt.dispatch for attempt in (await ask()).attempts])

    traces = []
    async with lab(vault := Vault(at1=ConnectionError())) as (ask, _, _):
        await together(call)
    assert (vault.calls, traces) == (2, [["not_sent", "answered"]] * 5)


async def test_a_refresh_after_a_401_that_fails_costs_nothing_and_is_tried_again():
    async with lab(Vault(at2=ConnectionError()), refuse=["token-1"]) as (ask, sent, _):
        result = await ask()
    assert [attempt.dispatch for attempt in result.attempts] == ["not_sent", "answered"]
    assert sent == ["token-1", "token-3"]


async def test_a_lasting_failure_refuses_the_call_before_there_is_a_run():
    async with lab(Vault(at1=KeyError())) as (_, _, runtime):
        error = await raised(runtime.instance().stream("hi", model="lab/m"))
        assert (error.code, list(await runtime.runs())) == ("missing_api_key", [])


async def test_a_refresh_that_hangs_is_bounded(autojump_clock):
    async with lab(trio.sleep_forever) as (ask, sent, _):
        error = await raised(ask())
    assert (error.dispatch, error.retryable, sent) == ("not_sent", True, [])
    assert "got no key within" in error.message


async def test_another_call_takes_over_a_refresh_whose_caller_was_cancelled():
    async with (
        lab(Vault(at1=trio.Event())) as (ask, sent, _),
        trio.open_nursery() as others,
        trio.open_nursery() as first,
    ):
        first.start_soon(ask)
        await trio.testing.wait_all_tasks_blocked(0.01)
        others.start_soon(together, ask)
        await trio.testing.wait_all_tasks_blocked(0.01)
        first.cancel_scope.cancel()
    assert sent == ["token-2"] * 5


class Exchanging(OpenAIChatAdapter):
    async def resolve_credential(self, given):
        if given is None:
            return Credential("ambient", expires_at=math.inf)
        reply = await self.fetch("POST", "/token", None, Bounds())
        return Credential(reply["token"], expires_at=time.time() + 3600)


async def test_an_adapters_exchange_is_shared_and_follows_a_rotated_key(monkeypatch):
    async with lab("${env:LAB_API_KEY}", api=Exchanging) as (ask, sent, _):
        for key in "old", "new":
            monkeypatch.setenv("LAB_API_KEY", key)
            await together(ask, 2)
    assert sent == ["old", "for-old", "for-old", "new", "for-new", "for-new"]


async def test_an_exchange_that_is_refused_is_not_sent_and_shows_no_key():
    async with lab("the-key", api=Exchanging, refuse=["the-key"]) as (ask, sent, _):
        error = await raised(ask())
    assert (error.code, error.dispatch, sent) == ("provider_auth_failed", "not_sent", ["the-key"])
    assert "the-key" not in error.message


async def test_an_exchanged_token_is_redacted():
    async with lab("long", api=Exchanging, refuse=["for-long"]) as (ask, sent, _):
        assert "for-long" not in (await raised(ask())).message
    assert sent == ["long", "for-long", "long"]


@pytest.mark.parametrize(
    ("key", "api"),
    [(Vault(), "openai-chat"), (Credential(parts={"s": "x"}), "openai-chat"), (None, Exchanging)],
)
async def test_no_secret_goes_over_plain_http(key, api):
    async with lab(key, api=api, url="http://lab.test") as (ask, sent, _):
        assert ((await raised(ask())).code, sent) == ("insecure_endpoint", [])


async def test_a_binding_keeps_a_functions_key_unless_it_expires(clock):
    async def awaited():
        return plain()

    def plain():
        return f"key-{next(numbers)}"

    for key, expected in (plain, "key-1"), (awaited, "key-1"), (Vault(clock), "token-2"):
        numbers = itertools.count(1)
        async with lab(key) as (ask, sent, runtime):
            await ask(model=(bound := runtime.bind("lab/m")))
            clock.now += 4000
            await ask(model=bound)
        assert sent[1] == expected


class Gated:
    """A plain key function whose first call blocks until `gate` is set."""

    def __init__(self):
        self.entered, self.gate, self.calls = threading.Event(), threading.Event(), 0

    def __call__(self):
        number = self.calls = self.calls + 1
        if number == 1:
            self.entered.set()
            self.gate.wait(5)
        return f"key-{number}"


async def test_the_function_of_a_cancelled_caller_ends_before_the_next_begins():
    async with lab(key := Gated()) as (ask, sent, _), trio.open_nursery() as second:
        async with trio.open_nursery() as first:
            first.start_soon(ask)
            await trio.to_thread.run_sync(key.entered.wait, 5)
            first.cancel_scope.cancel()
        second.start_soon(ask)
        await trio.sleep(0.1)
        calls_meanwhile = key.calls
        key.gate.set()
    assert (calls_meanwhile, sent) == (1, ["key-2"])


async def test_a_plain_function_that_hangs_holds_up_nobody_after_its_timeout():
    async with lab(key := Gated(), limits=spectre.Limits(open_timeout=0.5)) as (ask, sent, _):
        result = await ask()
        key.gate.set()
    assert ([a.dispatch for a in result.attempts], sent) == (["not_sent", "answered"], ["key-2"])


@pytest.mark.parametrize("seconds", [0, 0.15])
async def test_a_binding_has_the_key_of_whoever_bound_it(seconds):
    tenant, bindings = contextvars.ContextVar("tenant"), []
    async with lab(lambda: time.sleep(seconds) or tenant.get()) as (ask, sent, runtime):
        for name in "ab":
            tenant.set(name)
            bindings.append(runtime.bind("lab/m"))
        tenant.set("c")
        for bound in bindings:
            await ask(model=bound)
    assert sent == ["a", "b"]


async def test_bind_raises_for_a_function_that_fails():
    async with lab(lambda: {}["key"]) as (_, _, runtime):
        with pytest.raises(spectre.SpectreError, match="its function raised KeyError"):
            runtime.bind("lab/m")


async def test_a_binding_does_not_send_a_token_that_expired_before_its_first_call():
    def key():
        time.sleep(0.15)
        return Credential(f"key-{(n := next(numbers))}", expires_at=time.time() + (n - 1) * 3600)

    numbers = itertools.count(1)
    async with lab(key) as (ask, sent, runtime):
        await ask(model=runtime.bind("lab/m"))
    assert sent == ["key-2"]


async def test_a_function_that_returns_a_coroutine_can_be_bound():
    vault = Vault()
    async with lab(lambda: vault()) as (ask, sent, runtime):
        await ask(model=runtime.bind("lab/m"))
    assert sent == ["token-1"]


@pytest.mark.parametrize(
    "fields", [{"key": b"hunter2"}, {"parts": {"a": b"hunter2"}}, {"expires_at": math.nan}]
)
def test_a_malformed_credential_is_refused_unshown(fields):
    with pytest.raises(spectre.SpectreError, match="a Credential's") as caught:
        Credential(**fields)
    assert "hunter2" not in str(caught.value) + repr(Credential("hunter2", parts={"a": "hunter2"}))


def test_a_file_gives_a_credentials_parts_as_a_table(tmp_path):
    (path := tmp_path / "s.toml").write_text('providers.groq.api_key = {key = "k", s = "${env:S}"}')
    assert load(path).providers[0].api_key == Credential("k", parts={"s": "${env:S}"})
    path.write_text("providers.groq.api_key = {s = 1}")
    with pytest.raises(spectre.SpectreError, match=r"api_key\.s: must be a string"):
        load(path)
