from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from urllib.parse import urlsplit

from spectre import CountBasis, SpectreError, TokenCount
from spectre.adapter import (
    Adapter,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Endpoint,
    Operation,
    Request,
    Transport,
    is_loopback,
)
from spectre_adapters._lowering import ALL_FIELDS
from spectre_adapters.http import HttpAdapter, wire_settings
from spectre_adapters.ollama._card import card_of, has_images
from spectre_adapters.ollama._decoding import OllamaDecoder
from spectre_adapters.ollama._embedding import Embedder
from spectre_adapters.ollama._models import is_cloud, look_up
from spectre_adapters.ollama._request import RESERVED, compile_request
from spectre_adapters.ollama._settings import Settings


class OllamaAdapter(HttpAdapter):
    """Streams from `{base_url}/api/chat`."""

    fields = ALL_FIELDS | {"context_tokens", "prefill"}
    reserved = RESERVED

    def __init__(self, endpoint: Endpoint) -> None:
        self._settings = wire_settings(endpoint, Settings)
        super().__init__(endpoint)
        host = urlsplit(endpoint.base_url or "").hostname or ""
        self._in_cloud = f".{host.rstrip('.')}".endswith(".ollama.com")
        # A host name is not accepted, since it could resolve to another machine.
        if self._settings.local_only and (host == "localhost" or not is_loopback(host)):
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" has the wire setting "local_only", so its base_url '
                'needs a loopback address in digits, like "http://127.0.0.1:11434"',
            )

    def for_operation(self, operation: Operation) -> Adapter | None:
        if operation is Operation.EMBED:
            return Embedder(self, self._settings)
        return super().for_operation(operation)

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        own = set() if self._in_cloud or is_cloud(model) else {Capability.SELF_HOSTED}
        return {*super().capabilities(model), *own}

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self._settings)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return OllamaDecoder(descriptor, bounds)

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> Transport:
        body = descriptor.body
        if self._settings.local_only:
            await look_up(self, body["model"], self._settings, bounds)
        if has_images(body):
            # A model without vision would answer as if there were no image.
            (await card_of(self, body["model"], bounds)).check(body)
        return await super().open(descriptor, bounds)

    async def count_tokens(self, descriptor: Descriptor, bounds: Bounds) -> TokenCount | None:
        """Ollama cannot count. The window is sized from this, so it errs high: a token a byte."""
        body = descriptor.body
        card = await card_of(self, body["model"], bounds)
        card.check(body)
        text = "".join(message["content"] for message in body["messages"])
        size = len(text.encode("utf-8", "surrogatepass"))
        return TokenCount(size + card.overhead(body), CountBasis.ESTIMATE, window=card.window)

    async def identify(self, model: str, bounds: Bounds) -> Mapping[str, str]:
        installed = await look_up(self, model, self._settings, bounds)
        return {} if installed is None else {"digest": installed.digest}
