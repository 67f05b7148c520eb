"""`--config`, and the commands that only read it: `spectre check` and `spectre models`."""

import os
from decimal import Decimal

import attrs
import click
from click.core import ParameterSource

from spectre import Model, Prices, Rate, SpectreError
from spectre._catalog.catalog import Binding, Catalog
from spectre._cli import exits, figures, tables, terminal
from spectre._cli.tables import Table, json_option
from spectre._config import Deployment, load
from spectre._values.request import Operation

config_option = click.option(
    "-c",
    "--config",
    metavar="FILE",
    envvar="SPECTRE_CONFIG",
    help="A deployment file, in TOML. By default $SPECTRE_CONFIG.",
)

_HEADINGS = ("model", "kind", "lifecycle", "max in", "max out", "prices", "routes", "rate")


def store_over_file(option: str | None) -> str | None:
    """The store that overrides the deployment file's, if there is one.

    The order of precedence is `--store`, the file of `--config`, `$SPECTRE_STORE`, and the file of
    `$SPECTRE_CONFIG`.
    """
    source = click.get_current_context().get_parameter_source("config")
    return option or (None if source is ParameterSource.COMMANDLINE else store_of(None))


def store_of(file: Deployment | None) -> str | None:
    return (file.store if file else None) or os.environ.get("SPECTRE_STORE") or None


def _required(config: str | None) -> str:
    if not config:
        raise click.UsageError("there is no deployment file: pass --config, or set SPECTRE_CONFIG")
    return config


@click.command()
@click.argument("file", required=False)
@config_option
@json_option
def check(*, file: str | None, config: str | None, as_json: bool) -> None:
    """Check a deployment file.

    FILE stands in for --config. No key is needed, and no provider, store or MCP server is opened.
    """
    path = _required(file or config)
    try:
        deployment = load(path)
        deployment.check_store(os.environ.get("SPECTRE_STORE") or None)
    except SpectreError as error:
        if as_json:
            tables.show_json({"ok": False, "error": exits.as_json(error)})
        raise
    names = {
        "providers": [provider.name for provider in deployment.providers],
        "models": list(_declared(deployment)),
        "routes": [route.name for route in deployment.routes],
    }
    rates, servers = _rates(deployment), [server.name for server in deployment.servers]
    if as_json:
        exact = {name: attrs.asdict(rate) for name, rate in rates.items()}
        tables.show_json({"ok": True, "error": None, **names, "rates": exact, "mcp": servers})
    else:
        names |= {"MCP servers": servers} if servers else {}
        counts = (f"{len(of)} {noun[:-1] if len(of) == 1 else noun}" for noun, of in names.items())
        limited = [
            terminal.cell(f"{name if '/' in name else f'each model of {name}'}: {_rate(rate)}")
            for name, rate in rates.items()
        ]
        tables.show("\n".join([f"{path} is valid: {', '.join(counts)}", *limited]))


@click.command()
@config_option
@json_option
def models(*, config: str | None, as_json: bool) -> None:
    """List the models that a deployment file declares.

    No key is needed, and no provider is asked. Prices are US dollars per million tokens.
    """
    deployment = load(_required(config))
    catalog = Catalog(deployment.providers, prices=deployment.prices)
    listed = [
        (address, _priced(model, address, catalog), _routes_to(address, deployment))
        for address, model in _declared(deployment).items()
    ]
    if as_json:
        tables.show_json(
            [
                {"model": address, **attrs.asdict(model, value_serializer=_exact), "routes": routes}
                for address, model, routes in listed
            ]
        )
        return
    rows = [
        (
            address,
            model.kind,
            model.lifecycle,
            str(model.max_input_tokens or "-"),
            str(model.max_output_tokens or "-"),
            _prices(model.prices),
            ",".join(routes) or "-",
            _rate(model.rate),
        )
        for address, model, routes in listed
    ]
    tables.show(Table(rows, _HEADINGS, spare=("max in", "routes", "lifecycle")))
    for provider in deployment.providers:
        if not provider.models:
            each = f" Each has the rate {_rate(provider.rate)}." if provider.rate else ""
            terminal.aside(
                f'Provider "{provider.name}" declares no models, so any name passes.{each}'
            )


def _declared(deployment: Deployment) -> dict[str, Model]:
    """Each model has the rate that applies to it, which may be its provider's."""
    return {
        f"{provider.name}/{model.name}": attrs.evolve(model, rate=model.rate or provider.rate)
        for provider in deployment.providers
        for model in provider.models
    }


def _rates(deployment: Deployment) -> dict[str, Rate]:
    """As they are written, by the provider's name or the model's address."""
    written: dict[str, Rate | None] = {}
    for provider in deployment.providers:
        written[provider.name] = provider.rate
        written |= {f"{provider.name}/{model.name}": model.rate for model in provider.models}
    return {name: rate for name, rate in written.items() if rate is not None}


def _rate(rate: Rate | None) -> str:
    if rate is None:
        return "-"
    counts = {"request": rate.requests, "token": rate.tokens}
    windowed = " and ".join(f"{n:,} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n)
    parts = [f"{windowed} per {rate.per:,.10g} s"] if windowed else []
    return ", ".join(parts + ([f"{rate.concurrent:,} at once"] if rate.concurrent else []))


def _priced(model: Model, address: str, catalog: Catalog) -> Model:
    try:
        target = catalog.target(Binding(address, None), Operation(model.kind))
    except SpectreError:  # It cannot be called without more, such as a profile.
        return model
    return attrs.evolve(model, prices=target.prices())


def _routes_to(address: str, deployment: Deployment) -> list[str]:
    return [
        route.name
        for route in deployment.routes
        if any(target.model == address for tier in route.tiers for target in tier.targets)
    ]


def _exact(_owner: object, _field: object, value: object) -> object:
    return figures.exact(value) if isinstance(value, Decimal) else value


def _prices(prices: Prices | None) -> str:
    if prices is None:
        return "-"
    main = {"in": prices.input, "out": prices.output, "a minute": prices.audio_minute}
    return ", ".join(f"{figures.dollars(p)} {per}" for per, p in main.items() if p is not None)
