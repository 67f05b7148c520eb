"""Transcription as OpenAI and compatible servers offer it: of whole files, and of live audio."""

from spectre.adapter import Adapter, Operation
from spectre_adapters._speech.files import FileAdapter
from spectre_adapters._speech.live import LiveAdapter
from spectre_adapters.http import HttpAdapter

__all__ = ["speech_adapter"]


def speech_adapter(parent: HttpAdapter, operation: Operation) -> Adapter | None:
    """Neither adapter holds anything between calls, so neither needs closing."""
    if operation is Operation.TRANSCRIBE:
        return FileAdapter(parent)
    if operation is Operation.LISTEN:
        return LiveAdapter(parent)
    return None
