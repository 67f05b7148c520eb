"""Supervised streaming model inference: every call ends in one truthful, committed outcome."""

from spectre._values.errors import Dispatch, SpectreError, WaitTimeout
from spectre._values.events import (
    AlreadyConsumed,
    Ambiguous,
    Cancelled,
    Committed,
    ContentClass,
    Delta,
    Event,
    EventKind,
    Failed,
    InferenceCompleted,
    Interrupted,
    ReasoningDelta,
    RemoteStatus,
    StreamExpired,
    Superseded,
    UsageUpdate,
)
from spectre._values.limits import Limits, Retry
from spectre._values.messages import (
    File,
    Image,
    Message,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)
from spectre._values.money import Prices
from spectre._values.provider import Model, Provider
from spectre._values.report import Decision, Disposition
from spectre._values.request import Tool
from spectre._values.result import Finish, Result, Timings
from spectre._values.usage import Quality, Usage

__all__ = [
    "AlreadyConsumed",
    "Ambiguous",
    "Cancelled",
    "Committed",
    "ContentClass",
    "Decision",
    "Delta",
    "Dispatch",
    "Disposition",
    "Event",
    "EventKind",
    "Failed",
    "File",
    "Finish",
    "Image",
    "InferenceCompleted",
    "Interrupted",
    "Limits",
    "Message",
    "Model",
    "Part",
    "Prices",
    "Provider",
    "Quality",
    "Reasoning",
    "ReasoningDelta",
    "RemoteStatus",
    "Result",
    "Retry",
    "Role",
    "SpectreError",
    "StreamExpired",
    "Superseded",
    "Text",
    "Timings",
    "Tool",
    "ToolCall",
    "ToolResult",
    "Usage",
    "UsageUpdate",
    "WaitTimeout",
]
