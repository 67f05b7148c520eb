"""`POST /api/embed`."""

from typing import Any

import msgspec

from spectre.adapter import Bounds, Descriptor, ProviderEvent, Request
from spectre_adapters._embedding import EMBEDDING_FIELDS, Vector, billed, embedded
from spectre_adapters._lowering import given
from spectre_adapters._usage import Count, started
from spectre_adapters.http import HttpAdapter, SingleReplyAdapter
from spectre_adapters.ollama._models import refusals
from spectre_adapters.ollama._settings import Settings


class _Embeddings(msgspec.Struct):
    embeddings: list[Vector]
    prompt_eval_count: Count | None = None


class Embedder(SingleReplyAdapter):
    fields = EMBEDDING_FIELDS
    # Ollama has no limit, but the reply must fit max_parser_residual_bytes at 4,096 dimensions.
    max_batch = 128

    def __init__(self, parent: HttpAdapter, settings: Settings) -> None:
        super().__init__(parent)
        self._settings = settings

    def compile(self, request: Request) -> Descriptor:
        settings = self._settings
        body = {
            "model": request.model,
            "input": [message.text for message in request.messages],
            "dimensions": request.dimensions,
            "truncate": settings.truncate,
            "keep_alive": settings.keep_alive,
            "options": given({"num_ctx": settings.num_ctx}) or None,
        }
        decisions = refusals(request.model, settings)
        return Descriptor(body=given(body), path="/api/embed", decisions=decisions)

    def read(self, document: Any, descriptor: Descriptor, bounds: Bounds) -> list[ProviderEvent]:
        reply = msgspec.convert(document, _Embeddings)
        return [started(document), *billed(reply.prompt_eval_count), embedded(reply.embeddings)]
