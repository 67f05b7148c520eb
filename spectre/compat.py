"""The `openai` SDK's own client, with a Runtime behind it. docs/migrating.md is the guide."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack, overload

import spectre
import spectre.aio
import spectre.sync
from spectre._errors import checks
from spectre._request.options import Options, checked

if TYPE_CHECKING:
    import openai

__all__ = ["openai_client"]


@overload
def openai_client(user: spectre.sync.Instance, **options: Unpack[Options]) -> openai.OpenAI: ...
@overload
def openai_client(
    user: spectre.Instance | spectre.aio.Instance, **options: Unpack[Options]
) -> openai.AsyncOpenAI: ...
def openai_client(
    user: spectre.Instance | spectre.aio.Instance | spectre.sync.Instance,
    **options: Unpack[Options],
) -> openai.OpenAI | openai.AsyncOpenAI:
    """A client whose `chat.completions` and `embeddings` are Runs of this key, in this process.

    It is blocking for an Instance of `spectre.sync`, and async otherwise. `options` are defaults
    for each call, such as `route` or `budget`. An `Idempotency-Key` header is the `run_id`. Each
    failure raises one of the SDK's errors, whose `code` is Spectre's.
    """
    if not isinstance(user, spectre.Instance | spectre.aio.Instance | spectre.sync.Instance):
        raise checks.invalid("user", "an Instance, from runtime.instance(key)", user)
    defaults = checked(options, Options)
    if "run_id" in defaults:
        problem = "a run_id is for one call: send it as that call's Idempotency-Key header"
        raise spectre.SpectreError("invalid_request", problem)
    try:
        from spectre._compat.transport import client
    except ImportError as error:
        problem = 'openai_client needs: pip install ".[openai]" in a clone of Spectre'
        raise spectre.SpectreError("missing_extra", problem) from error
    return client(user, defaults)
