"""Supervised streaming model inference: every call ends in one truthful, committed outcome."""

from spectre._instance.follower import Follower
from spectre._instance.instance import Instance
from spectre._instance.observers import Observer
from spectre._instance.options import Options
from spectre._instance.run import Run
from spectre._instance.stream import Stream
from spectre._runtime import Runtime, open_runtime
from spectre._sanitize import Extension, Markup
from spectre._values.attempt import Attempt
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
from spectre._values.money import Allowance, Amount, Budget, Period, Prices, Spending
from spectre._values.observation import Observation, ObservationKind
from spectre._values.provider import Model, Provider
from spectre._values.report import Decision, Disposition
from spectre._values.request import Tool
from spectre._values.result import Finish, Result, Timings
from spectre._values.states import RunState
from spectre._values.status import RunStatus
from spectre._values.usage import Quality, Usage

__all__ = [
    "Allowance",
    "AlreadyConsumed",
    "Ambiguous",
    "Amount",
    "Attempt",
    "Budget",
    "Cancelled",
    "Committed",
    "ContentClass",
    "Decision",
    "Delta",
    "Dispatch",
    "Disposition",
    "Event",
    "EventKind",
    "Extension",
    "Failed",
    "File",
    "Finish",
    "Follower",
    "Image",
    "InferenceCompleted",
    "Instance",
    "Interrupted",
    "Limits",
    "Markup",
    "Message",
    "Model",
    "Observation",
    "ObservationKind",
    "Observer",
    "Options",
    "Part",
    "Period",
    "Prices",
    "Provider",
    "Quality",
    "Reasoning",
    "ReasoningDelta",
    "RemoteStatus",
    "Result",
    "Retry",
    "Role",
    "Run",
    "RunState",
    "RunStatus",
    "Runtime",
    "SpectreError",
    "Spending",
    "Stream",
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
    "open_runtime",
]
