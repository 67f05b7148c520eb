"""The tools that a Runtime can run: its registered functions, and those of its tool servers."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import attrs

from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._request import chat
from spectre._request.arguments import check_schema
from spectre._request.functions import FunctionTool, Host, name_of
from spectre._request.spec import Spec
from spectre._values.hosted import WebSearch
from spectre._values.request import BrokenCalls, Tool


class ServerLink(Protocol):
    """One Runtime's connection to a tool server."""

    async def serve(self) -> None:
        """Keep the connection up until cancelled. It has a task of its own."""

    async def wait_for_listing(self) -> None:
        """Return once `listing` can answer, or soon if the server is down."""

    def listing(self) -> Sequence[Tool]:
        """Its tools, under the names that models see. Raises `SpectreError` if they are unknown."""

    def tool(self, definition: Tool) -> FunctionTool:
        """What runs one of its tools, by the definition that a Run began with. It does no I/O."""


class ToolServer(abc.ABC):
    """A server as a user declares it. Any number of Runtimes may use one declaration."""

    name: str

    @abc.abstractmethod
    def _link(self) -> ServerLink:
        """A new connection, which does nothing until it is served."""

    def _hosted(self, loop: Host | None) -> "ToolServer":
        """An equal declaration whose async functions run on `loop`."""
        return self


def register(given: object) -> list[FunctionTool | ToolServer]:
    if not isinstance(given, list | tuple):
        raise checks.invalid("tools", "a list of functions and servers", given)
    return [
        one if isinstance(one, FunctionTool | ToolServer) else FunctionTool(one) for one in given
    ]


@attrs.frozen
class Chosen:
    """A call's tools: the functions that are `declared` to the model, which of those the Runtime
    runs, and the tools that the provider runs.
    """

    declared: tuple[Tool, ...]
    ours: tuple[str, ...]
    servers: dict[str, tuple[str, ...]] | None
    web_search: WebSearch | None
    hosted: tuple[dict[str, Any], ...]


class Toolbox:
    """Owns a Runtime's tools. `names` are those of its functions and its servers."""

    def __init__(self, given: object) -> None:
        self._by_name: dict[str, FunctionTool | ToolServer] = {}
        for one in register(given):
            if self._by_name.setdefault(one.name, one) is not one:
                problem = f'two tools are named "{one.name}": rename one'
                raise SpectreError("invalid_request", problem)
        self.names = frozenset(self._by_name)
        self.links: Mapping[str, ServerLink] = {
            name: one._link() for name, one in self._by_name.items() if isinstance(one, ToolServer)
        }

    async def wait_for_listings(self, given: object) -> None:
        """Of the servers among a call's tools."""
        for one in given if self.links and isinstance(given, list | tuple) else ():
            name = one.name if isinstance(one, ToolServer) else one
            if isinstance(name, str) and name in self.links:
                await self.links[name].wait_for_listing()

    def choose(self, given: object) -> Chosen:
        if not isinstance(given, list | tuple):
            raise checks.invalid("tools", "a list of functions or of Tool", given)
        declared, ours, servers = [], [], {}
        search, hosted = None, []
        for one in given:
            if isinstance(one, Tool):
                declared.append(_answerable(one) if one.waits else one)
            elif isinstance(one, WebSearch):
                if search is not None:
                    raise SpectreError("invalid_request", "tools has two WebSearch: keep one")
                search = one
            elif not (isinstance(one, str | ToolServer) or callable(one)):
                if (definition := chat.hosted_tool(one)) is None:
                    declared.append(one)
                else:
                    hosted.append(definition)
            elif isinstance(found := self._registered(one), FunctionTool):
                declared.append(found.definition)
                ours.append(found.name)
            else:
                declared += (listing := self.links[found.name].listing())
                servers[found.name] = tuple(tool.name for tool in listing)
                ours += servers[found.name]
        return Chosen(chat.tools(declared), tuple(ours), servers or None, search, tuple(hosted))

    def _registered(self, one: object) -> FunctionTool | ToolServer:
        name = one if isinstance(one, str) else one.name if isinstance(one, ToolServer) else None
        found = self._by_name.get(name := name or name_of(one))
        own = found.function if isinstance(found, FunctionTool) else found
        if found is None or one not in (name, own):
            what = "server" if isinstance(one, ToolServer) else "function"
            raise SpectreError(
                "unknown_tool",
                f'"{name[:64]}" is not among this Runtime\'s tools: register the very same '
                f"{what} with open_runtime(tools=...)",
            )
        return found

    def find(self, spec: Spec, name: str) -> FunctionTool | None:
        """What runs one of a Run's tools, unless this Runtime no longer has it."""
        for server, names in (spec.servers or {}).items():
            if name in names:
                link, definition = self.links.get(server), spec.tool_named(name)
                return link.tool(definition) if link and definition else None
        found = self._by_name.get(name) if name in spec.tools else None
        return found if isinstance(found, FunctionTool) else None

    def may_wait_for_a_person(self, spec: Spec) -> bool:
        tools = (self.find(spec, name) for name in spec.tools)
        return spec.asks_questions or any(tool and tool.approval for tool in tools)


def _answerable(tool: Tool) -> Tool:
    check_schema(tool.name, tool.parameters)
    return attrs.evolve(tool, _broken_calls=BrokenCalls.ANSWER)
