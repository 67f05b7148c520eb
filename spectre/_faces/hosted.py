"""Guards, sinks, async tools and async key functions run where the host's other code does."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import attrs

from spectre._errors.error import SpectreError
from spectre._request.functions import FunctionTool, Host
from spectre._request.toolbox import ToolServer, register
from spectre._threads import is_async
from spectre._values.provider import Provider
from spectre._values.receipts import Receipts, Sink
from spectre.receipts import SQLiteSink

_SINK_METHODS = ("append", "lookup", "put_payload", "get_payload")


def hosted(
    options: Mapping[str, Any], new_host: Callable[[], Host], loop: Host | None
) -> dict[str, Any]:
    """`open_runtime`'s options. Whatever is malformed is left for it to refuse.

    `new_host` gives each callback its place. `loop` is the host's event loop, if it has one.
    """

    def on_host(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        host = new_host()
        return lambda *args, **kwargs: host(functools.partial(function, *args, **kwargs))

    options = dict(options)
    if isinstance(guards := options.get("guards"), Mapping):
        options["guards"] = {name: on_host(guard) for name, guard in guards.items()}
    receipts = options.get("receipts")
    if isinstance(receipts, Receipts) and not isinstance(sink := receipts.sink, SQLiteSink):
        methods = {name: on_host(m) for name in _SINK_METHODS if (m := getattr(sink, name, None))}
        options["receipts"] = attrs.evolve(receipts, sink=cast(Sink, SimpleNamespace(**methods)))
    if options.get("tools") is not None:
        options["tools"] = tools = [
            one._hosted(loop) if isinstance(one, ToolServer) else one
            for one in register(options["tools"])
        ]
        for tool in (one for one in tools if isinstance(one, FunctionTool)):
            if tool.is_async and loop is None:
                raise SpectreError(
                    "invalid_request",
                    f'tool "{tool.name}" is async, and spectre.sync has no event loop for it: '
                    "make it a plain function, or use spectre.aio",
                )
            if tool.is_async and loop is not None:
                tool.loop = loop
    if isinstance(providers := options.get("providers"), Iterable):
        options["providers"] = [
            _with_hosted_keys(one, loop) if isinstance(one, Provider) else one for one in providers
        ]
    return options


def _with_hosted_keys(provider: Provider, loop: Host | None) -> Provider:
    def hosted_key(key: Any) -> Any:
        if loop is None and is_async(key):
            raise SpectreError(
                "invalid_provider",
                f'provider "{provider.name}" has an async key function, and spectre.sync has no '
                "event loop for it: make it a plain function, or use spectre.aio",
            )
        if loop is None or not callable(key):
            return key

        async def on_loop() -> Any:
            return await loop(key)

        def in_thread() -> Any:
            value = key()
            return loop(lambda: value) if inspect.isawaitable(value) else value

        return on_loop if is_async(key) else in_thread

    # Not `evolve`, since a subclass may have another constructor.
    hosted = copy.copy(provider)
    profiles = {name: hosted_key(key) for name, key in provider.profiles.items()}
    object.__setattr__(hosted, "api_key", hosted_key(provider.api_key))
    object.__setattr__(hosted, "profiles", profiles)
    return hosted


async def settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
