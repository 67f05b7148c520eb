"""The `anthropic` dialect: the Messages API, as Anthropic and compatible servers speak it."""

from spectre_adapters.anthropic._adapter import AnthropicAdapter
from spectre_adapters.anthropic._rules import ClaudeRules

__all__ = ["AnthropicAdapter", "ClaudeRules"]
