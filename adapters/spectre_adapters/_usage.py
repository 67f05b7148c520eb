"""The token counts in the built-in dialects' frames."""

from typing import Any, TypeAlias

from spectre_adapters.http import token_count

Count: TypeAlias = Any
"""A count as it came, of any type. Read it with `token_count`."""

IMPOSSIBLE = token_count(-1)


def output_within(total: Count, input_tokens: Count, output_tokens: Count) -> int | None:
    """xAI, Gemini's OpenAI endpoint and others count reasoning in the total alone."""
    whole, prompt, output = (
        token_count(total) or 0,
        token_count(input_tokens) or 0,
        token_count(output_tokens),
    )
    if output is None or output == IMPOSSIBLE or prompt <= 0:
        return output
    return max(output, whole - prompt)
