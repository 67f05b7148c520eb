from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import ClassVar

import attrs
import msgspec

from spectre import TokenCount
from spectre.adapter import (
    Adapter,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Endpoint,
    Operation,
    Request,
)
from spectre_adapters._lowering import ALL_FIELDS, HOSTED_FIELDS, HeaderName, key_header
from spectre_adapters._preflight import count
from spectre_adapters._traits import Traits, traits_of
from spectre_adapters.gemini._decoding import ContentDecoder
from spectre_adapters.gemini._embedding import Embedder
from spectre_adapters.gemini._request import RESERVED, compile_request, count_request
from spectre_adapters.http import HttpAdapter, wire_settings


class _Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A provider's `wire`."""

    auth_header: HeaderName = "x-goog-api-key"
    """With `authorization`, the key travels as a bearer token."""


class GeminiAdapter(HttpAdapter):
    """Streams from `{base_url}/v1beta/models/{model}:streamGenerateContent`."""

    fields = ALL_FIELDS | HOSTED_FIELDS | {"prefill", "service_tier", "Tool.strict"}
    reserved = RESERVED
    _service: ClassVar[str] = "gemini"
    _successors: ClassVar[Mapping[str, str]] = {"gemini-2.5-flash": "gemini-3.5-flash-lite"}
    """The models that answer in place of retired ones."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, _Settings)
        super().__init__(endpoint)

    def for_operation(self, operation: Operation) -> Adapter | None:
        return Embedder(self) if operation is Operation.EMBED else super().for_operation(operation)

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        return {*super().capabilities(model), Capability.INCREMENTAL_USAGE}

    def headers(self, key: str | None) -> dict[str, str]:
        return key_header(self._settings.auth_header, key)

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._traits(request.model), self._service)

    def _traits(self, model: str) -> Traits:
        traits = traits_of(model, self.endpoint.models.get(model))
        if successor := self._successors.get(model.removeprefix("models/")):
            return attrs.evolve(traits, least_budget=traits_of(successor, None).least_budget)
        return traits

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return ContentDecoder(descriptor, bounds)

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        return await count(self, *count_request(descriptor), "totalTokens", bounds)
