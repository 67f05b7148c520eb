"""Gemini's embedding models have methods of their own. The older ones are asked to `predict`."""

from collections.abc import Callable
from typing import Any

import msgspec

from spectre import Dispatch, SpectreError
from spectre.adapter import Bounds, Descriptor, ProviderEvent, ProviderFailed, Request
from spectre_adapters._embedding import EMBEDDING_FIELDS, Vector, billed, embedded
from spectre_adapters._lowering import given
from spectre_adapters._usage import Count
from spectre_adapters.http import HttpAdapter, SingleReplyAdapter, token_sum


class _Statistics(msgspec.Struct):
    token_count: Count = None
    truncated: bool | None = None


class _Embedding(msgspec.Struct):
    values: Vector
    statistics: _Statistics = msgspec.field(default_factory=_Statistics)


class _Prediction(msgspec.Struct):
    embeddings: _Embedding


class _Usage(msgspec.Struct, rename="camel"):
    prompt_token_count: Count = None


class _Embeddings(msgspec.Struct, rename="camel"):
    """Each method fills one of the first three fields."""

    embedding: _Embedding | None = None
    embeddings: list[_Embedding] = []
    predictions: list[_Prediction] = []
    usage_metadata: _Usage = msgspec.field(default_factory=_Usage)
    truncated: bool | None = None


class Embedder(SingleReplyAdapter):
    fields = EMBEDDING_FIELDS
    max_batch = 100

    def __init__(self, parent: HttpAdapter, resource: Callable[[str], str]) -> None:
        """`resource` gives the path of a model."""
        super().__init__(parent)
        self._resource = resource

    def compile(self, request: Request) -> Descriptor:
        texts, path = [message.text for message in request.messages], self._resource(request.model)
        config = given({"outputDimensionality": request.dimensions, "autoTruncate": False})
        if "gemini" not in request.model:
            body = {"instances": [{"content": text} for text in texts], "parameters": config}
            return Descriptor(body=body, path=f"{path}:predict")
        each = [
            {"content": {"role": "user", "parts": [{"text": text}]}, "embedContentConfig": config}
            for text in texts
        ]
        if len(each) == 1:
            return Descriptor(body=each[0], path=f"{path}:embedContent")
        return Descriptor(body={"requests": each}, path=f"{path}:batchEmbedContents")

    def read(self, document: Any, descriptor: Descriptor, bounds: Bounds) -> list[ProviderEvent]:
        reply = msgspec.convert(document, _Embeddings)
        found = [reply.embedding] if reply.embedding else reply.embeddings
        found = found or [prediction.embeddings for prediction in reply.predictions]
        tokens = reply.usage_metadata.prompt_token_count
        tokens = tokens or token_sum(*(one.statistics.token_count for one in found))
        if reply.truncated or any(one.statistics.truncated for one in found):
            error = SpectreError(
                "provider_rejected",
                "Vertex AI cut a text that is too long for the model: split it into shorter ones",
                reason="context_length_exceeded",
                dispatch=Dispatch.ANSWERED,
            )
            return [*billed(tokens), ProviderFailed(error)]
        return [*billed(tokens), embedded(one.values for one in found)]
