"""What a transcription knows besides its text."""

import attrs


@attrs.frozen(kw_only=True)
class Segment:
    """`start` and `end` are seconds into the audio, where the provider gives them."""

    text: str = attrs.field(repr=False)
    start: float | None = None
    end: float | None = None


@attrs.frozen(kw_only=True)
class Speech:
    """`language` is in the provider's own words, and `duration` is seconds."""

    language: str | None = None
    duration: float | None = None
    segments: tuple[Segment, ...] = attrs.field(default=(), repr=False)
