from spectre.adapter import Adapter, Endpoint, Operation
from spectre_adapters._lowering import Json, key_header
from spectre_adapters._openai.embedding import Embedder, PackedEmbedder
from spectre_adapters._openai.settings import OpenAISettings
from spectre_adapters.http import HttpAdapter

# What options lower, and what would change the reply's shape, its cap or who keeps it.
RESERVED = frozenset(
    {"model", "messages", "input", "tools", "tool_choice", "response_format", "text", "n"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "top_p"}
    | {"store", "metadata", "reasoning", "reasoning_effort", "service_tier", "verbosity"}
    | {"parallel_tool_calls", "max_tool_calls", "safety_identifier", "prompt_cache_key"}
    | {"prompt_cache_options.mode", "modalities", "audio", "stream", "stream_options"}
)


class OpenAIAdapter(HttpAdapter):
    """The key, and the operations besides `generate`. `routing` is added to embedding requests."""

    def __init__(
        self, endpoint: Endpoint, settings: OpenAISettings, routing: Json | None = None
    ) -> None:
        super().__init__(endpoint)
        self._auth_header = settings.auth_header
        embedder = PackedEmbedder if settings.base64_vectors else Embedder
        self._by_operation: dict[Operation, Adapter | None] = {
            Operation.EMBED: embedder(self, settings.vendor, routing)
        }

    def headers(self, key: str | None) -> dict[str, str]:
        return key_header(self._auth_header, key)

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
