"""The `anthropic` dialect: the Messages API, as Anthropic and compatible servers speak it."""

from spectre_adapters.anthropic._adapter import AnthropicAdapter

__all__ = ["AnthropicAdapter"]
