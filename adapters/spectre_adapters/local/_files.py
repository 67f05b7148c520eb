"""The files of a model's folder, and the errors for bad ones."""

import json
from pathlib import Path
from typing import Any

from spectre import Dispatch, SpectreError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
CONVERTED_WEIGHTS = "model.bin"
CHAT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
)


def damaged(path: Path, why: object) -> SpectreError:
    if isinstance(why, OSError):
        why = why.strerror or why
    return SpectreError(
        "model_corrupt",
        f"{path} is missing or damaged ({why}): restore it, or delete its folder if that is in "
        "a cache",
        dispatch=Dispatch.NOT_SENT,
    )


def unsupported(what: str, cure: str) -> SpectreError:
    return SpectreError(
        "model_unsupported",
        f"the local adapter cannot run a model with {what}: {cure}",
        dispatch=Dispatch.NOT_SENT,
    )


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(value, dict):
        raise damaged(path, "not a JSON object")
    return value


def weight_files(folder: Path) -> list[str]:
    """The names of the safetensors files, which need not be there yet."""
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        return [WEIGHTS]
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in places.values()
    ):
        raise damaged(index, "its weight_map must name files beside it")
    return sorted(set(places.values()))
