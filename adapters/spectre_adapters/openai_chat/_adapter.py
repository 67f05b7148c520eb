from collections.abc import Set as AbstractSet

from spectre.adapter import Bounds, Capability, Decoder, Descriptor, Endpoint, Request
from spectre_adapters.http import HttpAdapter, wire_settings
from spectre_adapters.http._lowering import ALL_FIELDS, key_header
from spectre_adapters.openai_chat._decoding import ChatDecoder
from spectre_adapters.openai_chat._request import compile_request
from spectre_adapters.openai_chat._settings import Settings


class OpenAIChatAdapter(HttpAdapter):
    """Streams from `{base_url}/chat/completions`."""

    fields = ALL_FIELDS

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        super().__init__(endpoint)

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        cost = {Capability.COST_USAGE} if self._settings.cost_usage else set()
        return {*super().capabilities(model), *cost}

    def headers(self, key: str | None) -> dict[str, str]:
        return key_header(self._settings.auth_header, key)

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._settings)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return ChatDecoder(descriptor, bounds, reports_cost=self._settings.cost_usage)
