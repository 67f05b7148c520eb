"""What a model's name stands for: weights on the server, or a model in Ollama's cloud."""

import re

import msgspec

from spectre import Decision, Dispatch, Disposition, SpectreError
from spectre.adapter import Bounds
from spectre_adapters.http import HttpAdapter
from spectre_adapters.ollama._settings import Settings

_CLOUD_TAG = re.compile(r":([^:/]*-|\s*)cloud\s*\Z", re.IGNORECASE)
_IMPLIED = re.compile(r"\A(registry\.ollama\.ai/)?(library/)?|(:latest)?(:local)?\Z")
_NOT_LOCAL = 'it runs on another machine, which the wire setting "local_only" forbids'


class Installed(msgspec.Struct):
    """`digest` is the manifest's, so it covers the weights, the template and the parameters."""

    digest: str
    name: str = ""
    model: str = ""
    remote_host: str | None = None
    remote_model: str | None = None


class _Tags(msgspec.Struct):
    models: list[Installed] | None


def is_cloud(model: str) -> bool:
    return _CLOUD_TAG.search(model) is not None


def refusals(model: str, settings: Settings) -> tuple[Decision, ...]:
    refused = settings.local_only and is_cloud(model)
    return (Decision("model", Disposition.REJECTED, _NOT_LOCAL),) if refused else ()


async def look_up(
    adapter: HttpAdapter, model: str, settings: Settings, bounds: Bounds
) -> Installed | None:
    """The server's entry, which only a cloud model may lack. Enforces `local_only`."""
    provider = adapter.endpoint.name
    try:
        tags = msgspec.convert(await adapter.preflight("/api/tags", None, bounds), _Tags)
    except msgspec.ValidationError:
        raise SpectreError(
            "provider_protocol_error",
            f'provider "{provider}" does not list its models as Ollama does: check base_url',
            dispatch=Dispatch.NOT_SENT,
        ) from None
    entries = {_short(entry.name or entry.model): entry for entry in tags.models or ()}
    found = entries.get(_short(model))
    if found is None and not is_cloud(model):
        raise SpectreError(
            "unknown_model",
            f'provider "{provider}" has no model "{model}" installed: get it with `ollama pull`',
            dispatch=Dispatch.NOT_SENT,
        )
    # A copy of a cloud model can have any name.
    if settings.local_only and (found is None or found.remote_host or found.remote_model):
        raise SpectreError(
            "request_rejected",
            f"{provider}/{model} cannot be used, because {_NOT_LOCAL}: choose another model",
            dispatch=Dispatch.NOT_SENT,
        )
    return found


def _short(model: str) -> str:
    return _IMPLIED.sub("", model.lower())
