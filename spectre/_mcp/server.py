"""The public declaration of an MCP server."""

import importlib.util

import attrs

from spectre._errors.error import SpectreError
from spectre._mcp.declaration import Declaration, OnLoop
from spectre._mcp.link import Link
from spectre._request.functions import Host
from spectre._request.toolbox import ServerLink, ToolServer
from spectre._threads import is_async


class Server(Declaration, ToolServer):
    """An MCP server, for `tools=`. Models see its tools as `NAME_tool`.

    With `command`, each Runtime starts the program in `cwd` and stops it again. It gets a minimal
    environment, and `env`. With `url`, it is reached over streamable HTTP. `headers` may be a
    function of the `ToolContext`: each call then has a session of its own, and the tools are listed
    with `listing_headers`. Values in `env` and in a dict of headers may hold `${env:NAME}`.

    `only` lists the tools that may be used, and `approval` those that need it, by the server's own
    names. A `trusted` server is believed when it says that a tool is read-only or idempotent.
    `timeout` is the seconds that a call may take, and `start_timeout` those for connecting and
    listing the tools.
    """

    def _link(self) -> ServerLink:
        # The second package came with version 2 of the first.
        if not all(map(importlib.util.find_spec, ("mcp", "mcp_types"))):
            problem = f'MCP server "{self.name}" needs: pip install ".[mcp]" in a clone of Spectre'
            raise SpectreError("missing_extra", problem)
        return Link(self)

    def _hosted(self, loop: Host | None) -> "Server":
        if not (callable(self.headers) and is_async(self.headers)):
            return self
        if loop is None:
            raise self._invalid(
                "has an async headers function, and spectre.sync has no event loop for it: make "
                "it a plain function, or use spectre.aio"
            )
        return attrs.evolve(self, headers=OnLoop(self.headers, loop))
