"""Reads safetensors files. The format's own library needs torch for bfloat16."""

import json
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spectre_adapters.local._files import damaged, unsupported, weight_files

Floats: TypeAlias = NDArray[np.float32]

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100_000_000


class Tensors:
    """The tensors of a folder, each read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, tuple[Path, int, Any]] = {}
        for path in (folder / name for name in weight_files(folder)):
            try:
                with path.open("rb") as file:
                    size = int.from_bytes(file.read(8), "little")
                    if size > _MAX_HEADER_BYTES:
                        raise damaged(path, "not a safetensors file, perhaps a Git LFS pointer")
                    header = dict(json.loads(file.read(size)))
            except (OSError, ValueError, TypeError) as error:
                raise damaged(path, error) from None
            self._entries |= {name: (path, 8 + size, entry) for name, entry in header.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str, *shape: int) -> Floats:
        if name not in self:
            raise damaged(self._folder, f"it has no tensor {name}")
        path, start, entry = self._entries[name]
        try:
            kind = entry["dtype"]
            if kind not in _STORED_AS:
                raise unsupported(f"{kind} weights", "use its F32, F16 or BF16 original")
            if tuple(entry["shape"]) != shape:
                raise damaged(path, f"{name} is {entry['shape']}, but config.json says {shape}")
            offset = start + entry["data_offsets"][0]
            stored = np.memmap(path, _STORED_AS[kind], "r", offset, shape)
        except (OSError, ValueError, TypeError, LookupError, OverflowError) as error:
            raise damaged(path, error) from None
        values: Floats
        if kind == "BF16":  # The top half of a float32.
            values = np.left_shift(np.asarray(stored), 16, dtype=np.uint32).view(np.float32)
        else:
            values = np.array(stored, np.float32)
        if not np.isfinite(values).all():
            raise damaged(path, f"{name} holds values that are not finite")
        return values
