"""The adapter. Nothing that this module imports loads a package of the `local` extra."""

from collections import deque
from collections.abc import Set as AbstractSet
from importlib.util import find_spec

import trio

from spectre import Dispatch, RemoteStatus, SpectreError
from spectre.adapter import (
    Adapter,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Endpoint,
    Request,
    Transport,
)
from spectre_adapters.local._cache import Cache
from spectre_adapters.local._decoder import LocalDecoder
from spectre_adapters.local._request import FIELDS, compile_request
from spectre_adapters.local._settings import read_settings
from spectre_adapters.local._worker import Worker

_EXTRA = ("ctranslate2", "filelock", "huggingface_hub", "jinja2", "numpy", "tokenizers")
_CAPABILITIES = frozenset(
    {Capability.STREAM, Capability.PUSH_TRANSPORT, Capability.BOUNDED_PUSH_TRANSPORT}
    | {Capability.SELF_HOSTED}
)


class LocalAdapter(Adapter):
    """Runs a model from the Hugging Face Hub, or from a folder, on this machine's CPU."""

    fields = FIELDS

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        if missing := [name for name in _EXTRA if find_spec(name) is None]:
            raise SpectreError(
                "missing_extra",
                f"local models need {', '.join(missing)}: install the local extra, with "
                'pip install ".[local]" in a clone of Spectre',
                dispatch=Dispatch.NOT_SENT,
            )
        settings = read_settings(endpoint)
        self._cache = Cache(settings.cache_folder())
        self._worker = Worker(settings)
        self._max_queued = settings.max_queued
        self._opening = 0
        self._never_began: deque[Descriptor] = deque(maxlen=settings.max_queued)

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        return _CAPABILITIES

    def compile(self, request: Request) -> Descriptor:
        return compile_request(request, self.endpoint.models.get(request.model))

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return LocalDecoder(bounds)

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> Transport:
        if self._opening >= self._max_queued:
            raise SpectreError(
                "stream_capacity_exhausted",
                f"{self._opening} calls are already waiting for the local engine: make fewer at "
                "once, or raise the wire setting max_queued",
                dispatch=Dispatch.NOT_SENT,
                retryable=True,
            )
        self._opening += 1
        try:
            location = await self._cache.get(descriptor.body["model"])
            return await self._worker.start(location, descriptor, bounds)
        except trio.Cancelled:
            self._never_began.append(descriptor)
            raise
        finally:
            self._opening -= 1

    async def cancel(self, descriptor: Descriptor, request_id: str | None) -> RemoteStatus:
        if any(descriptor is other for other in self._never_began):
            return RemoteStatus.NOT_STARTED
        await self._worker.wait_stopped(descriptor)
        return RemoteStatus.CONFIRMED

    async def aclose(self) -> None:
        await self._worker.aclose()
