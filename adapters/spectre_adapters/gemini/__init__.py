"""The `gemini` dialect: the Gemini API's `streamGenerateContent`."""

from spectre_adapters.gemini._adapter import GeminiAdapter

__all__ = ["GeminiAdapter"]
