"""Where servers that speak this dialect differ."""

from typing import Literal

from spectre_adapters._openai.settings import OpenAISettings


class Settings(OpenAISettings, frozen=True, kw_only=True):
    """A provider's `wire`. The defaults ask nothing that a plain model may refuse."""

    store: bool | Literal["omit"] | None = None
    """Whether the provider keeps responses. By default it does so only in the background."""
    encrypted_reasoning: bool | None = None
    """Ask for replayable traces. By default, only when a request shows that its model reasons."""
    reasoning_summary: Literal["auto", "concise", "detailed", None] = None
    """Ask for readable reasoning, which OpenAI otherwise keeps to itself."""
    structured_output: Literal["json_schema", "strict"] = "json_schema"
    """`strict` has OpenAI enforce the schema, or as much of it as it can."""
