import contextlib
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from urllib.parse import quote

from spectre import RemoteStatus, SpectreError, TokenCount
from spectre.adapter import (
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Endpoint,
    ProviderEvent,
    Request,
    Transport,
)
from spectre_adapters._lowering import only
from spectre_adapters._openai.adapter import RESERVED, OpenAIAdapter
from spectre_adapters._preflight import count
from spectre_adapters.http import wire_settings
from spectre_adapters.openai_responses._decoding import ENDED, ResponsesDecoder, stored_events
from spectre_adapters.openai_responses._place import Place
from spectre_adapters.openai_responses._request import FIELDS, OWN_RESERVED, compile_request
from spectre_adapters.openai_responses._settings import Settings

_COUNTED = ("model", "instructions", "input", "tools", "tool_choice", "text", "reasoning")


class OpenAIResponsesAdapter(OpenAIAdapter):
    """Streams from `{base_url}/responses`. With `background`, a call outlives its connection."""

    fields = FIELDS
    reserved = RESERVED | OWN_RESERVED

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        if endpoint.background and self._settings.store is False:
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" cannot run in the background without storing '
                'responses: remove the wire setting "store"',
            )
        super().__init__(endpoint, self._settings)

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        durable = {Capability.RESUME, Capability.RECONCILE} if self.endpoint.background else set()
        return {*super().capabilities(model), *durable}

    def compile(self, request: Request) -> Descriptor:
        model = self.endpoint.models.get(request.model)
        return compile_request(request, self._settings, model, background=self.endpoint.background)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return ResponsesDecoder(descriptor, bounds, cursor, resumable=self.endpoint.background)

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        body = only(descriptor.body, _COUNTED)
        return await count(self, "/responses/input_tokens", body, "input_tokens", bounds)

    async def resume(self, descriptor: Descriptor, bounds: Bounds, cursor: str) -> Transport:
        place = Place.load(cursor)
        path = f"{_path(place.response_id)}?stream=true&starting_after={place.sequence}"
        return await self.stream("GET", path, None, bounds)

    async def reconcile(
        self, descriptor: Descriptor, bounds: Bounds, request_id: str
    ) -> Sequence[ProviderEvent] | None:
        response = await self.fetch("GET", _path(request_id), None, bounds)
        return stored_events(response, descriptor, bounds)

    async def cancel(self, descriptor: Descriptor, request_id: str | None) -> RemoteStatus:
        status = await super().cancel(descriptor, request_id)
        if status is RemoteStatus.NOT_STARTED or not self.endpoint.background:
            return status
        if request_id:
            with contextlib.suppress(SpectreError):
                response = await self.fetch("POST", f"{_path(request_id)}/cancel", None, Bounds())
                if isinstance(response, dict) and response.get("status") in ENDED:
                    return RemoteStatus.CONFIRMED
        return RemoteStatus.AMBIGUOUS


def _path(response_id: str) -> str:
    # Dots too, or an id of ".." would name the parent path.
    return "/responses/" + quote(response_id, safe="", errors="replace").replace(".", "%2E")
