"""`POST /embeddings`."""

import struct
from typing import Any

import msgspec

from spectre import Dispatch, SpectreError
from spectre.adapter import (
    Bounds,
    Capability,
    Descriptor,
    ProviderEvent,
    ProviderFailed,
    Request,
    Transport,
)
from spectre_adapters._embedding import EMBEDDING_FIELDS, Vector, billed, embedded
from spectre_adapters._lowering import Json, given
from spectre_adapters._openai.cost import Costed
from spectre_adapters._traits import Vendor, traits_of
from spectre_adapters._usage import Count, started
from spectre_adapters.http import HttpAdapter, SingleReplyAdapter, protocol_error

_MODELS_REMEMBERED = 64


class _Item(msgspec.Struct):
    embedding: Vector | str
    index: int | None = None


class _Usage(Costed):
    prompt_tokens: Count | None = None
    total_tokens: Count | None = None


class _Embeddings(msgspec.Struct):
    data: list[_Item]
    usage: _Usage | None = None


class Embedder(SingleReplyAdapter):
    """Asks for Base64, as OpenAI's SDK does, since it is many times as quick to read.

    A server that does not know of it sends numbers all the same, or else refuses the request.
    """

    fields = EMBEDDING_FIELDS
    # OpenAI takes 2,048, but the reply must fit max_parser_residual_bytes at 4,096 dimensions.
    max_batch = 64
    may_refuse_base64 = True

    def __init__(self, parent: HttpAdapter, vendor: Vendor, routing: Json | None) -> None:
        super().__init__(parent)
        self._routing = routing
        self._encodings: dict[str, str] = {}  # what each model is known to take
        mistral = traits_of("", None, vendor).mistral_forms
        self._size_field = "output_dimension" if mistral else "dimensions"

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> Transport:
        body, model = descriptor.body, descriptor.body["model"]
        try:
            transport = await super().open(descriptor, bounds)
        except SpectreError as error:
            is_refused = error.dispatch is Dispatch.REFUSED and error.status in (400, 422)
            is_untried = self.may_refuse_base64 and self._encodings.get(model) != "base64"
            if not (is_refused and is_untried and body["encoding_format"] == "base64"):
                raise
            body = body | {"encoding_format": "float"}
            transport = await self.parent.stream("POST", descriptor.path, body, bounds)
        if len(self._encodings) >= _MODELS_REMEMBERED:
            self._encodings.clear()
        self._encodings[model] = body["encoding_format"]
        return transport

    def compile(self, request: Request) -> Descriptor:
        body = {
            "model": request.model,
            "input": [message.text for message in request.messages],
            "encoding_format": self._encodings.get(request.model, "base64"),
            self._size_field: request.dimensions,
            "provider": self._routing,
        }
        return Descriptor(body=given(body), path="/embeddings")

    def read(self, document: Any, descriptor: Descriptor, bounds: Bounds) -> list[ProviderEvent]:
        reply = msgspec.convert(document, _Embeddings)
        usage = reply.usage or _Usage()
        reports_cost = Capability.COST_USAGE in self.capabilities(descriptor.body["model"])
        cost = usage.total_cost() if reports_cost else None
        head = [started(document), *billed(usage.prompt_tokens or usage.total_tokens, cost)]
        try:
            return [*head, embedded(_vector(item.embedding) for item in _in_order(reply.data))]
        except SpectreError as error:
            return [*head, ProviderFailed(error)]


class PackedEmbedder(Embedder):
    max_batch = 256
    may_refuse_base64 = False


def _in_order(items: list[_Item]) -> list[_Item]:
    if all(item.index is None for item in items):
        return items
    # A server that writes its JSON from protocol buffers leaves a zero out.
    placed = {item.index or 0: item for item in items}
    if placed.keys() != set(range(len(items))):
        raise protocol_error("vectors whose indexes repeat or skip a number")
    return [placed[index] for index in range(len(items))]


def _vector(embedding: Vector | str) -> Vector:
    if not isinstance(embedding, str):
        return embedding
    try:
        data = msgspec.convert(embedding, bytes)
        return struct.unpack(f"<{len(data) // 4}f", data)
    except (msgspec.ValidationError, struct.error):
        raise protocol_error("a vector that is not 32-bit floats in base64") from None
