"""What HTTP dialects share. A dialect compiles requests and reads its own frames, nothing more."""

from spectre_adapters._lowering import call_id, tool_schema
from spectre_adapters.http._adapter import HttpAdapter, Upload
from spectre_adapters.http._counts import Counts, token_count, token_sum, usage_of
from spectre_adapters.http._decoder import Frame, FrameDecoder
from spectre_adapters.http._errors import protocol_error, provider_error
from spectre_adapters.http._finishes import finish_of
from spectre_adapters.http._framing import Framing
from spectre_adapters.http._hosted import hosted_block, own_tools
from spectre_adapters.http._reply import Reply
from spectre_adapters.http._settings import wire_settings
from spectre_adapters.http._single_reply import SingleReplyAdapter
from spectre_adapters.http._tolerant import TolerantDecoder, read_as
from spectre_adapters.http._turns import Turn, Turns

__all__ = [
    "Counts",
    "Frame",
    "FrameDecoder",
    "Framing",
    "HttpAdapter",
    "Reply",
    "SingleReplyAdapter",
    "TolerantDecoder",
    "Turn",
    "Turns",
    "Upload",
    "call_id",
    "finish_of",
    "hosted_block",
    "own_tools",
    "protocol_error",
    "provider_error",
    "read_as",
    "token_count",
    "token_sum",
    "tool_schema",
    "usage_of",
    "wire_settings",
]
