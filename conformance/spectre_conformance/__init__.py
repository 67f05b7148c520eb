"""The suite that checks an adapter or a receipt sink. docs/conformance.md is the guide."""

from spectre_conformance._report import Outcome, Report
from spectre_conformance._runner import run
from spectre_conformance._subject import Script, SinkSubject, Subject

__all__ = ["Outcome", "Report", "Script", "SinkSubject", "Subject", "run"]
