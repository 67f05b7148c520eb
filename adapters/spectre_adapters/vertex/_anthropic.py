"""Claude on Vertex AI. The model is named in the path, and the API's version in the body."""

from typing import Any
from urllib.parse import unquote

import attrs

from spectre import TokenCount
from spectre.adapter import Bounds, Decoder, Descriptor, Endpoint, Request
from spectre_adapters._lowering import only
from spectre_adapters._preflight import count
from spectre_adapters.anthropic._adapter import COUNTED, AnthropicAdapter
from spectre_adapters.http import wire_settings
from spectre_adapters.vertex._place import Settings, VertexAdapter, place_of, segment

# The counterpart of the version that the dialect speaks. Later ones refuse `temperature`.
_VERSION = {"anthropic_version": "vertex-2023-10-16"}
_VARIABLES = {"project": "ANTHROPIC_VERTEX_PROJECT_ID", "location": "CLOUD_ML_REGION"}


class _Settings(Settings, frozen=True, kw_only=True):
    # The dialect checks these.
    default_max_tokens: Any = None
    structured_output: Any = None
    system_turns: Any = None


class VertexAnthropicAdapter(VertexAdapter, AnthropicAdapter):
    """Streams from `{base_url}/projects/…/publishers/anthropic/models/{model}:streamRawPredict`."""

    fields = AnthropicAdapter.fields - {"service_tier"}
    reserved = AnthropicAdapter.reserved | _VERSION.keys()

    def __init__(self, endpoint: Endpoint) -> None:
        settings = wire_settings(endpoint, _Settings)
        place = place_of(endpoint.name, settings, _VARIABLES)
        self._models = f"{place.path}/publishers/anthropic/models/"
        super().__init__(endpoint, settings, place, "/v1", auth_header="authorization")

    def compile(self, request: Request) -> Descriptor:
        descriptor = super().compile(request)
        body = {name: value for name, value in descriptor.body.items() if name != "model"}
        path = f"{self._models}{segment(request.model)}:streamRawPredict"
        return attrs.evolve(descriptor, body=body | _VERSION, path=path)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return super().decoder(self._with_model(descriptor), bounds)

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        path = f"{self._models}count-tokens:rawPredict"
        body = only(self._with_model(descriptor).body, COUNTED) | _VERSION
        return await count(self, path, body, "input_tokens", bounds)

    def _with_model(self, descriptor: Descriptor) -> Descriptor:
        model = unquote(descriptor.path.removeprefix(self._models).rpartition(":")[0])
        return attrs.evolve(descriptor, body={"model": model, **descriptor.body})
