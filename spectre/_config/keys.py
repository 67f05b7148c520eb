"""A place in a deployment file, and what can be said to be wrong there."""

import json
import os
import re

import attrs

from spectre._catalog.credential import REFERENCE
from spectre._errors.error import SpectreError

_BARE = re.compile(r"[A-Za-z0-9_-]+")


@attrs.frozen
class Key:
    """`key / "name"` is a key of this table, and `key / 0` an item of this list."""

    file: str
    path: str = ""

    def __truediv__(self, step: str | int) -> "Key":
        if isinstance(step, int):
            return Key(self.file, f"{self.path}[{step}]")
        name = step if _BARE.fullmatch(step) else json.dumps(step, ensure_ascii=False)
        return Key(self.file, f"{self.path}.{name}" if self.path else name)

    def mistake(self, problem: str) -> SpectreError:
        """`problem` never quotes a value, since any of them may be a misplaced secret."""
        place = f"{self.file}: {self.path}" if self.path else self.file
        return SpectreError("invalid_config", f"{place}: {problem}")

    def expanded(self, text: str) -> str:
        """The text, with each `${env:NAME}` replaced by that variable's value."""

        def read(reference: re.Match[str]) -> str:
            if not (value := os.environ.get(reference[1], "").strip()):
                raise self.mistake(f"{reference[1]} is not set: set it in the environment")
            return value

        return REFERENCE.sub(read, text)
