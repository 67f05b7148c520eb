from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Any

from spectre.adapter import Bounds, Capability, Decoder, Descriptor, Endpoint, Request, Transport
from spectre_adapters._lowering import ALL_FIELDS, HOSTED_FIELDS, given
from spectre_adapters._marks import with_one_kind_of_mark
from spectre_adapters._openai.adapter import RESERVED, OpenAIAdapter
from spectre_adapters._openai.options import OPTIONS
from spectre_adapters._traits import traits_of
from spectre_adapters.http import wire_settings
from spectre_adapters.openai_chat import _prefill, _responses
from spectre_adapters.openai_chat._decoding import ChatDecoder
from spectre_adapters.openai_chat._request import compile_request
from spectre_adapters.openai_chat._settings import Settings
from spectre_adapters.openai_chat._upstream import routing
from spectre_adapters.openai_responses._decoding import ResponsesDecoder
from spectre_adapters.openai_responses._request import OWN_RESERVED


class OpenAIChatAdapter(OpenAIAdapter):
    """Streams from `{base_url}/chat/completions`, or from `/responses` where OpenAI insists."""

    fields = ALL_FIELDS | {"cache_prefix", "cache_history", "prefill", *OPTIONS}
    fields |= {"Image.detail", "Message.name", "Text.phase", "Tool.strict", *HOSTED_FIELDS}
    # `models` is OpenRouter's list of substitutes, and `n_predict` outranks the cap in llama.cpp.
    reserved = RESERVED | {"functions", "function_call", "models", "n_predict"}

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        super().__init__(endpoint, self._settings, routing(self._settings))
        if self._settings.vendor == "openai":
            # The body may be in either dialect, so `json_set` must respect the reserved fields of
            # both.
            self.reserved = self.reserved | OWN_RESERVED  # type: ignore[misc]

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        cost = {Capability.COST_USAGE} if self._settings.cost_usage else set()
        return {*super().capabilities(model), *cost}

    def compile(self, request: Request) -> Descriptor:
        model = self.endpoint.models.get(request.model)
        traits = traits_of(request.model, model, self._settings.vendor)
        if _responses.is_needed(request, traits, self._settings):
            return _responses.compile_request(request, self._settings, model)
        descriptor = compile_request(request, self._settings, model, traits)
        if request.prefill:
            return _prefill.continuing(descriptor, traits, self.endpoint.base_url or "")
        return descriptor

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        if descriptor.path == "/responses":
            return ResponsesDecoder(descriptor, bounds, None, resumable=False)
        return ChatDecoder(descriptor, bounds, self._settings)

    async def stream(self, method: str, path: str, body: Any, bounds: Bounds) -> Transport:
        return await super().stream(method, path, with_one_kind_of_mark(body), bounds)

    async def identify(self, model: str, bounds: Bounds) -> Mapping[str, str]:
        return given({"upstream": self._settings.upstream})
