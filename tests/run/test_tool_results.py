"""Whatever a tool returns reaches the model if it can, and never harms the calls beside it."""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import fractions
import itertools
import sqlite3
import types
from pathlib import PurePosixPath

import numpy
import pydantic
import pytest

import spectre
import spectre.sync
from spectre._run import any_json, tool_results
from spectre.testing import ScriptedProvider

CALL = spectre.ToolCall("1", "odd")


class Lazy:
    """Like Django's lazy text, it has a string's methods, and is no string."""

    def __str__(self):
        return "Hello"

    def __iter__(self):
        return iter(str(self))


class Safe(str):
    def __str__(self):
        return self


class Frame:
    def to_dict(self):
        return {"mean": {0: numpy.float64(1.5)}}


@dataclasses.dataclass
class Report:
    path: PurePosixPath


class Holds(pydantic.BaseModel, arbitrary_types_allowed=True):
    mean: numpy.int64


def cyclic():
    value = {"a": 1}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (
            [numpy.float64(1.5), numpy.int32(2), numpy.bool_(True), numpy.str_("a")],
            '[1.5,2,true,"a"]',
        ),
        (numpy.arange(4).reshape(2, 2), "[[0,1],[2,3]]"),
        ([numpy.datetime64("2027-01-05", "ns")], '["2027-01-05T00:00:00.000000000"]'),
        (numpy.longdouble(0.5), "0.5"),
        (Frame(), '{"mean":{"0":1.5}}'),
        (Lazy(), "Hello"),
        ({Lazy(): [Lazy(), Safe("b")]}, '{"Hello":["Hello","b"]}'),
        (Safe("<b>"), "<b>"),
        (Report(PurePosixPath("a/b")), '{"path":"a/b"}'),
        (Holds(mean=numpy.int64(2)), '{"mean":2}'),
        (datetime.date(2027, 1, 5), '"2027-01-05"'),
        ({(1, 2): decimal.Decimal("0.10"), None: b"a"}, '{"[1,2]":"0.10","null":"YQ=="}'),
        ([range(2), collections.deque([1]), {"a": 1}.keys()], '[[0,1],[1],["a"]]'),
        (types.MappingProxyType({"a": types.SimpleNamespace(b=1)}), '{"a":{"b":1}}'),
        ([fractions.Fraction(1, 2), 1j], '[0.5,"1j"]'),
        ({"name": "a\udc80", "lock": object()}, '{"name":"a\ufffd","lock":"<object>"}'),
        (cyclic(), '{"a":1,"self":"..."}'),
    ],
    ids=itertools.count(),
)
async def test_a_value_with_any_sensible_form_arrives(value, text):
    assert await tool_results.returned(CALL, value, 1000) == spectre.ToolResult("1", text)


async def test_a_value_with_no_end_is_cut():
    (part,) = (await tool_results.returned(CALL, itertools.count(), 20)).content
    assert part.text == "[0,1,2,3,4,5,6,7,8,9\n[The rest of this result was too large to pass on.]"


def results_beside_a_payment(odd, store):
    def pay() -> str:
        return "Paid."

    provider = ScriptedProvider([CALL, spectre.ToolCall("2", "pay")], "Done.")
    tools = [spectre.tool(odd, name="odd"), pay]
    with spectre.sync.open_runtime(providers=[provider], tools=tools, store=store) as runtime:
        result = runtime.instance().generate("Go.", model="test/m", tools=tools)
    first, second = result.messages[1].content
    assert (result.text, second) == ("Done.", spectre.ToolResult("2", "Paid."))
    return first


def test_a_lazy_value_is_read_in_the_tools_own_thread(tmp_path):
    def rows():
        database = sqlite3.connect(":memory:")
        yield from database.execute("SELECT 1, 'a'")
        database.close()

    def odd():
        lazy = rows()
        return itertools.chain([next(lazy)], lazy)

    assert results_beside_a_payment(odd, tmp_path / "s.db").content == (spectre.Text('[[1,"a"]]'),)


class Exits:
    def __str__(self):
        raise SystemExit


class Unreadable(list):
    def __iter__(self):
        raise GeneratorExit


class Octets(bytes): ...


async def unawaited(): ...


@pytest.mark.parametrize(
    ("make", "is_error"),
    [
        (object, True),
        (Exits, True),
        (Unreadable, True),
        (unawaited, True),
        (lambda: 10**5000, True),
        (lambda: spectre.Image(data=Octets(b"a"), media_type="image/png"), False),
        (lambda: [spectre.Text("\ud800"), spectre.ToolCall("a", "b")], False),
    ],
    ids=itertools.count(),
)
def test_no_value_spoils_the_record_of_the_call_beside_it(make, is_error, tmp_path):
    assert results_beside_a_payment(lambda: make(), tmp_path / "s.db").is_error is is_error


def test_a_database_row_keeps_the_names_of_its_columns():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("SELECT 1 AS id, 'Oslo' AS city").fetchall()
    assert any_json.text_of(rows, 1000) == '[{"id":1,"city":"Oslo"}]'
