"""What `/api/show` says of a model. A check is skipped if the server omits what it needs."""

import re
from typing import Any

import attrs

from spectre import Dispatch, SpectreError
from spectre.adapter import Bounds
from spectre_adapters._json import bytes_of
from spectre_adapters._lowering import Json
from spectre_adapters.http import HttpAdapter, token_count

_LEAST_OVERHEAD = 512
_LARGEST_WINDOW = 10**9
# A template's tags that hold no string, and so print nothing of their own.
_SILENT_TAGS = re.compile(r"""\{\{[^{}'"`]*\}\}|\{%[^{}'"`]*%\}""")


@attrs.frozen
class Card:
    """`fields` is the reply as it came, so each value may be absent or of any type."""

    address: str
    fields: Json

    @property
    def window(self) -> int | None:
        match self.fields.get("model_info"):
            case dict(info):
                architecture = info.get("general.architecture")
                length = token_count(info.get(f"{architecture}.context_length")) or 0
                return length if 0 < length <= _LARGEST_WINDOW else None
        return None

    def overhead(self, body: Json) -> int:
        """The most tokens that the model adds to a prompt, at a token a byte."""
        texts = [_SILENT_TAGS.sub("", _text(self.fields.get("template")))]
        # A request's system text takes the place of the model's own.
        if not any(message["role"] == "system" for message in body["messages"][:1]):
            texts.append(_text(self.fields.get("system")))
        if isinstance(examples := self.fields.get("messages"), list):
            texts += [_text(one.get("content")) for one in examples if isinstance(one, dict)]
        return max(len(bytes_of("".join(texts))), _LEAST_OVERHEAD)

    def check(self, body: Json) -> None:
        """Raises if the model cannot do what the request asks."""
        able = self.fields.get("capabilities")
        if not (able and isinstance(able, list) and all(isinstance(one, str) for one in able)):
            return
        if "completion" not in able:
            raise self._refusal("generate text", "completion", "choose a chat model")
        if body.get("think") and "thinking" not in able:
            cure = "remove reasoning_effort, or choose a model that can"
            raise self._refusal("think", "thinking", cure)
        if has_images(body) and "vision" not in able:
            cure = 'choose a model that can, or declare inputs=["text"] to leave tools\' images out'
            raise self._refusal("see images", "vision", cure)

    def _refusal(self, action: str, capability: str, cure: str) -> SpectreError:
        return SpectreError(
            "request_rejected",
            f'{self.address} cannot {action}, as it lacks the capability "{capability}": {cure}',
            dispatch=Dispatch.NOT_SENT,
        )


def has_images(body: Json) -> bool:
    return any("images" in message for message in body.get("messages", ()))


async def card_of(adapter: HttpAdapter, model: str, bounds: Bounds) -> Card:
    try:
        reply = await adapter.preflight("/api/show", {"model": model}, bounds)
    except SpectreError:
        # Proxies refuse this path in many ways, and a real fault will show in the call itself.
        reply = None
    return Card(f"{adapter.endpoint.name}/{model}", reply if isinstance(reply, dict) else {})


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
