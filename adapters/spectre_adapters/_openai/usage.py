"""The part of a usage report that both dialects have."""

from spectre_adapters._usage import Count
from spectre_adapters.http import Counts


class TokenDetails(Counts, gc=False):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    reasoning_tokens: Count = None
