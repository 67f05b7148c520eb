"""Well-known endpoints. A preset never lists models: those change faster than releases do."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Preset:
    """`home_wire` applies only at the preset's own URL, since look-alike servers may lack it."""

    api: str
    base_url: str | None = None
    key_variable: str | None = None
    wire: Mapping[str, Any] = attrs.field(factory=dict)
    home_wire: Mapping[str, Any] = attrs.field(factory=dict)


PRESETS: Mapping[str, Preset] = {
    "local": Preset("local"),
    "openai": Preset(
        "openai-chat",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        home_wire={"max_tokens_field": "max_completion_tokens"},
    ),
}
