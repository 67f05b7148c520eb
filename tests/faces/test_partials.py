import asyncio
import json

import jiter
import pytest
import trio

import spectre
import spectre.aio
import spectre.sync
from tests.support.fake import DONE, HANG, MODEL, Fake, asks, collect, open_lab, raised, reset

PIECES = ['```json\n{"na', 'me": "Zo', "\\u00", 'eb", "tags', '": [', "1, ", "2]}", "\n```"]
GROWING = [
    {},
    {"name": "Zo"},
    {"name": "Zoë"},
    {"name": "Zoë", "tags": []},
    {"name": "Zoë", "tags": [1]},
    {"name": "Zoë", "tags": [1, 2]},
]
TERMS = {"model": MODEL, "output_schema": {"type": "object"}}


async def on_trio(provider):
    async with spectre.open_runtime(providers=[provider]) as runtime:
        return await collect((await runtime.instance().stream("hi", **TERMS)).partials())


async def on_asyncio(provider):
    async with spectre.aio.open_runtime(providers=[provider]) as runtime:
        return await collect((await runtime.instance().stream("hi", **TERMS)).partials())


def blocking(provider):
    with spectre.sync.open_runtime(providers=[provider]) as runtime:
        return list(runtime.instance().stream("hi", **TERMS).partials())


FACES = {
    "trio": lambda provider: trio.run(on_trio, provider),
    "asyncio": lambda provider: asyncio.run(on_asyncio(provider)),
    "sync": blocking,
}


@pytest.mark.parametrize("face", FACES)
def test_the_value_grows_on_every_face(face):
    assert FACES[face](Fake([*PIECES, DONE]).provider) == GROWING


@pytest.mark.parametrize("face", FACES)
@pytest.mark.parametrize(
    ("script", "code"),
    [(['{"a": 1', reset()], "provider_truncated"), (["[1]", DONE], "invalid_output")],
    ids=["cut", "wrong"],
)
def test_a_failed_run_raises_as_it_does_for_text(face, script, code):
    with pytest.raises(spectre.SpectreError) as caught:
        FACES[face](Fake(script).provider)
    assert caught.value.code == code


@pytest.mark.mock_clock
async def test_a_long_reply_is_parsed_a_bounded_number_of_times_over(monkeypatch):
    value, parsed, parse = {"rows": [{"n": n} for n in range(8_000)]}, [], jiter.from_json
    text = json.dumps(value)

    def counted(data, **options):
        parsed.append(len(data))
        return parse(data, **options)

    monkeypatch.setattr(jiter, "from_json", counted)
    async with open_lab([*(text[at : at + 40] for at in range(0, len(text), 40)), DONE]) as lab:
        values = await collect((await lab.stream(**TERMS)).partials())
    assert (values[-1], len(values) > 100) == (value, True)
    assert sum(parsed) < 20 * len(text)


@pytest.mark.mock_clock
async def test_each_step_of_a_turn_begins_its_own_value():
    def look() -> int:
        return 7

    scripts = ["Let me look.", asks("look")], ['{"a"', ": 7}", DONE]
    async with open_lab(*scripts, tools=[look]) as lab:
        assert await collect((await lab.stream(**TERMS, tools=[look])).partials()) == [{}, {"a": 7}]


@pytest.mark.mock_clock
async def test_the_last_value_is_the_results_whatever_a_reader_did_to_the_others():
    async with open_lab(['{"a": [1]}', DONE]) as lab:
        values = []
        async for value in (await lab.stream(**TERMS)).partials():
            values.append(json.dumps(value))
            value["a"].append(2)
    assert values[-1] == '{"a": [1]}'


@pytest.mark.mock_clock
async def test_stopping_early_cancels():
    async with open_lab(['{"a": "b', HANG]) as lab:
        async with await lab.stream(**TERMS) as stream:
            assert await anext(stream.partials()) == {"a": "b"}
        assert (await raised(lab.user.run(stream.run_id).result())).code == "cancelled"
