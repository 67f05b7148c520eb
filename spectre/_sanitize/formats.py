"""The markers with which open models set their reasoning apart, other than `<think>` tags.

Markers match in exactly this case. A `*` stands for a few words, such as a content type. No marker
may be the start of another or hold another, so that a match is final as soon as it is complete.
"""

import attrs


@attrs.frozen
class Markers:
    """How one family of models writes a reasoning block, and what it puts around its answer."""

    openers: tuple[str, ...]
    closers: tuple[str, ...]
    wrappers: tuple[str, ...] = ()
    # Whether the chat template can write the opener itself, which `starts_hidden` is for.
    opened_by_prompt: bool = False


def _harmony_headers(channel: str) -> tuple[str, ...]:
    """The two forms of a channel's header. One with a recipient (`to=`) is a tool call. It matches
    neither form, so it stays in the text and does not silently vanish.
    """
    return f"<|channel|>{channel}*<|message|>", f"<|channel|>{channel}*<|constrain|>*<|message|>"


# Any of these ends a message, since some servers swallow `<|end|>` as a stop token.
_HARMONY_BOUNDARIES = (
    "<|end|>",
    "<|return|>",
    "<|start|>assistant",
    *_harmony_headers("final"),
    *_harmony_headers("commentary"),
)

# The keys name groups in a pattern. Their capitals keep them apart from the names of tags.
FORMATS = {
    "Harmony": Markers(_harmony_headers("analysis"), _HARMONY_BOUNDARIES, _HARMONY_BOUNDARIES),
    "Gemma": Markers(("<|channel>thought",), ("<channel|>",)),
    "Mistral": Markers(("[THINK]",), ("[/THINK]",)),
    "KimiVL": Markers(("◁think▷",), ("◁/think▷",)),
    "KimiK3": Markers(
        ("<|open|>think<|sep|>",),
        ("<|close|>think<|sep|>",),
        ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        opened_by_prompt=True,
    ),
    "Cohere": Markers(
        ("<|START_THINKING|>",),
        ("<|END_THINKING|>",),
        ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
        opened_by_prompt=True,
    ),
    "Seed": Markers(("<seed:think>",), ("</seed:think>",), opened_by_prompt=True),
    "MiniMax": Markers(("<mm:think>",), ("</mm:think>",), opened_by_prompt=True),
    "Apertus": Markers(("<|inner_prefix|>",), ("<|inner_suffix|>",)),
}
