"""A provider's key: read when it is needed, checked, and kept out of messages."""

import contextlib
import copy
import ipaddress
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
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
        other_secrets: Iterable[str] = (),
        other_keys: Iterable["Credential"] = (),
    ) -> None:
        self._cure = f"set {variable} or pass api_key=" if variable else "pass api_key="
        if isinstance(source, str) and (reference := REFERENCE.fullmatch(source.strip())):
            source, variable, required = None, reference[1], True
            self._cure = f"set {variable}"
        self._provider = provider
        self._source = source
        self._variable = variable
        self._required = required
        self._exposed_to = _exposed_host(cleartext_url)
        self._other_secrets = tuple(other_secrets)
        self._other_keys = tuple(other_keys)
        self._recent: deque[str] = deque(maxlen=_KEYS_REMEMBERED)

    def __call__(self) -> str | None:
        key = self._read()
        if not key:
            if self._required:
                raise self._refuse("missing_api_key", f"has no key: {self._cure}")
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
        try:
            key = self._source() if callable(self._source) else self._source
        except Exception as error:  # noqa: BLE001 - the user's code, whose words may hold a key
            problem = f"has no key, since its function raised {type(error).__name__}: fix that"
            raise self._refuse("missing_api_key", problem) from None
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
        for other in self._other_keys:
            text = other.scrub(text)
        return text


class Headers(Mapping[str, str]):
    """A provider's headers. Each `${env:NAME}` in them is a key, read whenever the header is."""

    def __init__(self, provider: str, given: Mapping[str, str], cleartext_url: str | None) -> None:
        self._given = {name: value.strip() for name, value in given.items()}
        self.credentials = {
            found[0]: Credential(
                provider, found[0], variable=None, required=True, cleartext_url=cleartext_url
            )
            for value in given.values()
            for found in REFERENCE.finditer(value)
        }

    def __getitem__(self, name: str) -> str:
        return REFERENCE.sub(lambda found: self.credentials[found[0]]() or "", self._given[name])

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


def _exposed_host(url: str | None) -> str | None:
    parts = urlsplit(url or "")
    exposed = parts.scheme == "http" and not is_loopback(parts.hostname or "")
    return parts.hostname if exposed else None
