"""A provider's key: fetched when it is needed, checked, and kept out of messages.

Every key takes one path. The user gives a string, a variable, a `Credential` or a function, which
yields the *given* credential. The adapter may then resolve that to the one which is *sent*. A
`KeySource` does both steps for one profile, and a `CallKey` holds the outcome for one call, so that
an adapter can ask for it without waiting.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
import json
import os
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import attrs
import trio

from spectre._catalog.key_cache import KeyCache, Serves
from spectre._catalog.key_function import KeyCaller, is_transient
from spectre._errors.crashes import is_passing_through
from spectre._errors.error import Dispatch, SpectreError
from spectre._threads import is_async
from spectre._values.credential import Credential
from spectre._values.provider import Key
from spectre.adapter import is_loopback

_T = TypeVar("_T")
Resolve = Callable[[Credential | None], Awaitable[Credential | None]]

REFERENCE = re.compile(r"\$\{env:(\w+)\}")
_HEADER_SAFE = re.compile(r"[ -~]+")
# Replacing a shorter string would mangle ordinary words, and protect nothing.
_SHORTEST_SECRET = 6
_KEYS_REMEMBERED = 16
_SECONDS_TO_SEND = 5.0

# One adapter, and so one connection pool, serves every profile and binding of a provider.
_IN_USE = contextvars.ContextVar["CallKey | None"]("spectre_credential", default=None)


@attrs.frozen
class _Fetched:
    given: Credential | None
    sent: Credential | None

    @property
    def is_expiring(self) -> bool:
        ends = self.sent.expires_at if self.sent else None
        return ends is not None and ends < time.time() + _SECONDS_TO_SEND


class KeySource:
    """One profile's key. Owns its caches, and knows the secrets that it has lately given out.

    `resolver` gives the adapter's `resolve_credential`, if it has one.
    """

    def __init__(
        self,
        provider: str,
        key: Key | None,
        *,
        variable: str | None,
        required: bool,
        cleartext_url: str | None,
        cure: str | None = None,
        resolver: Callable[[], Resolve | None] = lambda: None,
        other_secrets: Iterable[str] = (),
        other_keys: Iterable["KeySource"] = (),
    ) -> None:
        self._provider = provider
        self._cure = cure or (f"set {variable} or pass api_key=" if variable else "pass api_key=")
        self._function = key if callable(key) else None
        self._read_plain: Callable[[], object] = functools.partial(self._expanded, key)
        if key is None:
            self._read_plain = lambda: os.environ.get(variable or "", "")
        self._last_read: tuple[object, Credential | None] = ("", None)  # before and after its check
        self._pins = False
        self._required = required
        self._exposed_to = _exposed_host(cleartext_url)
        self._resolver = resolver
        self._given = KeyCache()
        # This cache is keyed by the given credential, and not by an Instance key.
        self._resolved = KeyCache(Serves.ONE_OWNER)
        self._caller = KeyCaller()
        declared = Credential(key.strip()) if isinstance(key, str) else key
        self._other_secrets = [
            *other_secrets,
            *(s for s in _secrets(declared) if not REFERENCE.fullmatch(s)),
        ]
        self._other_keys = tuple(other_keys)
        self._recent: deque[Credential] = deque(maxlen=_KEYS_REMEMBERED)

    @property
    def waits(self) -> bool:
        """Whether getting the key calls a user's function or the adapter's `resolve_credential`."""
        return self._function is not None or self._resolver() is not None

    @property
    def is_chosen_by_a_function(self) -> bool:
        """Whether each call may get another account's key."""
        return self._function is not None

    def check(self) -> None:
        """Raise any fault in the key that can be found without calling a function."""
        if self._function is None:
            self.read()

    def read(self) -> Credential | None:
        """The given credential. Raises if it comes from a function, which needs `_fetch`."""
        if self._function is not None:
            raise self._refuse(
                "missing_api_key",
                "has a key function, which only a call can wait for: have the adapter ask for the "
                "key when it opens",
            )
        if (value := self._read_plain()) != self._last_read[0]:
            self._last_read = (value, self._checked(value))
        given = self._last_read[1]
        return given if given or self._resolver() else self._none()

    def pinned(self) -> "KeySource":
        """A copy that keeps the key as it is now, unless that expires.

        Nothing can be awaited here, so an async function's key is kept from the first call on.
        """
        pinned = copy.copy(self)
        pinned._pins, pinned._given = True, KeyCache()
        if (function := self._function) is None:
            pinned._pin(self.read())
        elif not is_async(function):
            context = contextvars.copy_context()
            pinned._function = lambda: context.copy().run(function)
            with self._blaming("its function"):
                value = function()
            if inspect.iscoroutine(value):
                value.close()
            else:
                pinned._pin(given := self._checked(value))
                pinned._given.keep(Serves.EVERYONE, given)
        return pinned

    def _pin(self, given: Credential | None) -> None:
        if self._pins and (given is None or given.expires_at is None):
            self._function, self._read_plain = None, lambda: given or ""

    def is_copy_of(self, other: "KeySource") -> bool:
        return self._recent is other._recent

    def for_this_task(self) -> Credential | None:
        """What an adapter gets: the key of the call that it is serving, or else this one."""
        call = _IN_USE.get()
        return call._fetched.sent if call and call._is_open and call._fetched else self.read()

    async def _fetch(self, owner: str, seconds: float, refused: _Fetched | None) -> _Fetched:
        if not self.waits:
            return _Fetched(given := self.read(), given)
        deadline = trio.current_time() + seconds
        too_slow = self._refuse(
            "missing_api_key",
            f"got no key within {seconds:g} s: try again, or raise open_timeout",
            retryable=True,
        )
        if refused is not None:
            self._given.drop(owner, refused.given)
            self._resolved.drop(_identity(refused.given), refused.sent)
        if (function := self._function) is not None:
            call = functools.partial(self._call, function, deadline)
            given = await self._given.get(owner, call, deadline, too_slow)
        # For a Binding, another call that ran at the same time may have pinned the key by now.
        if self._function is None:
            given = self.read()
        else:
            self._pin(given)
        sent = given
        if (resolve := self._resolver()) is not None:
            exchange = functools.partial(self._resolve, resolve, owner, given)
            sent = await self._resolved.get(_identity(given), exchange, deadline, too_slow)
        return _Fetched(given, sent or self._none())

    async def _call(self, function: Callable[[], Any], deadline: float) -> Credential | None:
        with self._blaming("its function"):
            value = await self._caller.call(function, deadline)
        return self._checked(value)

    async def _resolve(
        self, resolve: Resolve, owner: str, given: Credential | None
    ) -> Credential | None:
        """Have the adapter exchange the given credential. A request that it makes for that purpose
        is sent with the given credential.
        """
        exchange = CallKey(self, owner, _Fetched(given, given))
        with self._blaming("its adapter", trusted=True), exchange.in_use():
            sent = await resolve(given)
        # The result belongs to this given credential alone, even if the adapter marked it shared.
        return (sent := self._checked("" if sent is None else sent)) and attrs.evolve(
            sent, shared=False
        )

    @contextlib.contextmanager
    def _blaming(self, culprit: str, *, trusted: bool = False) -> Iterator[None]:
        """Turn an exception into `missing_api_key`. Its message may contain a key, so only its type
        is shown, unless it is a `SpectreError` from a `trusted` source, which is the adapter.
        """
        try:
            yield
        except BaseException as error:
            if isinstance(error, SystemExit | GeneratorExit) or is_passing_through(error):
                raise
            if trusted and isinstance(error, SpectreError):
                error.dispatch = Dispatch.NOT_SENT
                raise
            passing = is_transient(error)
            problem = f"has no key, since {culprit} raised {type(error).__name__}: "
            refusal = self._refuse(
                "missing_api_key",
                problem + ("try again" if passing else "fix that"),
                retryable=passing,
            )
            refusal.retry_after = error.retry_after if isinstance(error, SpectreError) else None
            raise refusal from None

    def _expanded(self, key: object) -> object:
        if isinstance(key, Credential):
            parts: dict[str, Any] = {name: self._expanded(s) for name, s in key.parts.items()}
            main: Any = self._expanded(key.key)
            return attrs.evolve(key, key=main, parts=parts)
        if not (isinstance(key, str) and (reference := REFERENCE.search(key))):
            return key
        if reference[0] != key.strip():
            problem = 'needs an api_key that is the key itself, or "${env:NAME}" and nothing else'
            raise self._refuse("invalid_api_key", problem)
        if not (value := os.environ.get(reference[1], "").strip()):
            raise self._refuse("missing_api_key", f"has no key: set {reference[1]}")
        return value

    def _checked(self, value: object) -> Credential | None:
        if isinstance(value, str):
            value = Credential(value)
        if not isinstance(value, Credential):
            raise self._refuse(
                "invalid_api_key", "needs an api_key that is, or returns, a string or a Credential"
            )
        if (key := (value.key or "").strip() or None) != value.key:
            value = attrs.evolve(value, key=key)
        if not (key or value.parts):
            return None
        if key and not _HEADER_SAFE.fullmatch(key):
            raise self._refuse(
                "invalid_api_key", "has a key with a control or non-ASCII character: copy it again"
            )
        if self._exposed_to:
            hint = "pass allow_http=True"
            raise self._refuse(
                "insecure_endpoint",
                f"would send its key unencrypted to {self._exposed_to}: use https, or {hint}",
                hint=hint,
            )
        if value not in self._recent:
            self._recent.append(value)
        return value

    def _none(self) -> Credential | None:
        """Called when no key was found. Raises if the provider requires one."""
        if self._required:
            raise self._refuse("missing_api_key", f"has no key: {self._cure}", hint="pass api_key=")
        return None

    def _refuse(
        self, code: str, problem: str, *, retryable: bool = False, hint: str | None = None
    ) -> SpectreError:
        message = f'provider "{self._provider}" {problem}'
        return SpectreError(
            code, message, dispatch=Dispatch.NOT_SENT, retryable=retryable, hint=hint
        )

    def scrub(self, text: str, held: Iterable[Credential | None] = ()) -> str:
        known = [*held, *self._recent, *(c for other in self._other_keys for c in other._recent)]
        secrets = {*self._other_secrets, *(s for one in known for s in _secrets(one))}
        forms = {form for s in secrets if len(s) >= _SHORTEST_SECRET for form in _forms(s)}
        # The longest first, since one secret may hold another.
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, "[redacted]")
        return text


@attrs.define(eq=False)
class CallKey:
    """One call's key. Owns what was last fetched for it, which is what its adapter is given.

    `_owner` is the Instance key for which the call is made.
    """

    _source: KeySource
    _owner: str
    _fetched: _Fetched | None = None
    _is_open: bool = attrs.field(default=False, init=False)
    _is_ahead: bool = attrs.field(default=False, init=False)
    _failure: SpectreError | None = attrs.field(default=None, init=False)
    _earlier: tuple[_Fetched, ...] = attrs.field(default=(), init=False)

    async def fetch_ahead(self, seconds: float) -> None:
        """Fetch the key early. The next `fetch` then uses this key, or raises this error."""
        try:
            await self.fetch(seconds)
        except SpectreError as error:
            self._failure = error
        self._is_ahead = True

    @property
    def refusal(self) -> SpectreError | None:
        """The error of `fetch_ahead`, if it failed in a way that a retry would not fix."""
        return None if self._failure is None or self._failure.retryable else self._failure

    async def fetch(self, seconds: float) -> None:
        """Get the key for the next request. A failure is `not_sent`."""
        was_ahead, failure = self._is_ahead, self._failure
        self._is_ahead, self._failure = False, None
        if failure is not None:
            raise failure
        if not (was_ahead and self._fetched and not self._fetched.is_expiring):
            self._hold(await self._source._fetch(self._owner, seconds, None))

    def is_refused_by(self, error: SpectreError) -> bool:
        denied = error.status == 401 or error.reason == "invalid_api_key"
        return denied and error.dispatch is Dispatch.REFUSED and self._source.waits

    async def replace(self, seconds: float) -> bool:
        """Refresh a key that was refused. Returns whether that gave another one."""
        refused = self._fetched
        self._hold(fresh := await self._source._fetch(self._owner, seconds, refused))
        return refused is not None and _identity(fresh.sent) != _identity(refused.sent)

    def _hold(self, fetched: _Fetched) -> None:
        if self._fetched is not None and self._fetched != fetched:
            self._earlier = (*self._earlier[-3:], self._fetched)
        self._fetched = fetched

    async def request(self, send: Callable[[], Awaitable[_T]], seconds: float) -> _T:
        """Have an adapter make a request, and once more if a refused key could be replaced."""
        await self.fetch(seconds)
        with self.in_use():
            try:
                return await send()
            except SpectreError as error:
                if not (self.is_refused_by(error) and await self.replace(seconds)):
                    raise
            return await send()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this the key that adapters get in the current task, and take it out of errors."""
        token, was_open, self._is_open = _IN_USE.set(self), self._is_open, True
        try:
            yield
        except SpectreError as error:
            self.scrub(error)
            raise
        finally:
            # A task that the adapter started has inherited the variable, and may outlive the call.
            self._is_open = was_open
            _IN_USE.reset(token)

    def scrub(self, error: SpectreError) -> None:
        """Remove secrets from an error. This call's own keys are passed along, because the source
        remembers only the keys that were fetched most recently.
        """
        held = [c for f in (*self._earlier, self._fetched) if f for c in (f.given, f.sent)]
        error.message = self._source.scrub(error.message, held)
        error.args = (error.message,)
        if isinstance(error.request_id, str):
            error.request_id = self._source.scrub(error.request_id, held)


class Headers(Mapping[str, str]):
    """A provider's headers. Each `${env:NAME}` in them is a key, read whenever the header is."""

    def __init__(self, provider: str, given: Mapping[str, str], cleartext_url: str | None) -> None:
        self._given = {name: value.strip() for name, value in given.items()}
        self.credentials = {
            found[0]: KeySource(
                provider, found[0], variable=None, required=True, cleartext_url=cleartext_url
            )
            for value in given.values()
            for found in REFERENCE.finditer(value)
        }

    def __getitem__(self, name: str) -> str:
        return REFERENCE.sub(
            lambda found: key_of(self.credentials[found[0]].read()) or "", self._given[name]
        )

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


def key_of(credential: Credential | None) -> str | None:
    return None if credential is None else credential.key


def _secrets(credential: object) -> list[str]:
    if not isinstance(credential, Credential):
        return []
    return [secret for secret in (credential.key, *credential.parts.values()) if secret]


def _identity(credential: Credential | None) -> object:
    return credential and (credential.key, frozenset(credential.parts.items()))


def _forms(secret: str) -> tuple[str, ...]:
    """The forms in which an error may echo a secret: as it is, in a URL, in JSON, or with its white
    space collapsed.
    """
    escaped = json.dumps(secret)[1:-1]
    in_url = quote(secret, safe="", errors="replace")
    return secret, in_url, escaped, escaped.replace("/", "\\/"), " ".join(secret.split()) or secret


def _exposed_host(url: str | None) -> str | None:
    parts = urlsplit(url or "")
    exposed = parts.scheme == "http" and not is_loopback(parts.hostname or "")
    return parts.hostname if exposed else None
