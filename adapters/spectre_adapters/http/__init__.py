"""What HTTP dialects share. A dialect compiles requests and reads its own frames, nothing more."""

from spectre_adapters.http._adapter import HttpAdapter
from spectre_adapters.http._decoder import Frame, FrameDecoder
from spectre_adapters.http._reply import Reply
from spectre_adapters.http._settings import wire_settings

__all__ = ["Frame", "FrameDecoder", "HttpAdapter", "Reply", "wire_settings"]
