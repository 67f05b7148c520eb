"""What calls, jobs and providers are known by: digests, estimates, fingerprints and identities."""

import contextlib
import functools

import httpx
import trio

import spectre
from spectre import Chunk, File, Image, Markup, Message, Reasoning, Tool, ToolCall, ToolResult
from spectre.testing import ScriptedProvider, Stall
from spectre_adapters.anthropic import AnthropicAdapter
from spectre_adapters.gemini import GeminiAdapter
from spectre_adapters.local import LocalAdapter
from spectre_adapters.ollama import OllamaAdapter
from spectre_adapters.openai_chat import OpenAIChatAdapter
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from spectre_adapters.sglang import SGLangAdapter
from tests.store.kept.vendor import Vendor
from tests.support.cluster import open_cluster
from tests.support.fake import Fake

SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"enum": ["é", None]}}}
LOOKUP = Tool("lookup", "Look an order up.", SCHEMA)
PNG = Image(data=b"\x89PNG\x00\xff", media_type="image/png")
WAV = b"RIFF\x00\x00\x00\x00WAVEfmt " + bytes(12) + (16).to_bytes(4, "little") + bytes(8)
MARKUP = Markup(
    hidden=["plan", "think"], unwrap=["say"], comments=True, control_prefixes=["STATE:"]
)
_REORDERED = {"properties": dict(reversed(SCHEMA["properties"].items())), "type": "object"}
_CALL = ToolCall("call-1", "lookup", {"b": 1, "a": "é"})
_SIGNED = ToolCall("call-1", "lookup", {"b": 1.0}, signature="signed", source="lab/m")
_TRACE = Reasoning(text="Hmm", id="trace-1", signature="signed", encrypted="x", source="lab/m")


def _turn(said, *results):
    answers = [Message("tool", list(results))] if results else []
    return [Message("user", "hi"), Message("assistant", said), *answers, Message("user", "whole")]


def _showing(part):
    return [Message("user", ["What is this?", part])]


EVERY_PART = [
    Message("system", "Be brief"),
    Message("user", [PNG, File(url="https://files.invalid/a.pdf", name="a.pdf")]),
    *_turn([_TRACE, "Looking", _SIGNED], ToolResult("call-1", ["None", PNG], is_error=True)),
]
EVERY_OPTION = {
    "system": "Be kind",
    "max_output_tokens": 100,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 40,
    "seed": 7,
    "stop": ["END", "\n\n"],
    "tools": [LOOKUP],
    "tool_choice": "lookup",
    "output_schema": SCHEMA,
    "reasoning_effort": "low",
    "cache_prefix": True,
    "metadata": {"b": "1", "a": "2"},
    "json_set": {"b.c": [1, None], "a": {"d": True}},
}
_ENVELOPE = {"metadata_envelope": "metadata"}

_PROMPTS = {
    "text": "hi",
    "text as a dict": [{"role": "user", "content": "hi"}],
    "text that JSON escapes": 'é🐢 "\\/\x00\x1f\x7f\u2028\n<&>',
    "text that is not normalised": " e\u0301 ",
    "long text": "0123456789é" * 30_000,
    "two text parts": [Message("user", ["h", "i"])],
    "a developer message": [{"role": "developer", "content": "Be brief"}, Message("user", "hi")],
    "an image by bytes": _showing(PNG),
    "an image by data URL": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "What is this?"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORwD/"}},
            ],
        }
    ],
    "an image by URL": _showing(Image(url="https://files.invalid/a.png")),
    "a file by bytes": _showing(File(data=bytes(range(256)), media_type="application/pdf")),
    "a named file by URL": _showing(
        File(url="https://files.invalid/a.pdf", media_type="application/pdf", name="a.pdf")
    ),
    "a tool call and its result": _turn(_CALL, ToolResult("call-1", "Shipped")),
    "a tool call and its result as dicts": [
        {"role": "user", "content": "hi"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [
                {"id": "call-1", "function": {"name": "lookup", "arguments": '{"a":"é","b":1}'}}
            ],
        },
        {"role": "tool", "tool_call_id": "call-1", "content": "Shipped"},
        {"role": "user", "content": "whole"},
    ],
    "a call with no arguments": _turn(ToolCall("call-1", "now"), ToolResult("call-1", "")),
    "a signed call that failed": _turn(_SIGNED, ToolResult("call-1", ["No", PNG], is_error=True)),
    "bare reasoning": _turn([Reasoning(text="Hmm"), "Hello"]),
    "signed reasoning": _turn([_TRACE, "Hello"]),
    "every part": EVERY_PART,
}
_OPTIONS = {
    **{name: {name: value} for name, value in EVERY_OPTION.items() if name != "tool_choice"},
    "every option": EVERY_OPTION,
    **{f"temperature={value!r}": {"temperature": value} for value in (0, 0.0, 1, 1.0, 1e-7)},
    "seed=0": {"seed": 0},
    "an empty system": {"system": ""},
    "one stop": {"stop": "END"},
    "options at their defaults": {"stop": [], "tools": [], "cache_prefix": False, "seed": None},
    **{f"an empty {name}": {name: {}} for name in ("metadata", "json_set", "output_schema")},
    "odd numbers": {"json_set": {"a": [1e22, 1e16, -0.0, 2**63, 0.1 + 0.2]}},
    "keys beyond ASCII": {"json_set": {"a": {"🐢": 1, "\uff41": 2, "é": 3, "Z": 4, "a": [5]}}},
    "metadata in another order": {"metadata": {"a": "2", "b": "1"}},
    "output_schema in another order": {"output_schema": _REORDERED},
    "a bare tool": {"tools": [Tool("now")]},
    "a tool with empty parameters": {"tools": [Tool("now", "", {})]},
    "a tool as a dict, in another order": {
        "tools": [
            {
                "type": "function",
                "function": {
                    "parameters": _REORDERED,
                    "description": "Look an order up.",
                    "name": "lookup",
                },
            }
        ]
    },
    "two tools": {"tools": [LOOKUP, Tool("now")]},
    "two tools in another order": {"tools": [Tool("now"), LOOKUP]},
    # With the bare tool these are four lengths, so that rounding to tokens cannot hide a byte.
    **{f"a tool described in {n} bytes": {"tools": [Tool("now", "x" * n)]} for n in (1, 2, 3)},
    **{
        f"tool_choice={choice}": {"tools": [LOOKUP], "tool_choice": choice}
        for choice in ("auto", "none", "required", "lookup")
    },
    "no sanitizer": {"sanitizer": False},
    "the default Markup": {"sanitizer": Markup()},
    "a custom Markup": {"sanitizer": MARKUP},
    "a Markup that starts hidden": {"sanitizer": Markup(starts_hidden=True)},
    "an extension": {"extensions": "drop"},
    "an extension with options": {"extensions": {"drop": {"letter": "é"}}},
    "two extensions": {"extensions": ["drop", "also"]},
    "two extensions in another order": {"extensions": {"also": {}, "drop": {}}},
    "a guard": {"guard": "gate"},
    "guards with options": {"guard": {"gate": {"verdict": None, "slow": False}, "also": {}}},
    "a route": {"model": None, "route": "fallback"},
    "a profile": {"profile": "eu"},
    "the default profile by name": {"profile": "default"},
    "bounds, which are no part of it": {
        "budget": spectre.Budget(cost=100, attempts=2),
        "limits": spectre.Limits(max_duration=30),
        "retry": spectre.Retry(unknown=True),
        "include_reasoning": True,
    },
}


def _generate(prompt="hi", **options):
    return lambda runtime, user: user.generate(prompt, **{"model": "lab/m", **options})


async def _listen(runtime, user):
    pipe = runtime.audio_pipe(sample_rate=16_000)
    async with await user.listen(pipe, model="lab/ears", language="fr", hint="Ada"):
        await trio.sleep_forever()


_CALLS = {
    **{name: _generate(prompt) for name, prompt in _PROMPTS.items()},
    **{name: _generate(**options) for name, options in _OPTIONS.items()},
    "a Binding": lambda runtime, user: user.generate(
        "hi", model=runtime.bind("lab/m", profile="eu")
    ),
    "prepared": lambda runtime, user: user.generate(runtime.prepare("hi", model="lab/m")),
    "embed one": lambda _, user: user.embed("hi", model="lab/vectors"),
    "embed two": lambda _, user: user.embed(["hi", "é"], model="lab/vectors", dimensions=2),
    "transcribe bytes": lambda _, user: user.transcribe(WAV, model="lab/ears"),
    "transcribe a file": lambda _, user: user.transcribe(
        File(data=WAV, media_type="audio/wav", name="a.wav"),
        model="lab/ears",
        language="fr",
        hint="Ada",
    ),
    "listen": _listen,
}

_CONTEXT = [
    Chunk("b", "Stable é", stable=True),
    Chunk("c", "Too long to fit " * 9, priority=-1),
    Chunk("a", "Required", required=True),
]
_JOBS = {
    "plain": {},
    "another task": {"task": "résumé"},
    "a revision": {"revision": "2"},
    "instructions": {"instructions": "Be kind"},
    "context": {"instructions": "Be kind", "context": _CONTEXT},
    "context that is cut": {"context": _CONTEXT, "max_context_bytes": 40},
    "max_output_tokens": {"max_output_tokens": 100},
    "reasoning_effort": {"reasoning_effort": "low"},
    "a cached prefix": {"instructions": "Be kind", "cache_mode": "prefix"},
    "a profile, which is no part of it": {"profile": "eu"},
    "bounds, which are no part of it": {"reuse_for": 60, "max_cost": 100, "max_input_tokens": 99},
}

_PRESETS = (
    "anthropic ark deepseek gemini groq kimi llamacpp minimax mistral ollama openai openrouter "
    "sglang vllm"
)
_CLASSES = {
    "anthropic": AnthropicAdapter,
    "gemini": GeminiAdapter,
    "ollama": OllamaAdapter,
    "openai-chat": OpenAIChatAdapter,
    "openai-responses": OpenAIResponsesAdapter,
    "sglang": SGLangAdapter,
}
_URL = "https://lab.invalid/v1"


def _provider(name="lab", **settings):
    return spectre.Provider(name, api_key="k", **settings)


_PROVIDERS = {
    **{f"the preset {name}": _provider(name) for name in _PRESETS.split()},
    "the preset azure": _provider("azure", base_url="https://azure.invalid/openai/v1"),
    "a preset elsewhere": _provider("openai", base_url=_URL),
    "a preset with another api": _provider("openai", api="openai-responses", background=True),
    **{f"api={name}": _provider(api=name, base_url=_URL) for name in _CLASSES},
    **{f"api={api.__name__}": _provider(api=api, base_url=_URL) for api in _CLASSES.values()},
    **{
        f"base_url={url}": _provider(api="openai-chat", base_url=url)
        for url in (f"{_URL}/", f"{_URL}?api-version=1", "https://LAB.invalid:443/V1")
    },
    **{
        f"the wire setting {name}": _provider(api=api, base_url=_URL, wire={name: value})
        for api, name, value in [
            ("openai-chat", "extra_body", {"b": 1.0, "a": {"c": None}}),
            ("openai-chat", "upstream", "weights-2"),
            ("sglang", "deployment", "blue"),
        ]
    },
}
_SERVER_FACTS = {
    "/api/tags": {"models": [{"name": "m:latest", "digest": "0a1b2c"}]},
    "/api/show": {"capabilities": ["completion"]},
    "/server_info": {"version": "0.5.0", "served_model_name": "m", "random_seed": 7, "dtype": "a"},
    "/model_info": {"model_path": "/models/m", "is_generation": True, "weight_version": "2"},
    "/tokenize": {"count": 5},
    "/count_tokens": {"input_tokens": 5},
    "/input_tokens": {"input_tokens": 5},
    ":countTokens": {"totalTokens": 5},
}


async def _serve(request):
    """Answers what a job asks before it is admitted, and nothing else."""
    for ending, facts in _SERVER_FACTS.items():
        if request.url.path.endswith(ending):
            return httpx.Response(200, json=facts)
    return await trio.sleep_forever()


@contextlib.asynccontextmanager
async def _admitting(**options):
    """Gives a function that begins a call, and returns the given columns of its waiting Run."""

    async def admit(key, call, columns):
        calls.start_soon(call, runtime, runtime.instance(key))
        await trio.sleep(1)
        (row,) = cluster.query(
            f"""SELECT {columns} FROM runs JOIN attempts USING (uid)
            WHERE runs.instance = ? AND standing = 'reserved'""",
            key,
        )
        return row

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(_serve)) as client,
        open_cluster(Fake(), http_client=client, **options) as cluster,
        trio.open_nursery() as calls,
    ):
        runtime = (await cluster.worker()).runtime
        yield admit
        calls.cancel_scope.cancel()


def _job(**fields):
    job = spectre.Job(**{"task": "greet", "input": "hi", "model": "lab/m", **fields})
    return lambda runtime, user: runtime.run_job(job, key=user.key)


async def calls():
    """Each call's digest, and the input tokens that are reserved for it."""
    found = {}
    for name, call in _CALLS.items():
        async with _admitting(**Vendor(hangs=True).options(wire=_ENVELOPE)) as admit:
            digest, tokens = await admit("user", call, "digest, input_tokens")
        found[name] = {"digest": digest, "input_tokens": tokens}
    return found


async def jobs():
    """The id of each job's Run, which holds its fingerprint."""
    async with _admitting(**Vendor(hangs=True).options()) as admit:
        ask = functools.partial(admit, columns="runs.run_id")
        return {name: (await ask(name, _job(**fields)))[0] for name, fields in _JOBS.items()}


async def providers():
    """Each provider's identity, and the id of one job's Run on it."""
    found = {}
    scripted = ScriptedProvider(Stall())
    for name, provider in {**_PROVIDERS, "ScriptedProvider": scripted}.items():
        async with _admitting(providers=[provider]) as admit:
            job = _job(model=f"{provider.name}/m", max_output_tokens=100)
            identity, run_id = await admit("user", job, "provider, runs.run_id")
        found[name] = {"identity": identity, "job": run_id}
    return found


async def local():
    """The local engine's identities. An unread Stream sends nothing, so no model is loaded."""

    async def hold_a_stream(runtime, user):
        async with await user.stream("hi", model="local/org/m"):
            await trio.sleep_forever()

    found = {}
    for name, api in {"the preset local": None, "api=LocalAdapter": LocalAdapter}.items():
        async with _admitting(providers=[spectre.Provider("local", api=api)]) as admit:
            (found[name],) = await admit("user", hold_a_stream, "provider")
    return found
