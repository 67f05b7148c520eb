"""Where a model runs, what it is, and how large a window it gets."""

import contextlib

import pytest

import spectre
from spectre.adapter import Bounds, Capability, Endpoint, Request
from spectre_adapters.ollama import OllamaAdapter
from tests.support.server import serve

INFO = {"general.architecture": "llama", "llama.context_length": 8192, "clip.context_length": 77}
TAGS = [
    {"name": "M:latest", "digest": "aa"},
    {"name": "m:1b", "digest": "bb"},
    {"name": "hf.co/o/m:latest", "digest": "cc"},
    {"name": "copy:latest", "digest": "dd", "remote_model": "big", "remote_host": "elsewhere"},
]


async def handler(request, reply):
    if request.path == "/api/tags":
        await reply.whole(200, {"models": TAGS})
    elif request.path == "/api/embed":
        await reply.whole(200, {"embeddings": [[1]]})
    else:
        await reply.send('{"message": {"content": "Hi"}}\n{"done": true}\n')


def adapter(url="http://127.0.0.1", **wire):
    return OllamaAdapter(Endpoint(name="p", base_url=url, wire=wire))


def ask(text="Hello", **fields):
    return Request(model="m", messages=(spectre.Message("user", text),), **fields)


async def test_identity_is_the_digest_under_any_spelling_of_the_name():
    digests = {"m": "aa", "library/m:latest": "aa", "m:1B:local": "bb", "hf.co/o/m": "cc"}
    async with serve(handler) as server, contextlib.aclosing(adapter(server.url)) as ollama:
        for name, digest in digests.items():
            assert await ollama.identify(name, Bounds()) == {"digest": digest}
        assert await ollama.identify("big:cloud", Bounds()) == {}
        with pytest.raises(spectre.SpectreError, match="ollama pull"):
            await ollama.identify("m:2b", Bounds())


@pytest.mark.parametrize("method", ["generate", "embed"])
async def test_local_only_never_sends_a_prompt_to_a_remote_model(method):
    async with serve(handler) as server:
        lab = spectre.Provider("lab", api="ollama", base_url=server.url, wire={"local_only": True})
        async with spectre.open_runtime(providers=[lab]) as runtime:
            call = getattr(runtime.instance(), method)
            for name in "big:cloud", "big:120b-Cloud", "copy":
                with pytest.raises(spectre.SpectreError, match="local_only") as caught:
                    await call("secret", model=f"lab/{name}")
                assert (caught.value.code, caught.value.dispatch) == (
                    "request_rejected",
                    "not_sent",
                )
            assert [request.path for request in server.requests] == ["/api/tags"]
            assert (await call("secret", model="lab/m")).finish == "stop"


@pytest.mark.parametrize(
    ("capabilities", "sees"),
    [(["completion"], False), (["completion", "vision"], True), ([], True)],
)
async def test_image_goes_only_to_a_model_that_may_see_it(capabilities, sees):
    async def with_card(request, reply):
        if request.path == "/api/show":
            await reply.whole(200, {"capabilities": capabilities})
        else:
            await handler(request, reply)

    prompt = [spectre.Message("user", ["What?", spectre.Image(data=b"x", media_type="image/png")])]
    refusal = pytest.raises(spectre.SpectreError, match='lacks the capability "vision"')
    async with serve(with_card) as server:
        lab = spectre.Provider("lab", api="ollama", base_url=server.url)
        async with spectre.open_runtime(providers=[lab]) as runtime:
            await runtime.instance().generate("No image", model="lab/m")
            with contextlib.nullcontext() if sees else refusal:
                await runtime.instance().generate(prompt, model="lab/m")
    paths = [request.path for request in server.requests]
    assert paths == ["/api/chat", "/api/show", *["/api/chat"] * sees]


def test_local_only_needs_a_loopback_address_in_digits():
    assert adapter("http://[::1]:1", local_only=True).endpoint.name == "p"
    for url in "http://localhost", "http://192.0.2.1", "http://127.0.0.1.example.com":
        with pytest.raises(spectre.SpectreError, match="loopback"):
            adapter(url, local_only=True)


@pytest.mark.parametrize(
    ("url", "model", "own"),
    [
        ("http://127.0.0.1", "word-cloud", True),
        ("http://gpu.example.com", "m:1b", True),
        ("http://127.0.0.1", "m:cloud", False),
        ("http://127.0.0.1", "m:1b-cloud", False),
        ("https://ollama.com", "m", False),
    ],
)
def test_only_cloud_models_are_not_self_hosted(url, model, own):
    assert (Capability.SELF_HOSTED in adapter(url).capabilities(model)) is own


@pytest.mark.parametrize(
    ("setting", "needed", "window"), [(None, 9, 4096), (999, 999, 999), (999, 4097, 8192)]
)
def test_window_grows_to_what_the_call_needs_and_nothing_is_cut(setting, needed, window):
    ollama = adapter(num_ctx=setting, truncate=True, shift=True)
    body = ollama.compile(ask(context_tokens=needed)).body
    assert (body["options"]["num_ctx"], body["truncate"], body["shift"]) == (window, False, False)


def showing(card, status=200):
    async def show(request, reply):
        await (
            reply.whole(status, card) if request.path == "/api/show" else handler(request, reply)
        )

    return show


async def counted(card, request, status=200):
    async with (
        serve(showing(card, status)) as server,
        contextlib.aclosing(adapter(server.url)) as ollama,
    ):
        count = await ollama.count_tokens(ollama.compile(request), Bounds())
    assert [(one.path, one.json) for one in server.requests] == [("/api/show", {"model": "m"})]
    return count


@pytest.mark.parametrize(
    ("status", "card"),
    [
        (200, {}),
        (200, []),
        (200, "<html>"),
        (200, {"capabilities": [], "model_info": None, "template": None}),
        (200, {"capabilities": "x", "model_info": [1], "system": 7, "messages": [1, {}]}),
        (200, {"capabilities": [{}], "model_info": INFO | {"llama.context_length": -1}}),
        (403, {"error": "forbidden"}),
        (404, "404 page not found"),
        (502, "Bad Gateway"),
    ],
)
async def test_count_is_a_token_a_byte_when_the_server_shows_nothing(status, card):
    count = await counted(card, ask("é", system="abc", reasoning_effort="low"), status)
    assert count == spectre.TokenCount(517, spectre.CountBasis.ESTIMATE)


@pytest.mark.parametrize(
    ("card", "system", "added"),
    [
        ({"template": "t" * 100, "system": "s" * 100}, None, 512),
        ({"template": "t" * 600 + "{{ .Prompt }}", "system": "é" * 400}, None, 1400),
        ({"template": "t" * 600, "system": "é" * 400}, "abc", 603),
        ({"messages": [{"role": "user", "content": "x" * 900}]}, None, 900),
    ],
)
async def test_count_has_the_window_and_what_the_model_adds(card, system, added):
    count = await counted(card | {"model_info": INFO}, ask("Hello", system=system))
    assert (count.tokens, count.basis, count.window) == (5 + added, "estimate", 8192)


@pytest.mark.parametrize(
    ("capabilities", "fields", "words"),
    [
        (["embedding"], {}, '"completion": choose a chat model'),
        (["completion"], {"reasoning_effort": "low"}, '"thinking": remove reasoning_effort'),
        (["completion"], {"input": "word " * 12_000}, "takes 8192"),
        (["completion"], {"reasoning_effort": "none"}, None),
        (["completion", "thinking"], {"reasoning_effort": "low"}, None),
    ],
)
async def test_job_that_the_model_rules_out_is_not_sent(capabilities, fields, words):
    fields = {"instructions": "Be brief.", "input": "Hello", **fields}
    job = spectre.Job(task="t", revision="1", model="lab/m", **fields)
    async with serve(showing({"capabilities": capabilities, "model_info": INFO})) as server:
        lab = spectre.Provider("lab", api="ollama", base_url=server.url)
        async with spectre.open_runtime(providers=[lab]) as runtime:
            if words is None:
                assert (await runtime.run_job(job)).result.text == "Hi"
                return
            with pytest.raises(spectre.SpectreError, match=words) as caught:
                await runtime.run_job(job)
    assert (caught.value.code, caught.value.dispatch) == ("request_rejected", "not_sent")
    assert "/api/chat" not in [request.path for request in server.requests]
