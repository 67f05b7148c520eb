import os
from collections.abc import Mapping
from importlib.util import find_spec

import attrs
import httpx
import trio

from spectre import Credential, SpectreError, TokenCount
from spectre.adapter import Bounds, Decoder, Descriptor, Endpoint, Request, Transport
from spectre_adapters.anthropic import ClaudeRules
from spectre_adapters.bedrock import _aws
from spectre_adapters.bedrock._decoding import ConverseDecoder
from spectre_adapters.bedrock._errors import refusal
from spectre_adapters.bedrock._families import family_of
from spectre_adapters.bedrock._request import RESERVED, compile_request, count_request, model_of
from spectre_adapters.bedrock._settings import Settings, address_of, region_of
from spectre_adapters.http import HttpAdapter, wire_settings

# These mean that the model has no token counting, or that the role lacks the permission for it.
_CANNOT_COUNT = (400, 403, 404)
# Trio's own worker threads look host names up, so a search that hangs must not use them up.
_SEARCHES = 4
_SMALL_CAP = 4096


class BedrockAdapter(HttpAdapter):
    """Streams from `{base_url}/model/{model}/converse-stream`.

    A key is a Bedrock API key. A credential with `parts` signs the request, as does the one that
    botocore finds when none is given.
    """

    fields = frozenset(
        {"messages", "system", "tools", "tool_choice", "parallel_tool_calls", "output_schema"}
        | {"max_output_tokens", "temperature", "top_p", "top_k", "stop", "reasoning_effort"}
        | {"cache_prefix", "cache_history", "prefill", "service_tier", "Tool.strict"}
        | {"web_search", "hosted_tools"}
    )
    reserved = RESERVED
    headers_to_decoder = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        self._region = region_of(endpoint.name, self._settings)
        self._searches = trio.CapacityLimiter(_SEARCHES)
        base_url = endpoint.base_url or address_of(self._region)
        super().__init__(attrs.evolve(endpoint, base_url=base_url))

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._settings, self.endpoint.models.get(request.model))

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        name = model_of(descriptor)
        declared = self.endpoint.models.get(name)
        rules, family = ClaudeRules(name, declared), family_of(name, declared)
        return ConverseDecoder(descriptor, bounds, rules, family)

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> Transport:
        try:
            return await super().open(descriptor, bounds)
        except SpectreError as error:
            # Bedrock says only that the input is too long, even if a lower cap would let it pass.
            name = model_of(descriptor)
            shares = family_of(name, self.endpoint.models.get(name)).cap_shares_window
            cap = descriptor.body.get("inferenceConfig", {}).get("maxTokens", 0)
            if shares and cap > _SMALL_CAP and error.reason == "context_length_exceeded":
                error.field = "max_output_tokens"
            raise

    async def resolve_credential(self, given: Credential | None) -> Credential | None:
        if given is not None and given.key:
            return given
        provider, profile = self.endpoint.name, self._settings.aws_profile
        key = os.getenv("AWS_BEARER_TOKEN_BEDROCK", "").strip()
        if key and given is None and profile is None:
            return Credential(key)
        if find_spec("botocore") is None:
            raise SpectreError(
                "missing_extra",
                f'provider "{provider}" has no API key, and needs botocore to use AWS credentials: '
                'pip install ".[bedrock]" in a clone of Spectre, or pass api_key=',
            )
        if given is None:
            return await trio.to_thread.run_sync(
                _aws.find_credential,
                provider,
                profile,
                abandon_on_cancel=True,
                limiter=self._searches,
            )
        if not {*_aws.PARTS[:2]} <= given.parts.keys() <= {*_aws.PARTS}:
            raise SpectreError(
                "invalid_api_key",
                f'provider "{provider}" has a credential with the wrong parts: give it '
                "access_key_id and secret_access_key, and session_token if they are temporary",
            )
        return given

    async def sign_http(self, request: httpx.Request) -> None:
        credential = self.endpoint.credential()
        if credential is not None and not credential.key:
            # Hashing a large body would hold up the event loop.
            headers = await trio.to_thread.run_sync(
                _aws.signature, request, credential.parts, self._region, abandon_on_cancel=True
            )
            request.headers.update(headers)

    def map_error(
        self, error: SpectreError, headers: Mapping[str, str], body: bytes
    ) -> SpectreError:
        return refusal(error, headers, body)

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        if (question := count_request(descriptor)) is None:
            return None
        try:
            reply = await self.preflight(*question, bounds)
        except SpectreError as error:
            if error.status in _CANNOT_COUNT and error.reason != "invalid_api_key":
                return None
            raise
        match reply:
            case {"inputTokens": int(tokens)} if tokens > 0:
                return TokenCount(tokens)
        return None

    async def identify(self, model: str, bounds: Bounds) -> Mapping[str, str]:
        return {"region": self._region}
