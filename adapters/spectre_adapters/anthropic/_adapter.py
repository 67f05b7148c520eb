from typing import Any

from spectre import TokenCount
from spectre.adapter import Bounds, Decoder, Descriptor, Endpoint, Request, Transport
from spectre_adapters._lowering import ALL_FIELDS, HOSTED_FIELDS, key_header, only
from spectre_adapters._marks import with_one_kind_of_mark
from spectre_adapters._preflight import count
from spectre_adapters.anthropic._decoding import MessagesDecoder
from spectre_adapters.anthropic._history import preceding_in
from spectre_adapters.anthropic._request import RESERVED, compile_request
from spectre_adapters.anthropic._rules import ClaudeRules
from spectre_adapters.anthropic._settings import Settings
from spectre_adapters.http import HttpAdapter, wire_settings

_API_VERSION = "2023-06-01"
COUNTED = ("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config")


class AnthropicAdapter(HttpAdapter):
    """Streams from `{base_url}/v1/messages`."""

    fields = ALL_FIELDS - {"seed"} | {
        "cache_prefix",
        "cache_history",
        "prefill",
        "service_tier",
        "safety_identifier",
        "Tool.strict",
        *HOSTED_FIELDS,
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
        name = descriptor.body.get("model", "")
        rules = ClaudeRules(name, self.endpoint.models.get(name))
        return MessagesDecoder(descriptor, bounds, preceding_in(descriptor.body, rules))

    async def stream(self, method: str, path: str, body: Any, bounds: Bounds) -> Transport:
        return await super().stream(method, path, with_one_kind_of_mark(body), bounds)

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        body = only(descriptor.body, COUNTED)
        return await count(self, "/v1/messages/count_tokens", body, "input_tokens", bounds)
