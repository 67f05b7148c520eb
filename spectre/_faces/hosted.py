"""Guards and sinks are the host's code, so they run where the host's other code does."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias, cast

import attrs

from spectre._values.receipts import Receipts, Sink
from spectre.receipts import SQLiteSink

Host: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Called on Trio. Has the host call a function, and gives back its result."""

_SINK_METHODS = ("append", "lookup", "put_payload", "get_payload")


def hosted(options: Mapping[str, Any], new_host: Callable[[], Host]) -> dict[str, Any]:
    """`open_runtime`'s options. Whatever is malformed is left for it to refuse."""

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
    return options


async def settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
