"""Whether a refusal's words show that the same request could pass with a lower output cap.

No pattern may scan far ahead, because the words are the provider's and can be long.
"""

import re

_CAP = r"\bmax[ _]?(?:(?:completion|output|new)[ _]?)?tokens\b"
_N = r"(\d{1,12})"

# The cap is above what the model writes, or what the account may ask for at once.
_TOO_HIGH = re.compile(
    "|".join(
        (
            rf"{_CAP}.{{0,60}}?(?:too (?:large|high|big)|exceed|limited to|at most)",  # OpenAI
            rf"{_CAP}.{{0,60}}?(?:less than|<=|(?:not|cannot) be (?:greater|larger))",  # Groq, vLLM
            rf"{_CAP}.{{0,60}}?above (?:the )?maximum",  # OpenAI's Responses
            rf"(?:fewer|range of) {_CAP}",  # OpenRouter, DeepSeek, Alibaba
            rf"less than or equal to \d{{1,12}} at \S{{0,20}}{_CAP}",  # Servers built on FastAPI
            rf"{_CAP}:? (?:\d{{1,12}} )?> \d",  # Anthropic, MiniMax
            rf"{_CAP} value of \d{{2,12}} but the supported range",  # Gemini
            r"maximum tokens you requested exceeds",  # Bedrock
            r"request too large for.{0,200}? tokens per min",  # Groq and OpenAI count the cap.
        )
    )
)
# The prompt and the cap together are more than the context window.
_COUNTS_THE_CAP = re.compile(
    r"[1-9]\d{0,11} (?:tokens )?(?:in|for) the (?:completion|output)"  # OpenAI, SGLang, OpenRouter
    r"|requested [1-9]\d{0,11} output tokens"  # vLLM, Bedrock
    r"|length of the messages or completion\.?$"  # Groq, which gives no numbers.
    r"|exceeded model token limit"  # Moonshot
)
_WINDOW = re.compile(rf"context length (?:is|of) {_N}|must be <= {_N}|\d \+ \d{{1,12}} > {_N}")
# OpenRouter lists text, images and tools apart, so the numbers are added up.
_PROMPT = re.compile(
    rf"\b{_N} (?:in the (?:messages|functions)|in your prompt|of \w{{1,12}} input"
    r"|tokens from the input|`inputs` tokens|\+ \d{1,12} >)"
    rf"|(?:request has|prompt contains(?: at least)?) {_N} input tokens"
)


def blames_cap(words: str) -> bool:
    words = words.lower()
    if not (_TOO_HIGH.search(words) or _COUNTS_THE_CAP.search(words)):
        return False
    if (window := _WINDOW.search(words)) is None:
        return True
    # A gateway may quote the same words twice.
    parts = {part[0]: _number(part) for part in _PROMPT.finditer(words)}
    return sum(parts.values()) < _number(window)


def _number(match: re.Match[str]) -> int:
    return int(next(filter(None, match.groups())))
