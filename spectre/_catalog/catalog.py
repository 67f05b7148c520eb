"""From `"provider/name"` to something that can be called."""

from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from typing import TYPE_CHECKING

import attrs

from spectre._catalog.presets import PRESETS
from spectre._catalog.source import Source
from spectre._values import checks
from spectre._values.errors import SpectreError
from spectre._values.provider import Model, Provider
from spectre.adapter import Capability

if TYPE_CHECKING:
    import httpx


@attrs.frozen
class Target:
    source: Source
    model: Model
    capabilities: AbstractSet[Capability]

    @property
    def address(self) -> str:
        return f"{self.source.name}/{self.model.name}"

    @property
    def outlives_connection(self) -> bool:
        """Whether the provider goes on after a hang-up, until it is told to stop."""
        return Capability.RESUME in self.capabilities or Capability.RECONCILE in self.capabilities


class Catalog:
    """The declared providers, and the presets that calls have named."""

    def __init__(
        self, providers: Iterable[Provider], http_client: "httpx.AsyncClient | None" = None
    ) -> None:
        self._http_client = http_client
        self.sources: dict[str, Source] = {}
        if not isinstance(providers, Iterable):
            raise checks.invalid("providers", "a list of Provider", providers)
        for provider in providers:
            if not isinstance(provider, Provider):
                raise checks.invalid("each provider", "a Provider", provider)
            if provider.name in self.sources:
                raise SpectreError(
                    "invalid_provider", f'two providers are named "{provider.name}": rename one'
                )
            self.sources[provider.name] = Source(provider, http_client)

    def target(self, address: object) -> Target:
        provider, _, name = address.partition("/") if isinstance(address, str) else ("", "", "")
        if not (provider and name):
            raise checks.invalid("model", '"provider/name", such as "openai/gpt-4o"', address)
        checks.name("model", address)
        if (source := self._source(provider)) is None:
            raise SpectreError(
                "unknown_provider",
                f'no provider is named "{provider}": declare it with Provider(...), or '
                + checks.suggest(provider, {*self.sources, *PRESETS}),
            )
        return _target(source, source.model(name))

    def heir(self, identity: str, address: str) -> Target | None:
        """What would carry on another Runtime's call: the same api at the same endpoint."""
        provider, _, name = address.partition("/")
        for source in (self._source(provider), *self.sources.values()):
            if source is not None and source.identity == identity:
                try:
                    source.credential()
                    return _target(source, source.admitted_model(name))
                except SpectreError:
                    continue
        return None

    def _source(self, name: str) -> Source | None:
        if name not in self.sources and name in PRESETS:
            self.sources[name] = Source(Provider(name), self._http_client)
        return self.sources.get(name)


def _target(source: Source, model: Model) -> Target:
    capabilities = frozenset(source.adapter.capabilities(model.name))
    pull, push = (
        Capability.PULL_TRANSPORT in capabilities,
        Capability.PUSH_TRANSPORT in capabilities,
    )
    if Capability.STREAM not in capabilities:
        fault = "does not declare `stream`"
    elif pull == push:
        fault = "must declare exactly one of `pull_transport` and `push_transport`"
    elif push and Capability.BOUNDED_PUSH_TRANSPORT not in capabilities:
        fault = "pushes without declaring `bounded_push_transport`"
    else:
        return Target(source, model, capabilities)
    raise SpectreError(
        "streaming_unsupported",
        f"{source.name}/{model.name} cannot stream, because its adapter {fault}: choose another "
        "model, or fix the adapter",
    )
