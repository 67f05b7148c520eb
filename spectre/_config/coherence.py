"""What only the catalog can judge: adapters' settings, and the names that routes use."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from spectre._catalog.catalog import Catalog
from spectre._catalog.source import Source
from spectre._config.keys import Key
from spectre._config.tables import ENDPOINT
from spectre._values.errors import SpectreError
from spectre._values.provider import Provider
from spectre._values.route import Route


def check_provider(provider: Provider, key: Key) -> None:
    """A fault is laid on the first key with which it appears."""
    if (fault := _fault(provider)) is not None:
        problem = fault.removeprefix(f'provider "{provider.name}" ')
        if "base_url" in problem.partition('"')[0]:
            raise (key / "endpoint" / "base_url").mistake(problem)
        culprit = next(
            (at for at, so_far in _growing(provider, key) if _fault(so_far) == fault), key
        )
        raise culprit.mistake(problem)


def _fault(provider: Provider) -> str | None:
    try:
        assert Source(provider, None).adapter is not None
    except SpectreError as error:
        return error.message
    return None


def _growing(provider: Provider, key: Key) -> Iterator[tuple[Key, Provider]]:
    given: dict[str, Any] = {}
    if provider.api is None:
        yield key, Provider(provider.name)
    for name, value in attrs.asdict(provider, recurse=False).items():
        if name not in ("name", "wire"):
            given[name] = value
            at = key / "endpoint" / name if name in ENDPOINT else key / name
            yield at, Provider(provider.name, **given)
    wire = {}
    for name, wire[name] in provider.wire.items():
        yield key / "wire" / name, attrs.evolve(provider, wire=dict(wire))


def check_routes(routes: Sequence[Route], providers: Sequence[Provider], key: Key) -> None:
    catalog = Catalog(providers)
    for route in routes:
        for t, tier in enumerate(route.tiers):
            for n, target in enumerate(tier.targets):
                at = key / route.name / "tiers" / t / "targets" / n
                for name, profile in (("model", None), ("profile", target.profile)):
                    try:
                        catalog.check_address(target.model, profile)
                    except SpectreError as error:
                        problem = error.message.replace("with Provider(...)", "under [providers]")
                        raise (at / name).mistake(problem) from None
