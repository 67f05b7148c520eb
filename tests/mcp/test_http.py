"""A server at a URL: whose headers go where, and what each way of failing says of a call."""

import asyncio
import contextlib
import gzip
import json
import threading

import pytest
import trio

import spectre
import spectre.aio
import spectre.sync
from spectre.mcp import Server
from tests.cli.test_ask import serving
from tests.mcp.trial import LOOSE_GENERATORS, OK, Trial, free_port, obedient, open_trial, until
from tests.support.fake import MODEL, Fake, raised
from tests.support.server import serve

JSON = {"content-type": "application/json"}


class Sessions:
    """A server with sessions and cookies. `on_call` may take over the reply to a call."""

    def __init__(self, on_call=None):
        self.on_call = on_call
        self.seen, self.live, self.made = [], set(), 0

    def headers_of(self, method):
        return [headers for seen, headers in self.seen if seen == method]

    async def __call__(self, request, reply):
        message = request.json if request.method == "POST" else {"method": request.method}
        self.seen.append((method := message["method"], request.headers))
        answer = {"jsonrpc": "2.0", "id": message.get("id")}
        if method == "initialize":
            self.made += 1
            self.live.add(session := f"s{self.made}")
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
            answer["result"] = {"protocolVersion": "2025-06-18", **about}
            own = {"mcp-session-id": session, "set-cookie": f"session={session}"}
            await reply.whole(200, answer, own)
        elif (session := request.headers.get("mcp-session-id")) not in self.live:
            await reply.whole(404 if session else 400)
        elif "id" not in message:
            self.live -= {session} if method == "DELETE" else set()
            await reply.whole({"GET": 405, "DELETE": 200}.get(method, 202))
        elif method == "tools/list":
            tools = [{"name": "pay", "inputSchema": {"type": "object"}}]
            await reply.whole(200, answer | {"result": {"tools": tools}})
        elif self.on_call:
            await self.on_call(reply)
        else:
            said = {"type": "text", "text": request.headers.get("authorization", "nobody")}
            await reply.whole(200, answer | {"result": {"content": [said]}})


@contextlib.asynccontextmanager
async def open_bank(sessions, **terms):
    async with serve(sessions) as http, open_trial(Server("bank", url=http.url, **terms)) as trial:
        yield trial


def own_token(context):
    return {"Authorization": context.data["token"]}


async def test_no_header_session_or_cookie_of_one_user_reaches_another():
    sessions = Sessions()
    listing = {"Authorization": "lister"}
    async with open_bank(sessions, headers=own_token, listing_headers=listing) as trial:
        for key in ("ada", "bob", "ada"):
            assert await trial.text("pay", key=key, context={"token": key}) == key
        await until(lambda: sessions.live == {"s1"})
    assert sessions.live == set()
    owners = {"s1": "lister", "s2": "ada", "s3": "bob", "s4": "ada"}
    for _, headers in sessions.seen:
        session = headers.get("mcp-session-id")
        assert headers.get("cookie") == (session and f"session={session}")
        assert session is None or headers["authorization"] == owners[session]
    assert [one["authorization"] for one in sessions.headers_of("tools/list")] == ["lister"]


async def test_users_who_call_at_once_each_get_their_own_answer():
    async def ask(key):
        options = {"model": "lab/m", "tools": [server], "context": {"token": key}}
        answers[key] = (await runtime.instance(key).generate("bank_pay", **options)).text

    keys, answers = [f"user{number}" for number in range(20)], {}
    async with serve(Sessions()) as http, serve(obedient) as provider:
        server = Server("bank", url=http.url, headers=own_token)
        lab = spectre.Provider("lab", api="openai-chat", base_url=provider.url)
        opening = spectre.open_runtime(providers=[lab], tools=[server])
        async with opening as runtime, trio.open_nursery() as nursery:
            for key in keys:
                nursery.start_soon(ask, key)
    assert answers == {key: f"It said {key}." for key in keys}


@pytest.mark.parametrize("context", [{}, {"token": "secret\r\nX-Admin: 1"}, {"token": None}])
async def test_a_headers_function_that_fails_sends_nothing(context, caplog):
    async with open_bank(sessions := Sessions(), headers=own_token) as trial:
        await trial.error("pay", context=context)
    assert sessions.made == 1
    assert sessions.headers_of("tools/call") == []
    assert "secret" not in caplog.text


@pytest.mark.parametrize("face", ["aio", "sync"])
def test_the_other_faces_call_a_headers_function_where_their_code_runs(face):
    async def on_our_loop(context):
        await asyncio.sleep(0)
        assert threading.current_thread() is threading.main_thread()
        return own_token(context)

    async def under_asyncio():
        async with spectre.aio.open_runtime(**options) as runtime:
            await runtime.instance().generate("hi", **call)

    with serving(Sessions()) as http:
        server = Server("bank", url=http.url, headers=on_our_loop if face == "aio" else own_token)
        (trial := Trial(None, Fake(OK), server)).wants(("pay", {}))
        options = {"providers": [trial.fake.provider], "tools": [server]}
        call = {"model": MODEL, "tools": [server], "context": {"token": "ada"}}
        if face == "aio":
            asyncio.run(under_asyncio())
        else:
            with spectre.sync.open_runtime(**options) as runtime:
                runtime.instance().generate("hi", **call)
            refused = [Server("bank", url=http.url, headers=on_our_loop)]
            with pytest.raises(spectre.SpectreError, match="async headers function"):
                spectre.sync.open_runtime(tools=refused).__enter__()
    assert trial.told.content[0].text == "ada"


async def test_a_forgotten_session_is_replaced_and_the_call_runs_once(monkeypatch):
    monkeypatch.setenv("TOKEN", "old")
    headers = {"Authorization": "Bearer ${env:TOKEN}"}
    async with open_bank(sessions := Sessions(), headers=headers) as trial:
        assert await trial.text("pay") == "Bearer old"
        sessions.live.clear()
        monkeypatch.setenv("TOKEN", "new")
        assert await trial.text("pay") == "Bearer new"
    used = [one["mcp-session-id"] for one in sessions.headers_of("tools/call")]
    assert used == ["s1", "s1", "s2"]


async def cut_stream(reply):
    await reply.send(": working\n\n")
    await reply.cut()


LOSSES = {
    "reset": lambda reply: reply.reset(),
    "cut stream": cut_stream,
    "empty stream": lambda reply: reply.end(),
    "gateway": lambda reply: reply.whole(504),
    "accepted": lambda reply: reply.whole(202),
    "page": lambda reply: reply.whole(200, "<html>"),
    "not JSON": lambda reply: reply.whole(200, "{", JSON),
    "huge body": lambda reply: reply.whole(200, huge(), JSON),
    "huge event": lambda reply: reply.send(f"data: {huge()}\n\n"),
    "compressed": lambda reply: reply.whole(
        200, gzip.compress(huge().encode()), JSON | {"content-encoding": "gzip"}
    ),
}


def huge():
    content = [{"type": "text", "text": "x" * 17_000_000}]
    return json.dumps({"jsonrpc": "2.0", "id": 4, "result": {"content": content}})


@LOOSE_GENERATORS
@pytest.mark.parametrize("loss", LOSSES)
async def test_a_call_that_is_not_answered_is_in_doubt_and_the_next_one_works(loss):
    async with open_bank(sessions := Sessions(LOSSES[loss])) as trial:
        assert (await raised((await trial.start("pay")).result())).code == "tool_in_doubt"
        assert len(sessions.headers_of("tools/call")) == 1
        sessions.on_call = None
        assert await trial.text("pay") == "nobody"


@pytest.mark.parametrize("status", [401, 403, 429, 307])
async def test_a_refusal_is_an_error_result_and_no_redirect_takes_the_headers_away(status):
    async with serve(Sessions()) as elsewhere:
        sessions = Sessions(lambda reply: reply.whole(status, "", {"location": elsewhere.url}))
        async with open_bank(sessions, headers={"Authorization": "secret"}) as trial:
            assert f"HTTP status {status}" in await trial.error("pay")
    assert elsewhere.connections == 0


@pytest.mark.parametrize("headers", [None, lambda _: {}])
async def test_a_cancel_is_passed_on(headers):
    sessions = Sessions(lambda reply: reply.hung_up())
    async with open_bank(sessions, headers=headers) as trial:
        run = await trial.start("pay")
        await until(lambda: sessions.headers_of("tools/call"))
        await run.cancel()
        await until(lambda: sessions.headers_of("notifications/cancelled"))


@pytest.mark.parametrize("headers", [None, lambda _: {}])
async def test_a_call_to_a_server_that_has_gone_is_an_error_result(headers):
    async def host(task_status):
        async with serve(Sessions()) as http:
            task_status.started(http)
            await gone.wait()

    gone = trio.Event()
    async with trio.open_nursery() as nursery:
        http = await nursery.start(host)
        async with open_trial(Server("bank", url=http.url, headers=headers)) as trial:
            await trial.listing()
            gone.set()
            await until(lambda: not nursery.child_tasks)
            assert "was not run" in await trial.error("pay")


async def test_a_server_that_is_down_or_refuses_says_so_without_its_address():
    async with serve(lambda _, reply: reply.whole(401)) as http:
        causes = {http.port: "HTTP status 401", free_port(): "could not be reached at 127.0.0.1"}
        for port, cause in causes.items():
            server = Server("bank", url=f"http://127.0.0.1:{port}/mcp?key=secret")
            async with open_trial(server) as trial:
                error = await raised(trial.listing())
            assert error.code == "tool_server_unavailable"
            assert cause in error.message
            assert "secret" not in error.message
