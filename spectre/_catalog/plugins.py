"""Adapters and presets that installed packages register as entry points.

A plugin is imported only when it is named, so a broken one harms no other provider.
"""

import functools
from collections.abc import Collection, Mapping
from importlib import metadata
from typing import Any

from spectre._errors.error import SpectreError

ADAPTERS = "spectre.adapters"
PRESETS = "spectre.presets"

_NOUNS = {ADAPTERS: "adapter", PRESETS: "preset"}
_OUR_MODULES = "spectre_adapters."


@functools.cache
def registered(group: str) -> Mapping[str, Collection[metadata.EntryPoint]]:
    found: dict[str, dict[str, metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=group):
        found.setdefault(entry.name, {})[entry.value] = entry
    return {name: [*entries.values()] for name, entries in found.items()}


def _theirs(entries: Collection[metadata.EntryPoint]) -> list[metadata.EntryPoint]:
    return [entry for entry in entries if not entry.value.startswith(_OUR_MODULES)]


def load(group: str, name: str, *, is_taken: bool = False) -> Any:
    """Raises `invalid_provider` if the name has two owners, or its plugin cannot be imported."""
    entries = registered(group)[name]
    theirs = _theirs(entries)
    if theirs and (is_taken or len(theirs) < len(entries)):
        raise fault(group, name, "takes the name of a built-in one: rename or uninstall it")
    if len(theirs) > 1:
        raise fault(group, name, "is registered more than once: keep only one of those packages")
    try:
        return next(iter(entries)).load()
    except Exception as error:
        problem = f"failed to import ({type(error).__name__}: {error}): repair or uninstall it"
        raise fault(group, name, problem) from error


def fault(group: str, name: str, problem: str) -> SpectreError:
    entries = registered(group)[name]
    theirs = _theirs(entries) or entries
    owners = " and ".join(
        sorted(
            f"{entry.dist.name} ({entry.value})" if entry.dist else entry.value for entry in theirs
        )
    )
    return SpectreError("invalid_provider", f'the {_NOUNS[group]} "{name}" of {owners} {problem}')
