from spectre.adapter import Bounds, Decoder, Descriptor, Endpoint, Request
from spectre_adapters.anthropic._decoding import MessagesDecoder
from spectre_adapters.anthropic._request import compile_request
from spectre_adapters.anthropic._settings import Settings
from spectre_adapters.http import HttpAdapter, wire_settings
from spectre_adapters.http._lowering import ALL_FIELDS, key_header

_API_VERSION = "2023-06-01"


class AnthropicAdapter(HttpAdapter):
    """Streams from `{base_url}/v1/messages`."""

    fields = ALL_FIELDS - {"seed"}

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        super().__init__(endpoint)

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": _API_VERSION} | key_header(self._settings.auth_header, key)

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._settings)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return MessagesDecoder(descriptor, bounds)
