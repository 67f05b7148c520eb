"""From `"provider/name"`, or a route's name, to something that can be called."""

import contextlib
import functools
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import attrs

from spectre._catalog.circuits import Circuits
from spectre._catalog.credential import KeySource
from spectre._catalog.presets import preset_for, preset_names
from spectre._catalog.published import PriceList, price_list
from spectre._catalog.source import DEFAULT_PROFILE, Source
from spectre._catalog.target import Target, kind_for, resolve
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._values.provider import Provider
from spectre._values.request import Operation
from spectre._values.route import Route, ranked

if TYPE_CHECKING:
    import httpx

_D = TypeVar("_D", Provider, Route)
_TARGETS_KEPT = 256

_log = logging.getLogger("spectre")


@attrs.frozen
class Binding:
    """A model, with the key that its profile had when it was bound. Pass it as `model=`."""

    model: str
    profile: str | None
    _credential: KeySource | None = attrs.field(default=None, repr=False)


class Catalog:
    """The declared providers and routes, and the presets that have been named."""

    def __init__(
        self,
        providers: Iterable[Provider],
        routes: Iterable[Route] = (),
        http_client: "httpx.AsyncClient | None" = None,
        prices: object = None,
    ) -> None:
        self._http_client = http_client
        self.published = price_list(prices)
        self._resolve = functools.lru_cache(_TARGETS_KEPT)(
            functools.partial(_resolve_and_log, self.published)
        )
        self.circuits = Circuits()
        declared = _by_name(providers, Provider)
        self.sources = {name: Source(provider, http_client) for name, provider in declared.items()}
        self.has_rates = any(
            provider.rate or any(model.rate for model in provider.models)
            for provider in declared.values()
        )
        self._served_by = {
            model.name: provider.name
            for provider in declared.values()
            if provider.base_url or self.sources[provider.name].self_hosted
            for model in provider.models
            if model.name.partition("/")[0] not in declared
        }
        """The models of the user's own servers, whose names may look like `"preset/name"`."""
        self.in_use = {source.identity for source in self.sources.values()}
        """The identities of the providers that were declared, or that a call has named."""
        self.routes = _by_name(routes, Route)
        for route in self.routes.values():
            for target in ranked(route):
                try:
                    self.check_address(target.model, target.profile)
                except SpectreError as error:
                    raise SpectreError(error.code, f'route "{route.name}": {error}') from None

    def check_address(self, address: str, profile: str | None) -> None:
        self._locate(address)[0].credential(profile)

    def bind(self, address: str, profile: str | None) -> Binding:
        if profile is not None:
            checks.name("profile", profile)
        source = self._locate(address)[0]
        credential = source.credential(profile)
        # An adapter may find a key by itself, which is known only once it is built. If building
        # it fails, the first call will report that.
        with contextlib.suppress(SpectreError):
            _ = source.adapter
        return Binding(address, profile, credential.pinned())

    def target(self, binding: Binding, operation: Operation) -> Target:
        source, name = self._locate(binding.model)
        target = self._resolve(source, name, _named(binding.profile), operation)
        if binding._credential is None:
            return target
        if not binding._credential.is_copy_of(target.credential):
            raise SpectreError("invalid_request", "that Binding is another Runtime's: bind again")
        return attrs.evolve(target, credential=binding._credential)

    def route(self, name: str) -> Route:
        if not isinstance(name, str) or name not in self.routes:
            raise SpectreError(
                "unknown_route", f'no route is named "{name}": {checks.suggest(name, self.routes)}'
            )
        return self.routes[name]

    def choices(self, route: Route, operation: Operation) -> list[Binding]:
        """A route's targets for one operation, best first.

        Vectors from different models cannot be compared, so for embedding, only the targets with
        the same vector space as the first are returned.
        """
        chosen, spaces = [], []
        for target in ranked(route):
            source, name = self._locate(target.model)
            model = source.declaration(name)
            if model is None or model.kind is kind_for(operation):
                spaces.append((model and model.space) or target.model)
                if operation is not Operation.EMBED or spaces[-1] == spaces[0]:
                    chosen.append(Binding(target.model, _named(target.profile)))
        if not chosen:
            raise SpectreError(
                "operation_unsupported",
                f'route "{route.name}" has no model of kind {kind_for(operation)}: add one',
            )
        return chosen

    def same_endpoint(
        self, identity: str, address: str, profile: str | None, operation: Operation
    ) -> Target | None:
        """A target that can continue another Runtime's call: the same api at the same address."""
        provider, _, name = address.partition("/")
        with contextlib.suppress(SpectreError):  # A broken plugin only means there is no match.
            self._source(provider)
        others = (source for source in self.sources.values() if source.is_interchangeable)
        for source in (self.sources.get(provider), *others):
            if source is not None and source.identity == identity:
                try:
                    target = self._resolve(source, name, profile, operation)
                    target.credential.check()
                    return target
                except SpectreError:
                    continue
        return None

    def _locate(self, address: object) -> tuple[Source, str]:
        provider, _, name = address.partition("/") if isinstance(address, str) else ("", "", "")
        if not (provider and name):
            raise checks.invalid("model", '"provider/name", such as "openai/gpt-4o"', address)
        if (server := self._served_by.get(checks.name("model", address))) is not None:
            raise SpectreError(
                "unknown_model",
                f'"{address}" is the name of a model of provider "{server}": write '
                f'"{server}/{address}", or declare a provider "{provider}" if that is meant',
                field="model",
            )
        if (source := self._source(provider)) is None:
            hint = "declare it with Provider(...)"
            others = checks.suggest(provider, {*self.sources, *preset_names()})
            message = f'no provider is named "{provider}": {hint}, or {others}'
            raise SpectreError("unknown_provider", message, field="model", hint=hint)
        source.check_model(name)
        self.in_use.add(source.identity)
        return source, name

    def _source(self, name: str) -> Source | None:
        if name not in self.sources and preset_for(name):
            self.sources[name] = Source(Provider(name), self._http_client)
        return self.sources.get(name)


def _named(profile: str | None) -> str | None:
    """The default profile is always `None`, so that it has one circuit and reasoning scope."""
    return None if profile == DEFAULT_PROFILE else profile


def _resolve_and_log(
    published: PriceList | None, source: Source, name: str, profile: str | None, op: Operation
) -> Target:
    target = attrs.evolve(resolve(source, name, profile, op), published=published)
    _log.debug("opened %s with profile %s", target.address, profile or DEFAULT_PROFILE)
    if target.model.lifecycle == "deprecated":
        instead = target.model.replacement or "another model"
        _log.warning("%s is deprecated: move to %s", target.address, instead)
    return target


def _by_name(declared: Iterable[_D], kind: type[_D]) -> dict[str, _D]:
    word = kind.__name__.lower()
    if not isinstance(declared, Iterable):
        raise checks.invalid(f"{word}s", f"a list of {kind.__name__}", declared)
    named: dict[str, _D] = {}
    for one in declared:
        if not isinstance(one, kind):
            raise checks.invalid(f"each {word}", f"a {kind.__name__}", one)
        if named.setdefault(one.name, one) is not one:
            code = "invalid_provider" if kind is Provider else "invalid_request"
            raise SpectreError(code, f'two {word}s are named "{one.name}": rename one')
    return named
