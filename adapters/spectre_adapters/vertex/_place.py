"""What both dialects share on Vertex AI: the address, the project and the credentials."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import attrs
import msgspec
import trio

from spectre import Credential, SpectreError
from spectre.adapter import Bounds, Endpoint
from spectre_adapters.http import HttpAdapter
from spectre_adapters.vertex._google import AccessToken, fetch_token

_LOCATION = re.compile("[a-z][a-z0-9-]{0,39}")
# An id or a number. Old ids begin with a domain, as in "example.com:lab".
_PROJECT = re.compile("[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
_MULTI_REGIONS = ("us", "eu")
# Trio's own worker threads look host names up, so a sign-in that hangs must not use them up.
_SIGN_INS = 4


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a provider's `wire` that its dialect does not see."""

    project: str | None = None
    location: str | None = None
    service_account_file: str | None = None
    """A service account's key, in place of Application Default Credentials."""


@attrs.frozen
class ProjectLocation:
    """`project` is `None` only with an API key, which belongs to a project by itself."""

    project: str | None
    location: str

    @property
    def host(self) -> str:
        if self.location == "global":
            return "https://aiplatform.googleapis.com"
        if self.location in _MULTI_REGIONS:
            return f"https://aiplatform.{self.location}.rep.googleapis.com"
        return f"https://{self.location}-aiplatform.googleapis.com"

    @property
    def path(self) -> str:
        return f"/projects/{self.project}/locations/{self.location}" if self.project else ""


def place_of(
    provider: str, settings: Settings, variables: Mapping[str, str], *, needs_project: bool = True
) -> ProjectLocation:
    """`variables` are those that the dialect's own SDK reads, by the name of their setting."""

    def read(name: str, pattern: re.Pattern[str], example: str, default: str = "") -> str:
        general = f"GOOGLE_CLOUD_{name.upper()}"
        values = (
            getattr(settings, name),
            os.getenv(variables.get(name, general)),
            os.getenv(general),
        )
        if not pattern.fullmatch(value := next(filter(None, values), default)):
            raise SpectreError(
                "invalid_provider",
                f'provider "{provider}" needs a Google Cloud {name}, such as "{example}": '
                f'set the wire setting "{name}", or {general}',
            )
        return value

    project = read("project", _PROJECT, "my-project") if needs_project or settings.project else None
    return ProjectLocation(project, read("location", _LOCATION, "europe-west4", "global"))


def segment(name: str) -> str:
    """A name as one segment of a path. A version follows `@`."""
    escaped = quote(name, safe="@", errors="surrogatepass")
    return escaped.replace(".", "%2E") if name in (".", "..") else escaped


class VertexAdapter(HttpAdapter):
    """Comes before a dialect's adapter among the bases of a class."""

    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        place: ProjectLocation,
        version: str,
        **wire: Any,
    ) -> None:
        """`version` ends the default address. `wire` holds the dialect's settings on Vertex AI."""
        self._place = place
        self._service_account_file = settings.service_account_file
        self._sign_ins = trio.CapacityLimiter(_SIGN_INS)
        own = Settings.__struct_fields__
        wire |= {name: value for name, value in endpoint.wire.items() if name not in own}
        base_url = endpoint.base_url or place.host + version
        super().__init__(attrs.evolve(endpoint, base_url=base_url, wire=wire))

    async def resolve_credential(self, given: Credential | None) -> Credential | None:
        if given is None:
            provider, file = self.endpoint.name, self._service_account_file
            return await trio.to_thread.run_sync(
                fetch_token, provider, file, abandon_on_cancel=True, limiter=self._sign_ins
            )
        if not given.key:
            raise SpectreError(
                "invalid_api_key",
                f'provider "{self.endpoint.name}" has a credential with parts and no key: '
                'give an access token, or set the wire setting "service_account_file"',
            )
        return given

    def headers(self, key: str | None) -> dict[str, str]:
        headers, credential = super().headers(key), self.endpoint.credential()
        if isinstance(credential, AccessToken) and credential.quota_project:
            headers["x-goog-user-project"] = credential.quota_project
        return headers

    async def identify(self, model: str, bounds: Bounds) -> Mapping[str, str]:
        return {"place": self._place.path}
