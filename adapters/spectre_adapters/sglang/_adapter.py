from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Annotated, Any, TypeVar

import attrs
import msgspec

from spectre import Dispatch, SpectreError, TokenCount
from spectre.adapter import (
    Adapter,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Endpoint,
    Operation,
    Request,
)
from spectre_adapters.http import wire_settings
from spectre_adapters.openai_chat import OpenAIChatAdapter
from spectre_adapters.sglang._decoding import SGLangDecoder
from spectre_adapters.sglang._identity import Server, check, identity
from spectre_adapters.sglang._request import extend, tokenize_body
from spectre_adapters.sglang._settings import Settings

_LACKING = {"service_tier", "verbosity", "safety_identifier", "cache_history"}
_CHAT_WIRE = {"top_k": True, "reasoning_field": "reasoning_content"}

_T = TypeVar("_T")


class _Tokenized(msgspec.Struct):
    count: Annotated[int, msgspec.Meta(gt=0, le=2**40)]


class SGLangAdapter(OpenAIChatAdapter):
    """Streams from `{base_url}/v1/chat/completions`, and inspects through the native endpoints.

    The native `/generate` is not used: it applies no chat template and parses no tool calls, and
    its frames hold either new text or all text so far, by a server flag that they do not show.
    """

    fields = OpenAIChatAdapter.fields - _LACKING

    def __init__(self, endpoint: Endpoint) -> None:
        self.__settings = wire_settings(endpoint, Settings)
        root = endpoint.base_url and endpoint.base_url.removesuffix("/v1")
        super().__init__(attrs.evolve(endpoint, base_url=root, wire=_CHAT_WIRE))

    def for_operation(self, operation: Operation) -> Adapter | None:
        return self if operation is Operation.GENERATE else None

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        return {*super().capabilities(model), Capability.SELF_HOSTED}

    def compile(self, request: Request) -> Descriptor:
        # The server caches every prefix by default.
        chat = super().compile(attrs.evolve(request, cache_prefix=False))
        return extend(chat, request, self.__settings)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return SGLangDecoder(super().decoder(descriptor, bounds), descriptor, bounds)

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        if (body := tokenize_body(descriptor)) is None:
            return None
        try:
            reply = await self.fetch("POST", "/tokenize", body, bounds)
        except SpectreError as error:
            if error.status == 404:
                return None
            raise
        return TokenCount(self.__read(reply, _Tokenized, "/tokenize").count)

    async def identify(self, model: str, bounds: Bounds) -> Mapping[str, str]:
        info: dict[str, Any] = {}
        # The first tells how the server was started. The second follows updates of the weights.
        for path in "/server_info", "/model_info":
            info |= self.__read(await self.fetch("GET", path, None, bounds), dict[str, Any], path)
        server = self.__read(info, Server, "/server_info and /model_info")
        check(server, model, self.__settings, self.endpoint.name)
        return identity(server, info, self.__settings)

    def __read(self, document: Any, shape: type[_T], source: str) -> _T:
        try:
            return msgspec.convert(document, shape)
        except msgspec.ValidationError as fault:
            raise SpectreError(
                "provider_protocol_error",
                f'provider "{self.endpoint.name}" did not answer {source} as SGLang does '
                f"({fault}): check that base_url leads to a current SGLang server",
                dispatch=Dispatch.NOT_SENT,
            ) from None
