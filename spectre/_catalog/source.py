"""A declared provider made ready for calls: its preset applied and its adapter built."""

import re
from collections.abc import Callable, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from spectre._catalog import patch, plugins
from spectre._catalog.address import CLOUD_URL_VARIABLES, address_of
from spectre._catalog.credential import Headers, KeySource, Resolve, key_of
from spectre._catalog.presets import BEARER_VARIABLE, Vendor, preset_for, wire_for
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._values.model import Model, ModelKind
from spectre._values.provider import Provider
from spectre.adapter import Adapter, Endpoint, Preset, is_loopback

if TYPE_CHECKING:
    import httpx

DEFAULT_PROFILE = "default"

_SECRET_NAME = re.compile("auth|key|token|secret|sig|cookie|password", re.IGNORECASE)
_SETTING_KINDS: Mapping[object, str] = {str: "a string", Mapping: "a table of fields"}


class Source:
    """A provider that is ready for calls.

    `identity` is its api and its address, without any secret. A Runtime that adopts a Run uses it
    to find the same provider.
    """

    def __init__(self, provider: Provider, http_client: "httpx.AsyncClient | None") -> None:
        self.name = provider.name
        self.rate = provider.rate
        self.models = {model.name: model for model in provider.models}
        if len(self.models) < len(provider.models):
            raise self._invalid("models", "declares a model twice: remove one")
        preset = preset_for(provider.name) or Preset("")
        adapters = plugins.registered(plugins.ADAPTERS)
        self._api = provider.api or preset.api
        if not self._api:
            raise self._invalid(None, f"needs api=: {checks.suggest('', adapters)}")
        if isinstance(self._api, str) and self._api not in adapters:
            cure = checks.suggest(self._api, adapters)
            raise self._invalid(
                "api", f'has api "{self._api}", which no installed adapter serves: {cure}'
            )

        address = address_of(provider, preset, self._api)
        base_url = address.base_url
        wire = wire_for(preset, self._api, base_url)
        if address.key_variable == BEARER_VARIABLE and provider.api_key is None:
            wire["auth_header"] = "authorization"
        named = [*address.headers.items(), *parse_qsl(urlsplit(base_url or "").query)]
        secrets = [
            value.strip().removeprefix("Bearer ")
            for name, value in named
            if _SECRET_NAME.search(name)
        ]
        if provider.api_key is not None and DEFAULT_PROFILE in provider.profiles:
            raise self._invalid(
                "profiles", f'has both api_key and a profile "{DEFAULT_PROFILE}": remove one'
            )
        cleartext_url = None if provider.allow_http else base_url
        headers = Headers(provider.name, address.headers, cleartext_url)
        keys = {DEFAULT_PROFILE: provider.api_key, **provider.profiles}
        no_key = None
        needs_key = address.key_variable is not None
        # A server on this machine, or one with a key in a header, probably needs no other.
        if address.withheld and provider.api_key is None and not secrets:
            needs_key = not is_loopback(urlsplit(base_url or "").hostname or "")
            no_key = f"{address.withheld} is not sent to another base_url, so pass api_key="
        if isinstance(preset, Vendor) and not preset.needs_key:
            needs_key = False
        self._credentials = {
            profile: KeySource(
                provider.name,
                key,
                variable=address.key_variable if profile == DEFAULT_PROFILE else None,
                required=needs_key,
                cure=no_key,
                cleartext_url=cleartext_url,
                resolver=lambda: self._resolve_credential,
                other_secrets=secrets,
                other_keys=headers.credentials.values(),
            )
            for profile, key in keys.items()
        }
        wire.update(provider.wire)
        self.extra_body = self._setting(wire, "extra_body", Mapping) or {}
        self.metadata_envelope = self._setting(wire, "metadata_envelope", str)
        self.reasoning_scope = self._setting(wire, "reasoning_scope", str)
        allowed = self._setting(wire, "allow_unpriced", list | tuple) or ()
        self.allow_unpriced = frozenset(map(str, allowed))
        self.batch_tokens = preset.batch_tokens
        self.self_hosted = provider.self_hosted
        if self.self_hosted is None and preset.self_hosted:
            self.self_hosted = True
        in_use = self._credentials[DEFAULT_PROFILE].for_this_task
        self._endpoint = Endpoint(
            name=provider.name,
            base_url=base_url,
            api_key=lambda: key_of(in_use()),
            credential=in_use,
            headers=headers,
            wire=wire,
            models=self.models,
            background=provider.background,
            http_client=http_client,
        )
        self._adapter: Adapter | None = None
        self._resolve_credential: Resolve | None = None
        self.base_url = base_url
        self.identity = f"{_api_name(self._api)} {(base_url or '').partition('?')[0]}".strip()
        if self.extra_body:
            self._check_extra_body()

    @property
    def is_interchangeable(self) -> bool:
        """Whether a provider with another name and the same `identity` is surely the same server.

        For a cloud it may not be, since an identity includes neither the region nor the project.
        """
        return not (isinstance(self._api, str) and self._api in CLOUD_URL_VARIABLES)

    def _invalid(self, field: str | None, problem: str) -> SpectreError:
        return SpectreError("invalid_provider", f'provider "{self.name}" {problem}', field=field)

    def _setting(self, wire: dict[str, Any], name: str, kind: type | UnionType) -> Any:
        """Take out a wire setting that the runtime applies itself, whatever the adapter."""
        if (value := wire.pop(name, None)) is not None and not isinstance(value, kind):
            expected = _SETTING_KINDS.get(kind, "a list of fields' names")
            raise self._invalid(
                f"wire.{name}", f'has an invalid wire setting "{name}": use {expected}'
            )
        return value

    @property
    def adapter(self) -> Adapter:
        if self._adapter is None:
            api = self._api
            build = plugins.load(plugins.ADAPTERS, api) if isinstance(api, str) else api
            if isinstance(api, str) and not callable(build):
                raise plugins.fault(plugins.ADAPTERS, api, "is not an Adapter class: make it one")
            self._adapter = build(self._endpoint)
            # The default hook changes nothing, so an adapter that keeps it is never asked.
            resolve = self._adapter.resolve_credential
            if getattr(resolve, "__func__", None) is not Adapter.resolve_credential:
                self._resolve_credential = resolve
        return self._adapter

    def _check_extra_body(self) -> None:
        if self.models and all(m.kind is not ModelKind.GENERATE for m in self.models.values()):
            fault: str | None = "applies only to models that generate, and none is declared"
        else:
            fault = patch.fault(self.extra_body, self.adapter.reserved)
        if fault is not None:
            raise self._invalid(
                "wire.extra_body", f'has an invalid wire setting "extra_body": it {fault}'
            )

    def credential(self, profile: str | None) -> KeySource:
        if (credential := self._credentials.get(profile or DEFAULT_PROFILE)) is None:
            raise SpectreError(
                "unknown_profile",
                f'provider "{self.name}" has no profile "{profile}": '
                + checks.suggest(profile, self._credentials),
                field="profile",
            )
        return credential

    def declaration(self, name: str) -> Model | None:
        return self.models.get(name)

    def check_model(self, name: str) -> None:
        """A provider that declares any models refuses all others."""
        if self.models and name not in self.models:
            raise SpectreError(
                "unknown_model",
                f'provider "{self.name}" does not declare model "{name}": '
                + checks.suggest(name, self.models),
                field="model",
            )

    async def aclose(self) -> None:
        if self._adapter is not None:
            await self._adapter.aclose()


def _api_name(api: str | Callable[..., Any]) -> str:
    if isinstance(api, str):
        return api
    named = api if hasattr(api, "__qualname__") else type(api)
    return f"{named.__module__}.{named.__qualname__}"
