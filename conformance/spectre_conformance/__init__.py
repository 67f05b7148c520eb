"""The suite that checks an adapter or a receipt sink. docs/conformance.md is the guide."""

from spectre_conformance._report import Outcome, Report
from spectre_conformance._runner import run
from spectre_conformance._subject import Recording, Script, ScriptedCall, SinkSubject, Subject

__all__ = [
    "Outcome",
    "Recording",
    "Report",
    "Script",
    "ScriptedCall",
    "SinkSubject",
    "Subject",
    "run",
]
