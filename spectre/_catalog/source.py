"""A declared provider made ready for calls: its preset applied and its adapter built."""

import functools
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from spectre._catalog.credential import Credential
from spectre._catalog.presets import PRESETS, Preset
from spectre._values import checks
from spectre._values.errors import SpectreError
from spectre._values.provider import Model, Provider
from spectre.adapter import Adapter, Endpoint

if TYPE_CHECKING:
    import httpx

_SECRET_NAME = re.compile("auth|key|token|secret|sig|cookie|password", re.IGNORECASE)


@functools.cache
def _registered() -> Mapping[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group="spectre.adapters")}


class Source:
    """`identity` is what recovery compares: the api and the endpoint, without any secret."""

    def __init__(self, provider: Provider, http_client: "httpx.AsyncClient | None") -> None:
        self.name = provider.name
        self._models = {model.name: model for model in provider.models}
        if len(self._models) < len(provider.models):
            raise self._invalid("declares a model twice: remove one")
        preset = PRESETS.get(provider.name, Preset(""))
        self._api = provider.api or preset.api
        if not self._api:
            raise self._invalid(f"needs api=: {checks.suggest('', _registered())}")
        if isinstance(self._api, str) and self._api not in _registered():
            cure = checks.suggest(self._api, _registered())
            raise self._invalid(f'has api "{self._api}", which no installed adapter serves: {cure}')

        base_url = self._checked_url(provider.base_url) if provider.base_url else preset.base_url
        at_home = preset.base_url in (None, base_url)
        wire: dict[str, Any] = {}
        if self._api == preset.api:
            wire = {**preset.wire, **(preset.home_wire if at_home else {})}
        named = [*provider.headers.items(), *parse_qsl(urlsplit(base_url or "").query)]
        self.credential = Credential(
            provider.name,
            provider.api_key,
            variable=preset.key_variable,
            required=at_home and preset.key_variable is not None,
            cleartext_url=None if provider.allow_http else base_url,
            other_secrets=[
                str(value).removeprefix("Bearer ")
                for name, value in named
                if _SECRET_NAME.search(str(name))
            ],
        )
        self._endpoint = Endpoint(
            name=provider.name,
            base_url=base_url,
            api_key=self.credential,
            headers=dict(provider.headers),
            wire={**wire, **provider.wire},
            background=provider.background,
            http_client=http_client,
        )
        self._adapter: Adapter | None = None
        self.base_url = base_url
        self.identity = f"{_api_name(self._api)} {(base_url or '').partition('?')[0]}".strip()

    def _invalid(self, problem: str) -> SpectreError:
        return SpectreError("invalid_provider", f'provider "{self.name}" {problem}')

    def _checked_url(self, url: str) -> str:
        try:
            parts = urlsplit(url.strip())
            usable = parts.scheme and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or re.search(r"[\x00-\x20]", url.strip()):
            raise self._invalid('needs a whole URL as base_url, like "http://127.0.0.1:8080/v1"')
        if parts.username is not None:
            raise self._invalid("has a user name in its base_url: use api_key= or headers=")
        return parts._replace(path=parts.path.rstrip("/"), fragment="").geturl()

    @property
    def adapter(self) -> Adapter:
        if self._adapter is None:
            api = self._api
            build = _registered()[api].load() if isinstance(api, str) else api
            self._adapter = build(self._endpoint)
        return self._adapter

    def model(self, name: str) -> Model:
        """With declared models, the catalog fails closed."""
        if self._models and name not in self._models:
            raise SpectreError(
                "unknown_model",
                f'provider "{self.name}" does not declare model "{name}": '
                + checks.suggest(name, self._models),
            )
        return self.admitted_model(name)

    def admitted_model(self, name: str) -> Model:
        return self._models.get(name) or Model(name)

    async def aclose(self) -> None:
        if self._adapter is not None:
            await self._adapter.aclose()


def _api_name(api: str | Callable[..., Any]) -> str:
    if isinstance(api, str):
        return api
    named = api if hasattr(api, "__qualname__") else type(api)
    return f"{named.__module__}.{named.__qualname__}"
