"""What the operator says about an SGLang deployment."""

from typing import Annotated, Literal

import msgspec

_Label = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A provider's `wire`."""

    deployment: _Label | None = None
    """Names the weights and their setup. Without it, jobs are not reused after a restart."""
    profile: Literal["dense", "hicache", None] = None
    """The kind of cache that the server must have for a job to run."""
    cache_namespace: _Label | None = None
    """Calls share cached prefixes only within one namespace."""
