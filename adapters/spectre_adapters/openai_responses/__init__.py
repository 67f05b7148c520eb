"""The `openai-responses` dialect: the Responses API, stateless or in the background."""

from spectre_adapters.openai_responses._adapter import OpenAIResponsesAdapter

__all__ = ["OpenAIResponsesAdapter"]
