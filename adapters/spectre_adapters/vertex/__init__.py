"""Vertex AI: the `gemini` and `anthropic` dialects, at Google Cloud's paths and with its tokens."""

from spectre_adapters.vertex._anthropic import VertexAnthropicAdapter
from spectre_adapters.vertex._gemini import VertexGeminiAdapter

__all__ = ["VertexAnthropicAdapter", "VertexGeminiAdapter"]
