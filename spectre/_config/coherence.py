"""What only the catalog can judge: adapters' settings, and the names that routes use."""

from collections.abc import Sequence

from spectre._catalog.catalog import Catalog
from spectre._catalog.source import Source
from spectre._config.keys import Key
from spectre._config.tables import ENDPOINT
from spectre._errors.error import SpectreError
from spectre._values.provider import Provider
from spectre._values.route import Route


def check_provider(provider: Provider, key: Key) -> None:
    try:
        _ = Source(provider, None).adapter
    except SpectreError as error:
        if error.field in ENDPOINT:
            key /= "endpoint"
        for name in error.field.split(".", 1) if error.field else ():
            key /= name
        raise key.mistake(error.message) from None


def check_routes(routes: Sequence[Route], providers: Sequence[Provider], key: Key) -> None:
    catalog = Catalog(providers)
    for route in routes:
        for t, tier in enumerate(route.tiers):
            for n, target in enumerate(tier.targets):
                try:
                    catalog.check_address(target.model, target.profile)
                except SpectreError as error:
                    problem = error.message
                    if error.code == "unknown_provider" and error.hint:
                        problem = problem.replace(error.hint, "declare it under [providers]")
                    at = key / route.name / "tiers" / t / "targets" / n
                    raise (at / (error.field or "model")).mistake(problem) from None
