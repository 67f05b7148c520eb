"""Pinning an OpenRouter call to one of the companies that serve its model."""

import re

from spectre import Dispatch, SpectreError
from spectre_adapters._json import one_line
from spectre_adapters._lowering import Json
from spectre_adapters.openai_chat._settings import Settings


def routing(settings: Settings) -> Json | None:
    if (slug := settings.upstream) is None:
        return None
    return {"order": [slug], "only": [slug], "allow_fallbacks": False, "require_parameters": True}


def check_served_by(name: str, settings: Settings) -> None:
    """A request holds a slug, like `amazon-bedrock/us`, and a reply a name: `Amazon Bedrock`."""
    expected = settings.upstream_name or settings.upstream
    if expected is not None and _plain(name) != _plain(expected):
        raise SpectreError(
            "provider_protocol_error",
            f'the answer came from "{one_line(name)}", not the upstream "{settings.upstream}": '
            'if those are the same, put the first in the wire setting "upstream_name"',
            dispatch=Dispatch.UNKNOWN,
        )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.partition("/")[0]).casefold()
