"""The `ollama` dialect: Ollama's own chat API."""

from spectre_adapters.ollama._adapter import OllamaAdapter

__all__ = ["OllamaAdapter"]
