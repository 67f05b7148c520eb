"""MCP servers as tool servers.

A `Link` is one Runtime's use of a `Server`. It outlives its `Connection`s, each of which is one
session of the SDK's client, over `stdio` or `http`. The SDK takes a second to import, so only
`connection` and the modules under it import it, and a Link loads them in a thread.
"""
