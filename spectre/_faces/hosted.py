"""Guards, sinks and async tools are the host's code, so they run where its other code does."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import attrs

from spectre._request.functions import Host, register
from spectre._values.errors import SpectreError
from spectre._values.receipts import Receipts, Sink
from spectre.receipts import SQLiteSink

_SINK_METHODS = ("append", "lookup", "put_payload", "get_payload")


def hosted(
    options: Mapping[str, Any], new_host: Callable[[], Host], loop: Host | None
) -> dict[str, Any]:
    """`open_runtime`'s options. Whatever is malformed is left for it to refuse.

    `new_host` gives each callback its place. `loop` is the host's event loop, if it has one.
    """

    def abroad(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        host = new_host()
        return lambda *args, **kwargs: host(functools.partial(function, *args, **kwargs))

    options = dict(options)
    if isinstance(guards := options.get("guards"), Mapping):
        options["guards"] = {name: abroad(guard) for name, guard in guards.items()}
    receipts = options.get("receipts")
    if isinstance(receipts, Receipts) and not isinstance(sink := receipts.sink, SQLiteSink):
        methods = {name: abroad(m) for name in _SINK_METHODS if (m := getattr(sink, name, None))}
        options["receipts"] = attrs.evolve(receipts, sink=cast(Sink, SimpleNamespace(**methods)))
    if options.get("tools") is not None:
        options["tools"] = tools = [*register(options["tools"]).values()]
        for tool in tools:
            if tool.is_async and loop is None:
                raise SpectreError(
                    "invalid_request",
                    f'tool "{tool.name}" is async, and spectre.sync has no event loop for it: '
                    "make it a plain function, or use spectre.aio",
                )
            if tool.is_async and loop is not None:
                tool.host = loop
    return options


async def settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
