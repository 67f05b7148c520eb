from spectre import TokenCount
from spectre.adapter import Bounds, Decoder, Descriptor, Endpoint, Request
from spectre_adapters._lowering import ALL_FIELDS, key_header, only
from spectre_adapters._preflight import count
from spectre_adapters._traits import traits_of
from spectre_adapters.anthropic._decoding import MessagesDecoder
from spectre_adapters.anthropic._request import RESERVED, compile_request
from spectre_adapters.anthropic._settings import Settings
from spectre_adapters.anthropic._traces import StampingDecoder
from spectre_adapters.http import HttpAdapter, wire_settings

_API_VERSION = "2023-06-01"
COUNTED = ("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config")


class AnthropicAdapter(HttpAdapter):
    """Streams from `{base_url}/v1/messages`."""

    fields = ALL_FIELDS - {"seed"} | {
        "cache_prefix",
        "prefill",
        "service_tier",
        "safety_identifier",
    }
    reserved = RESERVED

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        super().__init__(endpoint)

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": _API_VERSION} | key_header(self._settings.auth_header, key)

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._settings, self.endpoint.models.get(request.model))

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        decoder, name = MessagesDecoder(descriptor, bounds), descriptor.body.get("model", "")
        if traits_of(name, self.endpoint.models.get(name)).binds_traces:
            return StampingDecoder(decoder, descriptor.body)
        return decoder

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        body = only(descriptor.body, COUNTED)
        return await count(self, "/v1/messages/count_tokens", body, "input_tokens", bounds)
