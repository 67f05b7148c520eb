"""Classes as `output_schema`, and answers as values of them."""

import dataclasses
import datetime
import enum
import json
import socket
import subprocess
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import attrs
import jsonschema
import msgspec
import pydantic
import pytest
from anthropic import transform_schema
from openai.lib._pydantic import _ensure_strict_json_schema

import spectre
from spectre._schemas import shapes, typed
from spectre._schemas.patterns import Deadline
from spectre.testing import ScriptedProvider
from tests.schemas import released_types
from tests.support.fake import DONE, MODEL, open_lab

pytestmark = pytest.mark.mock_clock


class Unit(enum.Enum):
    BOX = "box"
    BAG = "bag"


@dataclasses.dataclass
class Line:
    price: Decimal
    unit: Unit = Unit.BOX


class AsModel(pydantic.BaseModel):
    """An invoice."""

    day: datetime.date
    state: Literal["paid"]
    lines: list[Line]
    note: str | None = None


@dataclasses.dataclass
class AsDataclass:
    day: datetime.date
    state: Literal["paid"]
    lines: list[Line]
    note: str | None = None


@attrs.frozen
class AsAttrs:
    day: datetime.date
    state: Literal["paid"]
    lines: list[Line]
    note: str | None = None


class AsStruct(msgspec.Struct):
    day: datetime.date
    state: Literal["paid"]
    lines: Annotated[list[Line], msgspec.Meta(min_length=1)]
    note: str | None = None


class AsDict(TypedDict):
    day: datetime.date
    state: Literal["paid"]
    lines: list[Line]
    note: NotRequired[str | None]


KINDS = [AsModel, AsDataclass, AsAttrs, AsStruct, AsDict]
TEXT = """{"day": "2026-01-31", "state": "paid", "note": null,
    "lines": [{"price": "0.10", "unit": "bag"}]}"""
FIELDS = {
    "day": datetime.date(2026, 1, 31),
    "state": "paid",
    "lines": [Line(Decimal("0.10"), Unit.BAG)],
    "note": None,
}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_of_class_is_asked_for_checked_and_parsed(kind):
    async with open_lab([TEXT, DONE], [TEXT.replace("bag", "sack"), DONE]) as lab:
        assert (await lab.generate(output_schema=kind)).parse(kind) == kind(**FIELDS)
        assert (await lab.failure(output_schema=kind)).code == "invalid_output"
    assert lab.fake.calls[0].request.output_schema["required"][:1] == ["day"]


async def test_only_the_schema_is_stored_so_another_process_parses_with_its_own_type(tmp_path):
    async with open_lab([TEXT, DONE]) as lab:
        first = await lab.generate(output_schema=AsModel, run_id="r")
        schema = lab.fake.calls[0].request.output_schema
        again = await lab.generate(output_schema=schema, run_id="r")
    assert (first, again.parse(AsStruct), len(lab.fake.calls)) == (again, AsStruct(**FIELDS), 1)


async def test_a_job_with_a_type_is_paid_for_once_and_is_another_job_than_without():
    job = spectre.Job(task="t", model=MODEL, input="hi", reuse_for=60, output_schema=AsAttrs)
    async with open_lab([TEXT, DONE]) as lab:
        done = [
            await lab.runtime.run_job(one)
            for one in (job, job, attrs.evolve(job, output_schema=None))
        ]
    assert [one.reused for one in done] == [False, True, False]
    assert done[1].result.parse(AsAttrs) == AsAttrs(**FIELDS)
    assert hash(job) == hash(attrs.evolve(job))


@dataclasses.dataclass
class Wired:
    name: str
    line: socket.socket


@attrs.frozen
class Nested:
    others: "list[Nested]"
    wires: dict[str, list[Wired]]


class WithCallback(pydantic.BaseModel):
    link: pydantic.HttpUrl
    then: Callable[[], None]


@dataclasses.dataclass
class Unresolved:
    good: int
    bad: "Missing"  # noqa: F821


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Wired, 'the field "line" of Wired'),
        (Nested, 'the field "wires.line" of Nested'),
        (WithCallback, 'the field "then" of WithCallback'),
        (Unresolved, 'the field "bad" of Unresolved'),
        (socket.socket, "cannot describe socket"),
        (list[Line], "make it a field of a class"),
        (int, "make it a field of a class"),
        (Line(Decimal(1)), "a JSON Schema as a dict, or a class"),
        ("Line", "a JSON Schema as a dict, or a class"),
    ],
)
async def test_a_type_that_cannot_be_described_is_refused_before_anything_is_sent(kind, words):
    async with open_lab([TEXT, DONE]) as lab:
        error = await lab.failure(output_schema=kind)
        assert (lab.fake.calls, await lab.user.runs()) == ([], [])
    assert (error.code, words in error.message) == ("invalid_request", True), error.message
    with pytest.raises(spectre.SpectreError, match=words):
        spectre.Job(task="t", model=MODEL, input="hi", output_schema=kind)


class Strict(pydantic.BaseModel, strict=True):
    day: datetime.date

    @pydantic.field_validator("day")
    @classmethod
    def on_a_weekday(cls, day):
        if day.weekday() > 4:
            raise ValueError("we are closed at weekends")
        return day


async def test_parse_applies_the_types_own_rules_and_its_error_does_not_quote_the_answer():
    async with open_lab(['{"day": "2026-01-30"}', DONE], ['{"day": "2026-01-31"}', DONE]) as lab:
        friday, saturday = [await lab.generate(output_schema=Strict) for _ in range(2)]
    assert friday.parse(Strict).day.day == 30
    with pytest.raises(spectre.SpectreError, match=r"day: .*closed at weekends") as caught:
        saturday.parse(Strict)
    assert (caught.value.code, caught.value.partial_text) == ("invalid_output", saturday.text)
    assert "2026" not in caught.value.message


@pydantic.dataclasses.dataclass
class Order:
    count: int = pydantic.Field(gt=0, alias="n")

    @pydantic.field_validator("count")
    @classmethod
    def in_pairs(cls, count):
        if count % 2:
            raise ValueError("they come in pairs")
        return count


async def test_a_pydantic_dataclass_is_described_and_checked_by_pydantic():
    async with open_lab(['{"n": 2}', DONE], ['{"n": 3}', DONE]) as lab:
        even, odd = [await lab.generate(output_schema=Order) for _ in range(2)]
        schema = lab.fake.calls[0].request.output_schema
    assert (schema["required"], schema["properties"]["n"]["exclusiveMinimum"]) == (["n"], 0)
    assert even.parse(Order) == Order(n=2)
    with pytest.raises(spectre.SpectreError, match=r"n: .*come in pairs") as caught:
        odd.parse(Order)
    assert caught.value.code == "invalid_output"


async def test_an_assertion_in_a_class_refuses_the_value():
    @dataclasses.dataclass
    class Positive:
        n: int

        def __post_init__(self):
            assert self.n > 0, "too small"

    async with open_lab(['{"n": 0}', DONE]) as lab:
        result = await lab.generate(output_schema=Positive)
    with pytest.raises(spectre.SpectreError, match="too small") as caught:
        result.parse(Positive)
    assert caught.value.code == "invalid_output"


class Vague(msgspec.Struct, tag=True):
    at: str


class Exact(msgspec.Struct, tag=True):
    at: datetime.datetime


@dataclasses.dataclass
class Meeting:
    begins: Annotated[datetime.datetime | None, msgspec.Meta(description="When.")]
    breaks: dict[str, list[datetime.time]]
    slot: tuple[str, datetime.datetime]
    local: Annotated[datetime.datetime, msgspec.Meta(tz=False)]
    ends: Exact | Vague | None
    then: "Meeting | None"


def test_a_model_is_told_that_a_string_is_a_time():
    schema = spectre.Job(task="t", model=MODEL, input="hi", output_schema=Meeting).output_schema
    fields, text = schema["properties"], {"type": "string"}
    moment = text | {"format": "date-time"}
    assert fields["begins"]["anyOf"] == [moment, {"type": "null"}]
    assert fields["breaks"]["additionalProperties"]["items"] == text | {"format": "time"}
    assert fields["slot"]["prefixItems"] == [text, moment]
    assert fields["local"] == text  # That format demands an offset.
    ends = [schema["$defs"][name]["properties"]["at"] for name in ("Exact", "Vague")]
    assert ends == [moment, text]


async def test_what_the_schema_lets_through_as_a_number_is_parsed_exactly():
    @dataclasses.dataclass
    class Sum:
        count: int
        total: Decimal

    async with open_lab(['{"count": 2.0, "total": 0.1000000000000000001}', DONE]) as lab:
        assert (await lab.generate()).parse(Sum) == Sum(2, Decimal("0.1000000000000000001"))


def subschemas(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for one in (*inner, *schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from subschemas(one)


async def sent(kind, api, **settings):
    provider = spectre.Provider(
        "p", api=api, base_url="http://127.0.0.1:9", api_key="k", **settings
    )
    async with spectre.open_runtime(providers=[provider]) as runtime:
        return runtime.explain("hi", model="p/m", max_output_tokens=9, output_schema=kind).body


@pytest.mark.parametrize("kind", KINDS)
async def test_each_vendor_gets_a_schema_that_it_takes(kind):
    """OpenAI's and Anthropic's own SDKs find nothing to take out, and Gemini's rules are kept."""
    body = await sent(kind, "openai-chat", wire={"structured_output": "strict"})
    assert body["response_format"]["json_schema"]["strict"]
    openai = body["response_format"]["json_schema"]["schema"]
    copy = json.loads(json.dumps(openai))
    assert _ensure_strict_json_schema(copy, path=(), root=copy) == openai

    anthropic = (await sent(kind, "anthropic"))["output_config"]["format"]["schema"]
    for ours, theirs in zip(
        *map(subschemas, (anthropic, transform_schema(anthropic))), strict=True
    ):
        # The SDK leaves out a type that the values imply.
        assert ours.keys() - theirs.keys() <= ({"type"} if "enum" in ours else set())

    gemini = (await sent(kind, "gemini"))["generationConfig"]["responseJsonSchema"]
    for schema in (openai, anthropic, gemini):
        jsonschema.validate(json.loads(TEXT), schema)
        for part in subschemas(schema):
            assert part.keys() == {"$ref"} or (
                "$ref" not in part and part.keys() & {"type", "anyOf"}
            )
            assert "const" not in part


@pytest.mark.parametrize("kind", released_types.KINDS)
def test_a_class_keeps_the_schema_that_stored_digests_cover(kind):
    released = json.loads(Path(released_types.__file__).with_suffix(".json").read_text())
    assert shapes.output_schema(kind) == released[kind.__name__]


@pytest.mark.parametrize(("kind", "value"), released_types.PLAIN.items())
def test_pydantic_reads_a_plain_class_as_msgspec_does(kind, value):
    text = json.dumps(value)
    with Deadline(30).applied():
        assert typed.Shape.of(kind).read(text) == msgspec.json.decode(text, type=kind)


def test_validators_run_though_the_schema_cannot_show_them():
    value = {"name": "ada", "even": 2, "exact": 1, "inner": {"count": 1}}
    for kind in (released_types.Validated, released_types.Decorated):
        assert shapes.parsed(kind, json.dumps(value)).name == "Ada"


async def test_pydantics_rules_and_types_count_in_any_class():
    @attrs.frozen
    class Review:
        file: Path
        by: AsModel | Order
        order: Order | None = None
        stars: int = pydantic.Field(3, ge=1, le=5)

    @dataclasses.dataclass
    class Basket:
        order: Order

    text = '{"file": "a.txt", "by": {"n": 2}, "stars": 5}'
    async with open_lab([text, DONE], [text.replace("5", "11"), DONE]) as lab:
        result = await lab.generate(output_schema=Review)
        assert (await lab.failure(output_schema=Review)).code == "invalid_output"
    assert result.parse(Review) == Review(Path("a.txt"), Order(n=2), stars=5)
    assert shapes.output_schema(Basket)["$defs"]["Order"]["required"] == ["n"]


@pytest.mark.parametrize(
    ("rule", "wrong"), [("le", 6), ("lt", 5), ("ge", 4), ("gt", 5), ("multiple_of", 6)]
)
async def test_a_reply_that_breaks_a_bound_on_a_union_is_repaired(rule, wrong):
    hint = Annotated[int | float, pydantic.Field(**{rule: 5})]
    right = 0 if rule in ("le", "lt") else 10
    for kind in (
        dataclasses.make_dataclass("Answer", [("n", hint)]),
        pydantic.create_model("Answer", n=hint),
    ):
        provider = ScriptedProvider(json.dumps({"n": wrong}), json.dumps({"n": right}))
        async with spectre.open_runtime(providers=[provider]) as runtime:
            user = runtime.instance()
            result = await user.generate("How many?", model="test/m", output_schema=kind, repairs=1)
        assert result.parse(kind).n == right


def test_pydantic_is_not_imported_for_a_plain_class():
    program = """
import dataclasses, sys, spectre
kind = dataclasses.make_dataclass("A", [("a", int)])
spectre.Job(task="t", model="p/m", input="hi", output_schema=kind)
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
