"""A server's tools, under the names that models see."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._mcp.declaration import Declaration
from spectre._request.functions import FunctionTool
from spectre._values.request import Tool

_LONGEST_NAME = 64
_REFUSED_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


@attrs.frozen
class Offered:
    """A tool as its server lists it. `is_repeatable` is only the server's word."""

    name: str
    description: str
    schema: dict[str, object]
    is_repeatable: bool


@attrs.frozen
class Listed:
    own_name: str
    tool: FunctionTool


@attrs.frozen
class Listing:
    """`left_out` has a sentence for each tool that cannot be used."""

    tools: dict[str, Listed]
    left_out: tuple[str, ...]


def model_name(server: str, tool: str) -> str:
    """It depends on nothing else in the listing, so that it means the same in every process."""
    name = f"{server}_{tool}"
    if len(name) <= _LONGEST_NAME and not _REFUSED_IN_A_NAME.search(name):
        return name
    mark = hashlib.sha256(tool.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{_REFUSED_IN_A_NAME.sub('_', name)[: _LONGEST_NAME - len(mark) - 1]}_{mark}"


def read(
    server: Declaration, offered: Sequence[Offered], make: Callable[[Tool, bool], FunctionTool]
) -> Listing:
    """Raises `unknown_tool` if the declaration names a tool that the server lacks.

    `make` is given a definition and whether the tool is idempotent. Checking schemas is slow.
    """
    _check_names(server, {one.name for one in offered})
    allowed = [one for one in offered if server.only is None or one.name in server.only]
    uses = Counter(model_name(server.name, one.name) for one in allowed)
    tools, left_out = {}, []
    for one in allowed:
        name = model_name(server.name, one.name)
        try:
            if uses[name] > 1:
                raise SpectreError("invalid_request", f'two tools would be named "{name}"')
            definition = Tool(name, one.description, one.schema)
            tools[name] = Listed(one.name, make(definition, server.trusted and one.is_repeatable))
        except SpectreError as error:
            if server.only is not None:
                problem = f'MCP server "{server.name}" cannot be used, since {error.message}'
                raise SpectreError("unknown_tool", problem, field="only") from None
            left_out.append(error.message)
    return Listing(tools, tuple(dict.fromkeys(left_out)))


def _check_names(server: Declaration, known: set[str]) -> None:
    for option, names in (("only", server.only), ("approval", server.approval)):
        for name in names if isinstance(names, tuple) else ():
            if name not in known:
                shown = {one[:_LONGEST_NAME] for one in known if one.isprintable()}
                raise SpectreError(
                    "unknown_tool",
                    f'MCP server "{server.name}" has no tool "{name}", which its {option} names: '
                    f"{checks.suggest(name, shown)}",
                    field=option,
                )
