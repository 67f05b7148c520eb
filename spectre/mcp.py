"""Tools from servers that speak the Model Context Protocol. It needs the extra `mcp`."""

from spectre._mcp.server import Server

__all__ = ["Server"]
