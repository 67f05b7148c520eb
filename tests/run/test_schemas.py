"""No schema and no reply can hold the event loop, and the release's schemas still work."""

import json
import socket

import pytest
import trio

import spectre
from tests.support.fake import DONE, open_lab, raised, usage

pytestmark = pytest.mark.filterwarnings("ignore:The metaschema specified")

WORDS = {"type": "string", "pattern": r"^(\w+\s?)*$"}
TREE = {"type": "array", "items": {"$ref": "#"}}
EITHER = {"anyOf": [TREE, {**TREE, "minItems": 1}]}


def nested(depth, value=1, wrap=lambda inner: [inner]):
    for _ in range(depth):
        value = wrap(value)
    return value


async def outcome(schema, value, **options):
    async with open_lab([json.dumps(value), usage(3, 1), DONE]) as lab:
        try:
            await lab.generate(output_schema=schema, **options)
        except spectre.SpectreError as error:
            return error
    return None


@pytest.mark.mock_clock
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (WORDS, "Café au lait", "A short history of the printing press in early modern Europe!"),
        ({"uniqueItems": True}, [{"n": n} for n in range(400)], [{"n": 1}, {"n": 1.0}]),
        ({"pattern": r"^\<[a-z]+\>$"}, "<b>", "b"),
        (TREE, nested(50, []), nested(50)),
        (EITHER, nested(40, []), nested(5)),
        ({"$defs": {"N": {"type": "integer"}}, "items": {"$ref": "#/$defs/N"}}, [1], ["1"]),
        ({"pattern": r"^(?=.*\d)\w+$"}, "a1", "ab"),
        ({"pattern": r"^(?P<x>a){,2}(?P=x)\Z"}, "aa", "ab"),
        ({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2}, 4, 3),
        ({"$schema": "https://example.invalid/own", "type": "string"}, "a", 1),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "format": "email",
                "maxLength": 1,
            },
            "a",
            "ab",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_replies_are_judged_as_the_release_judged_them(schema, good, bad):
    assert await outcome(schema, good) is None
    error = await outcome(schema, bad)
    assert (error.code, error.usage.total_tokens) == ("invalid_output", 4)


@pytest.mark.mock_clock
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"$schema": [1]},
        {"pattern": "a{99999999999999}"},
        {"pattern": "("},
        {"properties": {"a": {"$ref": "#/$defs/missing"}}},
        {"$ref": "#"},
        {"const": {1, 2}},
        nested(2000, {}, lambda inner: {"items": inner}),
    ],
    ids=range(8),
)
async def test_a_bad_schema_is_refused_before_anything_is_sent(schema):
    async with open_lab([DONE]) as lab:
        assert (await lab.failure(output_schema=schema)).code == "invalid_request"
        assert (lab.fake.calls, await lab.user.runs()) == ([], [])


async def test_no_reference_is_ever_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        assert (await outcome({"$ref": url}, 1)).code == "invalid_request"
        assert await outcome({"$schema": url}, 1) is None
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("schema", "value"),
    [(EITHER, nested(60)), ({"pattern": "^(a|aa)+$"}, "a" * 90 + "!")],
    ids=["recursive", "backtracking"],
)
async def test_a_check_that_would_never_end_fails_its_run_while_others_go_on(schema, value):
    async with open_lab([json.dumps(value), DONE], ["fine", DONE]) as lab:
        run = await lab.start(output_schema=schema, limits=spectre.Limits(commit_timeout=2))
        async with run.follow() as events:
            while (await anext(events)).kind != "inference_completed":
                pass
        assert (await lab.generate()).text == "fine"
        assert (await run.status()).state == "running"
        assert (await raised(run.result())).code == "commit_timeout"


async def test_a_large_prompt_is_hashed_and_compiled_off_the_event_loop():
    async with open_lab([DONE]) as lab:
        adapter, on_loop = lab.fake.provider.api, []
        compile_ = adapter.compile

        def spy(self, request):
            on_loop.append(trio.lowlevel.in_trio_task())
            return compile_(self, request)

        adapter.compile = spy
        await lab.generate("small")
        budget = spectre.Budget(output_tokens=5)
        await lab.generate([{"role": "user", "content": "a"}] * 5000, budget=budget)
    assert on_loop == [True, False, False]
