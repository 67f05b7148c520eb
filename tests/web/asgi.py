"""An ASGI client that reads a response while it is being sent, and can hang up."""

import contextlib
import json
import math

import anyio
import httpx
from httpx_sse import EventSource


def parse(body):
    """The events of a body, as an independent parser sees them."""
    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=body)
    return [event for event in EventSource(response).iter_sse() if event.data]


class Visit:
    def __init__(self):
        self.status, self.headers, self.body = None, [], b""
        self.complete = False
        self.reading = True
        self.left, self.returned = anyio.Event(), anyio.Event()
        self._changed = anyio.Event()
        self._requests = [{"type": "http.request"}]

    @property
    def events(self):
        return [(event.event, event.json()) for event in parse(self.body)]

    @property
    def cursor(self):
        return parse(self.body)[-1].id

    @property
    def chunks(self):
        *chunks, last = parse(self.body)
        assert last.data == "[DONE]"
        return [json.loads(chunk.data) for chunk in chunks]

    async def until(self, part):
        while part not in self.body:
            await self._changed.wait()

    async def receive(self):
        if self._requests:
            return self._requests.pop()
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        if not self.reading:
            await anyio.sleep(math.inf)
        assert not self.complete
        if message["type"] == "http.response.start":
            assert self.status is None
            self.status, self.headers = message["status"], message["headers"]
        else:
            self.body += message["body"]
            self.complete = not message.get("more_body")
        self._changed.set()
        self._changed = anyio.Event()

    async def call(self, app, cursor=None, method="GET"):
        headers = [] if cursor is None else [(b"last-event-id", cursor.encode("latin-1"))]
        scope = {"type": "http", "method": method, "path": "/", "query_string": b""}
        await app({**scope, "headers": headers}, self.receive, self.send)
        self.returned.set()
        return self


async def get(app, cursor=None, method="GET"):
    return await Visit().call(app, cursor, method)


@contextlib.asynccontextmanager
async def visit(app, cursor=None):
    """Leaving the block hangs up, and waits for the app to return."""
    visitor = Visit()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(visitor.call, app, cursor)
        yield visitor
        visitor.left.set()
