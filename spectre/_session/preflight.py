"""Questions to a provider that cost nothing: who it is, and how long a prompt is."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from spectre._catalog.credential import CallKey
from spectre._catalog.target import Target
from spectre._errors.error import Dispatch, SpectreError
from spectre._request.compile import Compiled
from spectre._request.spec import Spec
from spectre._session.session import bounds_of, scrubbed
from spectre._values.count import TokenCount
from spectre._values.limits import Limits
from spectre.adapter import Bounds

_T = TypeVar("_T")


async def identity(key: str, target: Target, limits: Limits) -> dict[str, str]:
    name = target.model.name
    return dict(
        await _ask(key, target, limits, lambda bounds: target.adapter.identify(name, bounds))
    )


async def is_same_server(key: str, target: Target, spec: Spec) -> bool:
    """Whether the server's identity is unchanged. One that does not answer counts as changed."""
    try:
        return await identity(key, target, spec.limits) == spec.identity
    except SpectreError:
        return False


async def count(key: str, compiled: Compiled, limits: Limits) -> TokenCount | None:
    target, descriptor = compiled.target, compiled.descriptor
    return await _ask(
        key, target, limits, lambda bounds: target.adapter.count_tokens(descriptor, bounds)
    )


async def _ask(
    key: str, target: Target, limits: Limits, ask: Callable[[Bounds], Awaitable[_T]]
) -> _T:
    with trio.move_on_after(limits.open_timeout):
        try:
            call_key = CallKey(target.credential, key)
            return await call_key.request(lambda: ask(bounds_of(limits)), limits.open_timeout)
        except SpectreError as error:
            # This request is free, so its error must not suggest that a billed one was sent.
            told = scrubbed(error, target.credential)
            told.dispatch = Dispatch.NOT_SENT
            raise told from None
    raise SpectreError(
        "provider_open_timeout",
        f"{target.address} did not answer a job's preflight in {limits.open_timeout:g} s: "
        "try again, or raise open_timeout",
        dispatch=Dispatch.NOT_SENT,
        retryable=True,
    )
