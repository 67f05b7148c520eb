from collections.abc import Mapping
from collections.abc import Set as AbstractSet

from spectre.adapter import Bounds, Capability, Decoder, Descriptor, Endpoint, Request
from spectre_adapters._openai.adapter import RESERVED, OpenAIAdapter
from spectre_adapters.http import wire_settings
from spectre_adapters.http._lowering import ALL_FIELDS, given
from spectre_adapters.openai_chat._decoding import ChatDecoder
from spectre_adapters.openai_chat._request import compile_request
from spectre_adapters.openai_chat._settings import Settings
from spectre_adapters.openai_chat._upstream import routing


class OpenAIChatAdapter(OpenAIAdapter):
    """Streams from `{base_url}/chat/completions`."""

    fields = ALL_FIELDS | {"cache_prefix"}
    # `models` is OpenRouter's list of substitutes, and `n_predict` outranks the cap in llama.cpp.
    reserved = RESERVED | {"functions", "function_call", "models", "n_predict"}

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        super().__init__(endpoint, self._settings, routing(self._settings))

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        cost = {Capability.COST_USAGE} if self._settings.cost_usage else set()
        return {*super().capabilities(model), *cost}

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._settings, self.endpoint.models.get(request.model))

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return ChatDecoder(descriptor, bounds, self._settings)

    async def identify(self, model: str, bounds: Bounds) -> Mapping[str, str]:
        return given({"upstream": self._settings.upstream})
