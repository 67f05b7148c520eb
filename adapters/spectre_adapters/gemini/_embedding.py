"""`batchEmbedContents`.

The API embeds only the beginning of a text that is too long, and does not say so. It is reported
to ignore `autoTruncate`, so each text that might be too long is counted first, which is free.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import trio

from spectre import Dispatch, SpectreError
from spectre.adapter import Bounds, Descriptor, ProviderEvent, Request, Transport
from spectre_adapters._embedding import EMBEDDING_FIELDS, Vector, billed, embedded
from spectre_adapters._lowering import Json, given
from spectre_adapters._preflight import count
from spectre_adapters._usage import Count
from spectre_adapters.gemini._request import method_path, resource
from spectre_adapters.http import SingleReplyAdapter

_COUNTS_AT_ONCE = 8
_TAKES_2048 = re.compile(r"embedding-00\d")


class _Embedding(msgspec.Struct):
    values: Vector


class _Usage(msgspec.Struct, rename="camel"):
    prompt_token_count: Count | None = None


class _Embeddings(msgspec.Struct, rename="camel"):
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

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> Transport:
        requests = descriptor.body["requests"]
        model = requests[0]["model"]
        most = self._max_input_tokens(model.removeprefix("models/"))
        # A token stands for at least one byte, and the model adds one of its own.
        contents = [one["content"] for one in requests]
        long = [one for one in contents if len(one["parts"][0]["text"].encode()) >= most]
        if long:
            await self._check_lengths(model, iter(long), most, bounds)
        return await super().open(descriptor, bounds)

    def _max_input_tokens(self, name: str) -> int:
        declared = self.endpoint.models.get(name) or self.endpoint.models.get(resource(name))
        if declared and declared.max_input_tokens:
            return declared.max_input_tokens
        return 2048 if _TAKES_2048.search((declared and declared.family) or name) else 8192

    async def _check_lengths(
        self, model: str, contents: Iterator[Json], most: int, bounds: Bounds
    ) -> None:
        path, errors = method_path(model, "countTokens"), []

        async def check_some() -> None:
            try:
                for content in contents:
                    body = {"contents": [content]}
                    counted = await count(self.parent, path, body, "totalTokens", bounds)
                    if counted and counted.tokens > most:
                        raise _too_long(counted.tokens, most)
            except SpectreError as error:
                errors.append(error)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for _ in range(_COUNTS_AT_ONCE):
                nursery.start_soon(check_some)
        if errors:
            raise errors[0]

    def read(self, document: Any, descriptor: Descriptor, bounds: Bounds) -> list[ProviderEvent]:
        reply = msgspec.convert(document, _Embeddings)
        tokens = (reply.usage_metadata or _Usage()).prompt_token_count
        return [*billed(tokens), embedded(item.values for item in reply.embeddings)]


def _too_long(tokens: int, most: int) -> SpectreError:
    return SpectreError(
        "provider_rejected",
        f"a text has {tokens:,} tokens, and the model would embed only its first {most:,}: "
        "split it into shorter ones, or declare the model's max_input_tokens",
        reason="context_length_exceeded",
        dispatch=Dispatch.NOT_SENT,
    )
