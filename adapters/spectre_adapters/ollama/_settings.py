"""How Ollama is to hold the model and its context."""

from typing import Annotated

import msgspec


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A provider's `wire`. Unless told not to, Ollama truncates and shifts, and reports neither."""

    num_ctx: Annotated[int, msgspec.Meta(gt=0)] | None = None
    """The context window in tokens. The server's own default is often far below the model's."""
    keep_alive: int | float | str | None = None
    """How long the model stays loaded: seconds, or a duration like "10m". Negative is for ever."""
    truncate: bool = False
    """Cut a prompt that does not fit the context, in place of refusing it."""
    shift: bool = False
    """Forget early tokens when the answer fills the context, in place of ending as `length`."""
    local_only: bool = False
    """Refuse a server that is not on loopback, and a model that it would pass on elsewhere."""
