"""A call through the client inside a tool is a child of the tool's Run."""

import contextlib
from decimal import Decimal

import openai
import pytest

import spectre
import spectre.sync
from spectre import Budget, ToolCall, Usage
from spectre._compat.transport import _at_once
from spectre.testing import ScriptedProvider
from tests.cli.test_ask import serving
from tests.compat.conftest import ASK, done, on_every_face
from tests.compat.test_answers import embedder

# A token costs a cent.
MODELS = [spectre.Model("m", prices=spectre.Prices(input="10000", output="10000"))]
USED = Usage(input_tokens=10, output_tokens=2)
HELP = [ToolCall("c1", "helper"), USED]

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


class Parent:
    """Makes a Run whose one tool does some `work` with a client that was made outside it."""

    def __init__(self, work):
        self._work = work

    @contextlib.asynccontextmanager
    async def on(self, opened, *providers):
        async def helper() -> str:
            try:
                return await self._work(self.bridge, self._client)
            except openai.APIError as error:
                return error.code

        def blocking() -> str:
            return _at_once(helper())

        async with opened() as probe:
            is_blocking = isinstance(probe.user, spectre.sync.Instance)
        self._tools = [spectre.tool(blocking if is_blocking else helper, name="helper")]
        async with opened(*providers, tools=self._tools) as self.bridge:
            self._client = self.bridge.client()
            yield self

    async def generate(self, **options):
        terms = {"model": "test/m", "run_id": "r", "max_output_tokens": 5, "tools": self._tools}
        return await done(self.bridge.user.generate("Hi", **terms, **options))

    async def children(self):
        run = self.bridge.user.run
        return [await done(run(id).status()) for id in (await done(run("r").status())).children]


def tool_result(result):
    return result.messages[1].content[0].content[0].text


@streamed_or_not
@on_every_face
async def test_a_completion_is_in_its_parents_usage_and_in_the_ledger_once(opened, stream):
    async def work(bridge, client):
        return await bridge.whole(client, stream=stream)

    provider = ScriptedProvider(HELP, ["inner", USED], ["outer", USED], "alone", models=MODELS)
    async with Parent(work).on(opened, provider) as parent:
        result = await parent.generate(labels={"tenant": "acme"})
        [child], user = await parent.children(), parent.bridge.user
        spent = (await done(user.spending())).spent
        outside = await done(parent._client.chat.completions.create(**ASK))
        assert (await done(user.run(outside.id).status())).parent is None
    assert (tool_result(result), child.parent, child.labels) == ("inner", "r", {"tenant": "acme"})
    assert result.usage.cost == spent.cost == 3 * child.usage.cost == Decimal("0.36")


@streamed_or_not
@on_every_face
async def test_a_completion_that_its_parent_cannot_afford_is_never_sent(opened, stream):
    async def work(bridge, client):
        long = [{"role": "user", "content": "word " * 1000}]
        return await bridge.whole(client, stream=stream, messages=long)

    provider = ScriptedProvider(HELP, ["outer", USED], models=MODELS)
    async with Parent(work).on(opened, provider) as parent:
        result = await parent.generate(budget=Budget(cost="3"))
    assert (tool_result(result), len(provider.requests)) == ("budget_exhausted", 2)
    assert result.usage.cost == Decimal("0.24")


@streamed_or_not
@on_every_face
async def test_equal_completions_are_children_of_their_own_unless_they_share_a_key(opened, stream):
    async def work(bridge, client):
        named = {"extra_headers": {"Idempotency-Key": "once"}}
        calls = ({}, {}, named, named)
        return "".join([await bridge.whole(client, stream=stream, **more) for more in calls])

    provider = ScriptedProvider(HELP, *([text, USED] for text in "abcd"), models=MODELS)
    async with Parent(work).on(opened, provider) as parent:
        result = await parent.generate()
        assert len(await parent.children()) == 3
    assert (tool_result(result), result.usage.cost) == ("abcc", Decimal("0.60"))


@on_every_face
async def test_embeddings_are_a_child_too(opened):
    async def work(_bridge, client):
        reply = await done(client.embeddings.create(model="lab/e", input="text"))
        return str(reply.usage.total_tokens)

    provider = ScriptedProvider(HELP, ["outer", USED], models=MODELS)
    with serving(embedder) as server:
        lab = spectre.Provider("lab", api="openai-chat", base_url=server.url)
        async with Parent(work).on(opened, provider, lab) as parent:
            result = await parent.generate()
            [child] = await parent.children()
    assert (tool_result(result), child.usage.input_tokens, result.usage.input_tokens) == (
        "5",
        5,
        25,
    )
