"""The `openai-chat` dialect: Chat Completions, as OpenAI and compatible servers speak it."""

from spectre_adapters.openai_chat._adapter import OpenAIChatAdapter

__all__ = ["OpenAIChatAdapter"]
