"""Supervised streaming model inference: every call ends in one truthful, committed outcome.

The names are listed in `_public`. They load on first use, and Trio with them.
"""

import typing as _typing

if _typing.TYPE_CHECKING:
    from spectre import mcp as mcp
    from spectre._public import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "mcp":
            import spectre.mcp  # noqa: F401
        elif name[:1].isupper() or name in ("open_runtime", "tool", "__all__"):
            from spectre import _public

            globals().update({n: getattr(_public, n) for n in [*_public.__all__, "__all__"]})
        if name not in globals():
            raise AttributeError(f"module 'spectre' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return __getattr__("__all__")
