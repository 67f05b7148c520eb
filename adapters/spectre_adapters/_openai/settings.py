import msgspec

from spectre_adapters._lowering import HeaderName
from spectre_adapters._traits import Vendor


class OpenAISettings(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a provider's `wire` that both dialects have."""

    vendor: Vendor = "generic"
    """Whose server this is, so that requests take the forms that it is known to want."""
    auth_header: HeaderName = "authorization"
    """Any other header, such as Azure's `api-key`, carries the key without `Bearer`."""
    entra: bool | str = False
    """Sign in to Microsoft Entra for a token, in place of a key. A string is the token's scope."""
    cache_key: bool = True
    """Send `prompt_cache_key` with `cache_prefix`. Turn this off for a server that rejects it."""
    base64_vectors: bool = False
    """The server can send embeddings packed, so that four times as many fit in a reply."""
