import trio

from spectre import Credential, SpectreError
from spectre.adapter import Adapter, Endpoint, Operation
from spectre_adapters._lowering import Json, key_header
from spectre_adapters._openai.embedding import Embedder, PackedEmbedder
from spectre_adapters._openai.settings import OpenAISettings
from spectre_adapters.http import HttpAdapter

# Callers may not set these: Spectre's own options write them, or they would change the reply's
# shape, its cap, or whether the provider stores it.
RESERVED = frozenset(
    {"model", "messages", "input", "tools", "tool_choice", "response_format", "text", "n"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "top_p"}
    | {"store", "metadata", "reasoning", "reasoning_effort", "service_tier", "verbosity"}
    | {"parallel_tool_calls", "max_tool_calls", "safety_identifier", "prompt_cache_key"}
    | {"modalities", "audio", "stream", "stream_options"}
)
_AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
# Trio's own worker threads look host names up, so a sign-in that hangs must not use them up.
_SIGN_INS = 4


class OpenAIAdapter(HttpAdapter):
    """The key, and the operations besides `generate`. `routing` is added to embedding requests."""

    def __init__(
        self, endpoint: Endpoint, settings: OpenAISettings, routing: Json | None = None
    ) -> None:
        super().__init__(endpoint)
        self._auth_header = "authorization" if settings.entra else settings.auth_header
        self._at_azure = settings.vendor == "openai" and self._auth_header.lower() == "api-key"
        self._scope = settings.entra if isinstance(settings.entra, str) else _AZURE_SCOPE
        if settings.entra:
            self._sign_ins = trio.CapacityLimiter(_SIGN_INS)
            # Set the hook only for Entra, because every call waits for an adapter that has it.
            self.resolve_credential = self._sign_in  # type: ignore[method-assign]
        embedder = PackedEmbedder if settings.base64_vectors else Embedder
        self._by_operation: dict[Operation, Adapter | None] = {
            Operation.EMBED: embedder(self, settings.vendor, routing)
        }

    def headers(self, key: str | None) -> dict[str, str]:
        if self._at_azure and key and key.startswith("eyJ") and key.count(".") == 2:
            # A JSON Web Token is from Entra, and Azure takes it only as a bearer token.
            return key_header("authorization", key)
        return key_header(self._auth_header, key)

    async def _sign_in(self, given: Credential | None) -> Credential | None:
        def sign_in() -> Credential:
            try:
                from spectre_adapters._openai import entra
            except ImportError:
                raise SpectreError(
                    "missing_extra",
                    'Entra needs azure-identity: pip install ".[azure]" in a clone of Spectre',
                ) from None
            return entra.sign_in(self.endpoint.name, self._scope, given)

        return await trio.to_thread.run_sync(
            sign_in, abandon_on_cancel=True, limiter=self._sign_ins
        )

    def for_operation(self, operation: Operation) -> Adapter | None:
        if operation is Operation.GENERATE:
            return self
        if operation not in self._by_operation:
            from spectre_adapters._speech import speech_adapter

            self._by_operation[operation] = speech_adapter(self, operation)
        return self._by_operation[operation]

    async def aclose(self) -> None:
        try:
            for adapter in filter(None, self._by_operation.values()):
                await adapter.aclose()
        finally:
            await super().aclose()
