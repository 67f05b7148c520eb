"""A provider's key: read when it is needed, checked, and kept out of messages."""

import contextlib
import copy
import ipaddress
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from urllib.parse import urlsplit

from spectre._values.errors import Dispatch, SpectreError

REFERENCE = re.compile(r"\$\{env:(\w+)\}")
_HEADER_SAFE = re.compile(r"[ -~]+")
# Replacing a shorter string would mangle ordinary words, and protect nothing.
_SHORTEST_SECRET = 6
_KEYS_REMEMBERED = 4

# One adapter, and so one connection pool, serves every profile and binding of a provider.
_IN_USE: ContextVar["Credential | None"] = ContextVar("spectre_credential", default=None)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Credential:
    def __init__(
        self,
        provider: str,
        source: str | Callable[[], str] | None,
        *,
        variable: str | None,
        required: bool,
        cleartext_url: str | None,
        other_secrets: Iterable[str],
    ) -> None:
        if isinstance(source, str) and (reference := REFERENCE.fullmatch(source.strip())):
            source, variable, required = None, reference[1], True
        self._provider = provider
        self._source = source
        self._variable = variable
        self._required = required
        self._exposed_to = _exposed_host(cleartext_url)
        self._other_secrets = tuple(other_secrets)
        self._recent: deque[str] = deque(maxlen=_KEYS_REMEMBERED)

    def __call__(self) -> str | None:
        key = self._read()
        if not key:
            if self._required:
                cure = f"set {self._variable} or pass" if self._variable else "pass"
                raise self._refuse("missing_api_key", f"has no key: {cure} api_key=")
            return None
        if not _HEADER_SAFE.fullmatch(key):
            raise self._refuse(
                "invalid_api_key", "has a key with a control or non-ASCII character: copy it again"
            )
        if self._exposed_to:
            raise self._refuse(
                "insecure_endpoint",
                f"would send its key unencrypted to {self._exposed_to}: use https, or pass "
                "allow_http=True",
            )
        if key not in self._recent:
            self._recent.append(key)
        return key

    def pinned(self) -> "Credential":
        """A copy that keeps the key as it is now."""
        pinned = copy.copy(self)
        pinned._source = self() or ""
        return pinned

    def is_copy_of(self, other: "Credential") -> bool:
        return self._recent is other._recent

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this the key that adapters get in the current task."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)

    def unless_another_is_in_use(self) -> str | None:
        return (_IN_USE.get() or self)()

    def _read(self) -> str:
        if self._source is None:
            return os.environ.get(self._variable or "", "").strip()
        key = self._source() if callable(self._source) else self._source
        if not isinstance(key, str):
            raise self._refuse("invalid_api_key", "needs an api_key that is, or returns, a string")
        return key.strip()

    def _refuse(self, code: str, problem: str) -> SpectreError:
        message = f'provider "{self._provider}" {problem}'
        return SpectreError(code, message, dispatch=Dispatch.NOT_SENT)

    def scrub(self, text: str) -> str:
        fixed = self._source.strip() if isinstance(self._source, str) else ""
        for secret in (fixed, *self._recent, *self._other_secrets):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[redacted]")
        return text


def _exposed_host(url: str | None) -> str | None:
    parts = urlsplit(url or "")
    exposed = parts.scheme == "http" and not is_loopback(parts.hostname or "")
    return parts.hostname if exposed else None
