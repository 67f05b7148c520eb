from spectre.adapter import Bounds, Decoder, Descriptor, Endpoint, Request
from spectre_adapters.http import HttpAdapter, wire_settings
from spectre_adapters.http._lowering import ALL_FIELDS
from spectre_adapters.ollama._decoding import OllamaDecoder
from spectre_adapters.ollama._request import compile_request
from spectre_adapters.ollama._settings import Settings


class OllamaAdapter(HttpAdapter):
    """Streams from `{base_url}/api/chat`."""

    fields = ALL_FIELDS

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        super().__init__(endpoint)

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._settings)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return OllamaDecoder(descriptor, bounds)
