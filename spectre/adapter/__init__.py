"""The contract between the runtime and a provider. docs/adapters.md is the guide."""

from spectre._values.hosted import HOSTED
from spectre._values.provider_events import (
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderFailed,
    ProviderHypothesis,
    ProviderReasoning,
    ProviderStarted,
    ProviderUsage,
)
from spectre._values.request import Operation, Request
from spectre.adapter._contract import (
    Adapter,
    AudioTransport,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Endpoint,
    Transport,
)
from spectre.adapter._hosts import is_loopback
from spectre.adapter._preset import Preset
from spectre.adapter._push import PushTransport

__all__ = [
    "HOSTED",
    "Adapter",
    "AudioTransport",
    "Bounds",
    "Capability",
    "Decoder",
    "Descriptor",
    "Endpoint",
    "Operation",
    "Preset",
    "ProviderArguments",
    "ProviderCompleted",
    "ProviderDelta",
    "ProviderEvent",
    "ProviderFailed",
    "ProviderHypothesis",
    "ProviderReasoning",
    "ProviderStarted",
    "ProviderUsage",
    "PushTransport",
    "Request",
    "Transport",
    "is_loopback",
]
