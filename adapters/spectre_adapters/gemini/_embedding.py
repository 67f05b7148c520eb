"""`batchEmbedContents`."""

from typing import Any

import msgspec

from spectre.adapter import Bounds, Descriptor, ProviderEvent, Request
from spectre_adapters._embedding import EMBEDDING_FIELDS, Vector, billed, embedded
from spectre_adapters._lowering import given
from spectre_adapters._usage import Count
from spectre_adapters.gemini._request import method_path, resource
from spectre_adapters.http import SingleReplyAdapter


class _Embedding(msgspec.Struct):
    values: Vector


class _Usage(msgspec.Struct, rename="camel"):
    prompt_token_count: Count | None = None


class _Reply(msgspec.Struct, rename="camel"):
    embeddings: list[_Embedding]
    usage_metadata: _Usage | None = None


class Embedder(SingleReplyAdapter):
    fields = EMBEDDING_FIELDS
    max_batch = 100

    def compile(self, request: Request) -> Descriptor:
        each = given({"model": resource(request.model), "outputDimensionality": request.dimensions})
        requests = [
            each | {"content": {"parts": [{"text": message.text}]}} for message in request.messages
        ]
        path = method_path(request.model, "batchEmbedContents")
        return Descriptor(body={"requests": requests}, path=path)

    def read(self, document: Any, descriptor: Descriptor, bounds: Bounds) -> list[ProviderEvent]:
        reply = msgspec.convert(document, _Reply)
        tokens = (reply.usage_metadata or _Usage()).prompt_token_count
        return [*billed(tokens), embedded(item.values for item in reply.embeddings)]
