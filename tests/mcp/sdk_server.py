"""A server on the official SDK, which speaks the newest protocol: `python -m ... FOLDER [PORT]`."""

import sys
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel, Field

from tests.mcp.effects_server import Effects

server = MCPServer("modern", log_level="CRITICAL")


class Consent(BaseModel):
    yes: bool


def consent() -> Elicit[Consent]:
    return Elicit("Sure?", Consent)


@server.tool()
def ask(answer: Annotated[Consent, Resolve(consent)]) -> str:
    return "answered"


@server.tool()
def version(context: Context) -> str:
    return context.protocol_version


@server.tool()
def whoami(
    region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})], context: Context
) -> str:
    return f"{context.headers['authorization']} in {context.headers['mcp-param-region']}"


@server.tool()
async def hold(context: Context) -> str:
    await context.report_progress(1, 2, "Half")
    try:
        await anyio.sleep_forever()
    finally:
        Effects(sys.argv[1]).record("cancel")


@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "new", name="new")
    await context.notify_tools_changed()
    return "grown"


if __name__ == "__main__":
    if sys.argv[2:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
