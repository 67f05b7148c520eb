"""Fields that no option models, written into a body: `json_set` and `wire.extra_body`.

A key is a path, where a dot descends and `\\.` is a dot in a name.
"""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from typing import Any

_MOST_KEYS = 32
_MOST_BYTES = 65_536
_MOST_DEPTH = 32

Path = tuple[str, ...]


def _path(key: str) -> Path:
    return tuple(name.replace("\\.", ".") for name in re.split(r"(?<!\\)\.", key))


def _leaves(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping) and value and len(path) <= _MOST_DEPTH:
        for name, inner in value.items():
            yield from _leaves((*path, name), inner)
    else:
        yield path, value


def folded(path: Path) -> Path:
    """Servers written in Go, such as Ollama, read a field's name in any letter case."""
    return tuple(str(name).casefold() for name in path)


def _overlap(one: Path, other: Path) -> bool:
    return one[: len(other)] == other[: len(one)]


def fault(patch: Mapping[str, Any], reserved: AbstractSet[str] | None) -> str | None:
    """Why a patch may not be used, as the end of a sentence about it."""
    if reserved is None:
        return "has no body to go into with this adapter: remove it"
    if len(patch) > _MOST_KEYS:
        return f"has more than {_MOST_KEYS} keys: remove some"
    try:
        size = len(json.dumps(dict(patch), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        return "holds something that is not JSON: convert it"
    if size > _MOST_BYTES:
        return f"is larger than {_MOST_BYTES} bytes: shorten it"
    owned_paths = [(owned, folded(_path(owned))) for owned in sorted(reserved)]
    for key, value in patch.items():
        if not isinstance(key, str) or not all(_path(key)):
            return 'has a key that is not a path: write one like "thinking.type"'
        for leaf, _ in _leaves(_path(key), value):
            if len(leaf) > _MOST_DEPTH:
                return f"is nested more than {_MOST_DEPTH} deep: flatten it"
            for owned, owned_path in owned_paths:
                if _overlap(folded(leaf), owned_path):
                    return f'sets "{owned}", which is reserved: use its option, if it has one'
    return None


def combine(*patches: Mapping[str, Any]) -> dict[Path, Any]:
    """The leaves to write. A later key replaces whatever an earlier one put at its path."""
    leaves: dict[Path, Any] = {}
    for patch in patches:
        for key, value in patch.items():
            path = _path(key)
            leaves = {leaf: old for leaf, old in leaves.items() if not _overlap(leaf, path)}
            leaves.update(_leaves(path, value))
    return leaves


def write(body: dict[str, Any], path: Path, value: Any) -> dict[str, Any] | None:
    """A copy of `body` with one more leaf, or `None` if that place is taken."""
    name, *rest = path
    if not rest:
        return None if name in body else {**body, name: copy.deepcopy(value)}
    inner = body.get(name, {})
    written = write(inner, tuple(rest), value) if isinstance(inner, dict) else None
    return None if written is None else {**body, name: written}
