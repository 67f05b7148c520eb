"""The causes that an error's status does not tell, and how vendors state each of them.

A spent balance comes as 400 from Anthropic, 403 from xAI and 429 from OpenAI. So a cause is
recognized by a label in the error's body, or by its words where the vendor has no label for it.
No pattern may scan far ahead, because the words are the provider's and can be long.
"""

import re
from collections.abc import Collection
from enum import StrEnum


class Reason(StrEnum):
    """The values of `SpectreError.reason`."""

    CONTEXT = "context_length_exceeded"
    CREDIT = "credit_exhausted"
    DAILY_QUOTA = "daily_quota_exhausted"
    KEY = "invalid_api_key"
    OVERLOADED = "overloaded"
    GATEWAY = "gateway_failed"
    MALFORMED_CALL = "malformed_call"


GATEWAY_STATUSES = frozenset({502, 504, *range(520, 528), 530})
"""Statuses that come from a gateway, such as Cloudflare, and not from the model's server."""

_LABELS = {
    "context_length_exceeded": Reason.CONTEXT,  # OpenAI, Groq, Cerebras
    "exceed_context_size_error": Reason.CONTEXT,  # llama.cpp
    "arrearage": Reason.CREDIT,  # Alibaba
    "billing_error": Reason.CREDIT,  # Anthropic
    "exceeded_current_quota_error": Reason.CREDIT,  # Moonshot
    # OpenAI
    "billing_hard_limit_reached": Reason.CREDIT,
    "billing_not_active": Reason.CREDIT,
    "credit_balance_exhausted": Reason.CREDIT,
    "insufficient_quota": Reason.CREDIT,
    "organization_spend_limit_exceeded": Reason.CREDIT,
    "organization_usage_limit_exceeded": Reason.CREDIT,
    "project_spend_limit_exceeded": Reason.CREDIT,
    "usage_limit_exceeded": Reason.CREDIT,
    "invalid_api_key": Reason.KEY,
    "api_key_invalid": Reason.KEY,  # Google
    "tool_use_failed": Reason.MALFORMED_CALL,  # Groq
}


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# Gemini words its per-minute limits as "exceeded your current quota", so that is not here.
_CREDIT = _any_of(
    r"credit balance is too low",  # Anthropic
    r"reached your specified (workspace )?api usage limits",  # Anthropic
    r"used all available credits",  # xAI
    r"insufficient (account )?(balance|credits)",  # DeepSeek, Z.ai, MiniMax, OpenRouter
    r"credits are depleted",
    r"(reached|exceeded) (its|your) (monthly )?spend(ing)? (limit|cap)",
)
_KEY = _any_of(
    r"api key (not valid|expired)",  # Google
    r"(incorrect|invalid) api key",  # xAI
)
_CONTEXT = _any_of(
    r"(prompt|input) is too long",  # Anthropic, Bedrock
    r"maximum (context|prompt) length",  # OpenAI, vLLM, OpenRouter, Mistral, xAI
    r"exceeds? (the |model )?(available )?context (window|size|length|limit)",
    r"(longer|greater|larger) than the (model's |max )?context (length|size)",  # SGLang, LM Studio
    r"input token count.{0,24} exceeds the maximum",  # Gemini
    r"input length.{0,24} exceeds the maximum allowed",  # SGLang
    r"prompt token count of \d{1,12} exceeds the limit",  # GitHub Copilot
    r"reduce the length of the messages",  # Groq
    r"context window exceeds limit",  # MiniMax
    r"exceeded model token limit",  # Moonshot
    r"context[ _]length[ _]exceeded",
)
_MALFORMED_CALL = _any_of(
    r"error parsing tool call: ",  # Ollama
    r"invalid sequence as part of tooluse",  # Nova at Bedrock
)
_PER_DAY = _any_of(r"per[ _-]day", r"daily (quota|limit)")
_PER_MINUTE = _any_of(r"per[ _-](min|sec)")
_WAIT = re.compile(r"try again in (?:(\d{1,6})m)?(\d{1,6}(?:\.\d{1,12})?)(ms|s)\b")
_SHORT_WAIT = 60  # seconds
_OVERLOADED = _any_of(r"overloaded", r"capacity[ _]exceeded", r"over capacity")


def reason_of(
    status: int | None, labels: Collection[str], words: str, wait: float | None
) -> Reason | None:
    """`labels` are the body's codes and types, in lower case. `wait` is the headers' advice."""
    words = words.lower()
    if reason := next(filter(None, map(_LABELS.get, labels)), None):
        return reason
    # Ollama uses the same words for a call that hit the output cap, which a retry would not cure.
    if _MALFORMED_CALL.search(words) and "err=unexpected end of json" not in words:
        return Reason.MALFORMED_CALL
    if status == 402 or _CREDIT.search(words):
        return Reason.CREDIT
    if status == 401 or _KEY.search(words):
        return Reason.KEY
    everything = " ".join((*labels, words))
    # A limit on tokens per minute also asks for a shorter prompt, but that error is transient.
    if not _PER_MINUTE.search(words):
        if status == 429 and _PER_DAY.search(words) and not _passes_soon(words, wait):
            return Reason.DAILY_QUOTA
        if status != 429 and _CONTEXT.search(words):
            return Reason.CONTEXT
    # Google names each quota that is spent, as in GenerateRequestsPerDayPerProject.
    if status == 429 and "perday" in everything:
        return Reason.DAILY_QUOTA
    is_refusal = status is not None and status < 500 and status != 429
    if status in (498, 529) or (not is_refusal and _OVERLOADED.search(everything)):
        return Reason.OVERLOADED
    return Reason.GATEWAY if status in GATEWAY_STATUSES else None


def _passes_soon(words: str, wait: float | None) -> bool:
    """Whether a short wait lifts the limit. OpenAI and Groq renew daily limits gradually."""
    if wait is None and (stated := _WAIT.search(words)):
        minutes, number, unit = stated.groups()
        wait = 60 * int(minutes or 0) + float(number) / (1000 if unit == "ms" else 1)
    return wait is not None and wait <= _SHORT_WAIT
