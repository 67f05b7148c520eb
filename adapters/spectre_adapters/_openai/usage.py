"""The part of a usage report that both dialects have."""

from spectre_adapters._lowering import given
from spectre_adapters._usage import Count, input_parts
from spectre_adapters.http import Counts


class TokenDetails(Counts, gc=False):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    reasoning_tokens: Count = None
    audio_tokens: Count = None
    image_tokens: Count = None
    video_tokens: Count = None


def token_parts(
    prompt: TokenDetails, output: TokenDetails, input_tokens: Count, read: Count, written: Count
) -> dict[str, Count]:
    parts = given({"output_audio": output.audio_tokens, "output_image": output.image_tokens})
    media = given(
        {"audio": prompt.audio_tokens, "image": prompt.image_tokens, "video": prompt.video_tokens}
    )
    return input_parts(media, input_tokens, read, written) | parts if media else parts
