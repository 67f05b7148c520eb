"""The words for why an answer ended. Gateways pass on their upstream's, so dialects share them."""

from spectre import Finish

_WORDS = {
    Finish.STOP: "stop eos eos_token end_turn stop_sequence complete completed",
    Finish.LENGTH: "length max_tokens max_output_tokens model_length "
    "model_context_window_exceeded continuation",
    Finish.TOOL_CALLS: "tool_calls tool_call tool_use function_call",
    Finish.PAUSE: "pause_turn compaction",
    Finish.CONTENT_FILTER: "content_filter content_filtered sensitive refusal guardrail_intervened "
    "safety recitation language blocklist prohibited_content spii escalation model_armor "
    "image_safety image_prohibited_content image_recitation",
}
_SEPARATORS = str.maketrans("", "", "_- ")
_FINISHES = {
    word.translate(_SEPARATORS): finish
    for finish, words in _WORDS.items()
    for word in words.split()
}
# Gemini's and Bedrock's words for a tool call that they could not read, or did not allow.
_MALFORMED_CALLS = ("malformedfunctioncall", "unexpectedtoolcall", "malformedtooluse")


def blames_a_call(word: str) -> bool:
    return word.lower().translate(_SEPARATORS) in _MALFORMED_CALLS


def finish_of(word: str | None) -> Finish | str | None:
    """What `Reply.stop` takes: `None` if the word states no reason, and an unknown word itself."""
    plain = (word or "").lower().translate(_SEPARATORS)
    if plain in ("", "null", "none") or plain.endswith("unspecified"):
        return None
    return _FINISHES.get(plain, word)
