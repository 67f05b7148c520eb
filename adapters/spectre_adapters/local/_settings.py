"""The `wire` settings of a local provider."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from spectre import SpectreError
from spectre.adapter import Endpoint


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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
    try:
        return msgspec.convert(wire, Settings)
    except msgspec.ValidationError as error:
        raise SpectreError(
            "invalid_provider",
            f'provider "{endpoint.name}" has a bad wire setting ({error}): the settings are '
            + ", ".join(Settings.__struct_fields__),
        ) from None
