"""The `wire` settings of a local provider."""

import os
from pathlib import Path
from typing import Annotated

import attrs
import msgspec

from spectre.adapter import Endpoint
from spectre_adapters.http import wire_settings


class Settings(msgspec.Struct, frozen=True):
    cache: Annotated[str, msgspec.Meta(pattern=r"^[^\x00]+$")] | None = None
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    max_queued: Annotated[int, msgspec.Meta(ge=1)] = 64
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0, le=10)] = 1.1

    def cache_folder(self) -> Path:
        xdg = os.environ.get("XDG_CACHE_HOME", "")
        default = os.path.join(xdg if os.path.isabs(xdg) else "~/.cache", "spectre")
        root = self.cache or os.environ.get("SPECTRE_CACHE") or default
        return Path(os.path.expanduser(root), "models").absolute()


def read_settings(endpoint: Endpoint) -> Settings:
    wire = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in endpoint.wire.items()
    }
    return wire_settings(attrs.evolve(endpoint, wire=wire), Settings)
