"""Gemini on Vertex AI, whose bodies differ a little from those of the Gemini API."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import attrs

from spectre import (
    Credential,
    Decision,
    Disposition,
    File,
    Image,
    Part,
    SpectreError,
    TokenCount,
    ToolResult,
)
from spectre.adapter import Adapter, Bounds, Descriptor, Endpoint, Operation, Request
from spectre_adapters._lowering import Json, only, placed
from spectre_adapters._preflight import count
from spectre_adapters.gemini import GeminiAdapter
from spectre_adapters.http import wire_settings
from spectre_adapters.vertex._embedding import Embedder
from spectre_adapters.vertex._place import Settings, VertexAdapter, place_of, segment

_STREAM = "streamGenerateContent?alt=sse"
_COUNTED = ("contents", "systemInstruction", "tools", "generationConfig")
_WITH_IDS = ("functionCall", "functionResponse")
_NO_TIER = Decision(
    "service_tier",
    Disposition.REJECTED,
    "Vertex AI reads the tier only from the header X-Vertex-AI-LLM-Shared-Request-Type, "
    "which a provider can declare in its headers",
)


class _Settings(Settings, frozen=True, kw_only=True):
    auth_header: Literal["authorization", "x-goog-api-key"] = "authorization"
    """With `x-goog-api-key`, the key is an API key and not an access token."""


class VertexGeminiAdapter(VertexAdapter, GeminiAdapter):
    """Streams from `{base_url}/v1beta1/projects/…/models/{model}:streamGenerateContent`."""

    _service: ClassVar[str] = "vertex"
    _successors: ClassVar[Mapping[str, str]] = {}

    def __init__(self, endpoint: Endpoint) -> None:
        settings = wire_settings(endpoint, _Settings)
        self._takes_token = settings.auth_header == "authorization"
        place = place_of(endpoint.name, settings, {}, needs_project=self._takes_token)
        super().__init__(endpoint, settings, place, "", auth_header=settings.auth_header)

    def for_operation(self, operation: Operation) -> Adapter | None:
        if operation is Operation.EMBED:
            return Embedder(self, self._resource)
        return super().for_operation(operation)

    async def resolve_credential(self, given: Credential | None) -> Credential | None:
        if given is None and not self._takes_token:
            raise SpectreError(
                "missing_api_key",
                f'provider "{self.endpoint.name}" has no key for x-goog-api-key: '
                'pass api_key=, or remove the wire setting "auth_header"',
            )
        return await super().resolve_credential(given)

    def compile(self, request: Request) -> Descriptor:
        descriptor = super().compile(attrs.evolve(request, service_tier=None))
        decisions = [*descriptor.decisions, *([_NO_TIER] if request.service_tier else [])]
        for position, message in enumerate(request.messages):
            decisions += _untyped_urls(message.content, f"messages[{position}]")
        contents = [
            content | {"parts": [_without_id(part) for part in content["parts"]]}
            for content in descriptor.body["contents"]
        ]
        return attrs.evolve(
            descriptor,
            body=descriptor.body | {"contents": contents},
            path=f"{self._resource(request.model)}:{_STREAM}",
            decisions=tuple(decisions),
        )

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        path = descriptor.path.removesuffix(_STREAM) + "countTokens"
        return await count(self, path, only(descriptor.body, _COUNTED), "totalTokens", bounds)

    def _resource(self, model: str) -> str:
        """A tuned model has an endpoint, which is named whole or within the project."""
        if not model.startswith(("projects/", "publishers/", "endpoints/", "models/")):
            publisher, name = model.split("/", 1) if "/" in model else ("google", model)
            model = f"publishers/{publisher}/models/{name}"
        within = "" if model.startswith("projects/") else self._place.path
        return f"/v1beta1{within}/{'/'.join(map(segment, model.split('/')))}"


def _without_id(part: Json) -> Json:
    """Vertex AI has refused the id of a call. Responses are in the order of their calls."""
    return {
        kind: {k: v for k, v in value.items() if k != "id"} if kind in _WITH_IDS else value
        for kind, value in part.items()
    }


def _untyped_urls(parts: tuple[Part, ...], place: str) -> list[Decision]:
    decisions = []
    for where, part in placed(parts, place):
        if isinstance(part, ToolResult):
            decisions += _untyped_urls(part.content, where)
        elif isinstance(part, Image | File) and not part.media_type:
            reason = "Vertex AI needs the media_type of a URL"
            decisions.append(Decision(where, Disposition.REJECTED, reason))
    return decisions
