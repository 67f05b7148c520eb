"""From a function's signature to what the model is told, and from its arguments to a call."""

import dataclasses
import enum
import functools
import inspect
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NamedTuple, NewType, TypedDict

import annotated_types
import attrs
import msgspec
import pydantic
import pytest
from pydantic import Field

import spectre
from spectre._request.functions import FunctionTool
from spectre._schemas import shapes
from spectre._schemas.patterns import Deadline, OutOfTime

NOON = "2027-01-05T12:00:00"
CONTEXT = spectre.ToolContext(key="k", run_id="r", idempotency_key="i")


class Size(enum.Enum):
    SMALL = "s"


@dataclasses.dataclass
class Box:
    size: Size


class Address(pydantic.BaseModel):
    floor: int
    size: Size = Size.SMALL


def ship(
    order: Annotated[int, msgspec.Meta(description="Its number.")],
    /,
    box: "Box",
    context: spectre.ToolContext,
    to: Address | None = None,
    *,
    speed: Literal["slow", "fast"] = "slow",
):
    """Ship an order."""
    return order, box, context, to, speed


def test_the_schema_comes_from_the_signature_and_the_description_from_the_docstring():
    tool = FunctionTool(ship).definition
    fields = tool.parameters["properties"]
    assert (tool.name, tool.description) == ("ship", "Ship an order.")
    assert ([*fields], tool.parameters["required"]) == (
        ["order", "box", "to", "speed"],
        ["order", "box"],
    )
    assert (fields["order"]["description"], fields["speed"]["default"]) == ("Its number.", "slow")
    assert {*tool.parameters["$defs"]} == {"Address", "Box", "Size"}


def test_arguments_arrive_as_their_types():
    given = {"order": 1, "box": {"size": "s"}, "to": {"floor": 2}}
    called = FunctionTool(ship).call(given, CONTEXT)
    assert called == (1, Box(Size.SMALL), CONTEXT, Address(floor=2), "slow")
    with pytest.raises(spectre.ToolError, match="floor"):
        FunctionTool(ship).call({**given, "to": {}}, CONTEXT)


def test_methods_partials_and_decorated_functions_are_tools_and_can_still_be_called():
    class Shop:
        @spectre.tool(idempotent=True)
        def stock(self, shelf: int, item: str) -> str:
            return f"{shelf} {item}"

    tool = FunctionTool(functools.partial(Shop().stock, shelf=3))
    assert (tool.name, tool.idempotent) == ("stock", True)
    assert [*tool.definition.parameters["properties"]] == ["item"]
    assert tool.call({"item": "tea"}, CONTEXT) == Shop().stock(3, "tea")


def untyped(order): ...
def opaque(then: Callable[[], int]): ...
def loose(*orders: int): ...
def unknown(order: "Missing"): ...  # noqa: F821
def streams(order: int):
    yield order


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (untyped, '"order"'),
        (opaque, '"then"'),
        (loose, "*orders"),
        (unknown, '"order"'),
        (streams, "generator"),
        (lambda: None, "name"),
        (spectre.Tool("theirs"), "function"),
    ],
)
async def test_what_cannot_be_described_is_refused_when_it_is_registered(function, named):
    with pytest.raises(spectre.SpectreError) as caught:
        async with spectre.open_runtime(tools=[function]):
            pass
    assert (caught.value.code, named in caught.value.message) == ("invalid_request", True)


def test_no_way_of_wrapping_a_tool_drops_its_need_for_approval():
    @spectre.tool(approval=True)
    def refund(order: int) -> None: ...

    class Refunder:
        @spectre.tool(approval=True)
        def __call__(self, order: int) -> None: ...

    wrapped = [spectre.tool(refund, name="pay_back"), functools.partial(refund), Refunder()]
    wrapped += [functools.cache(refund), spectre.tool(Refunder(), timeout=5)]
    assert [FunctionTool(function).approval for function in wrapped] == [True] * 5
    assert not FunctionTool(spectre.tool(refund, approval=False)).approval


def checked(function, **given):
    """The typed arguments, or else what the model is told."""
    try:
        with Deadline(30).applied():
            return FunctionTool(function).check(given)
    except spectre.ToolError as error:
        return str(error)


def taking(hint, default=inspect.Parameter.empty):
    def tool(it): ...

    tool.__annotations__ = {"it": hint}
    tool.__defaults__ = None if default is inspect.Parameter.empty else (default,)
    return tool


def in_each_kind_of_class(hint):
    fields = {"it": hint}
    yield dataclasses.make_dataclass("Plain", [*fields.items()])
    yield attrs.define(type("Attrs", (), {"__annotations__": fields}))
    yield msgspec.defstruct("Struct", [*fields.items()])
    yield TypedDict("Keys", fields)
    yield NamedTuple("Row", [*fields.items()])


def odd(number):
    assert number % 2, "it must be odd"
    return number


RULES = [
    (Annotated[int, Field(gt=0, le=100)], 100, 5000),
    (Annotated[int | None, Field(le=100)], None, 101),
    (list[Annotated[str, Field(max_length=2)]], ["ab"], ["abc"]),
    (pydantic.PositiveInt, 1, 0),
    (Annotated[str, pydantic.StringConstraints(pattern="^[a-z]+$")], "ab", "ab\n"),
    (Annotated[str, Field(pattern=re.compile("^[a-z]+$", re.IGNORECASE))], "Ab", "1"),
    (Annotated[int, pydantic.AfterValidator(odd)], 1, 2),
    (Annotated[int, annotated_types.Interval(ge=1, lt=3)], 2, 3),
    (Annotated[str, annotated_types.Predicate(str.islower)], "a", "A"),
    (Annotated[datetime, annotated_types.Timezone(UTC)], f"{NOON}Z", f"{NOON}+01:00"),
    (Annotated[datetime, msgspec.Meta(tz=False)], NOON, f"{NOON}Z"),
    (Annotated[int, msgspec.Meta(le=3), Field(ge=3)], 3, 4),
    (Annotated[str, msgspec.Meta(pattern=r"^(?=.*\d)\w+$")], "a1", "ab"),
    (Annotated[float, msgspec.Meta(multiple_of=0.01)], 19.99, 19.995),
    (Annotated[float, Field(multiple_of=0.01)], 19.99, 19.995),
    (Annotated[float, Field(multiple_of=0.01)], 123456789.99, 0.001),
    (NewType("Small", Annotated[int, msgspec.Meta(le=3)]), 3, 4),
    (pydantic.HttpUrl, "https://x.example/Köln", "x.example"),
]


@pytest.mark.parametrize(("hint", "good", "bad"), RULES, ids=range(len(RULES)))
def test_a_rule_holds_on_a_parameter_and_in_every_kind_of_class(hint, good, bad):
    assert [type(checked(taking(hint), it=value)) for value in (good, bad)] == [dict, str]
    for kind in in_each_kind_of_class(hint):
        outcomes = [type(checked(taking(kind), it={"it": value})) for value in (good, bad)]
        assert outcomes == [dict, str], kind
        if not issubclass(kind, tuple):
            shapes.output_schema(kind)
            shapes.parsed(kind, json.dumps({"it": good}))
            with pytest.raises(msgspec.ValidationError):
                shapes.parsed(kind, json.dumps({"it": bad}))


def test_what_only_the_schema_says_is_checked_too():
    mail = taking(Annotated[str, Field(json_schema_extra={"format": "email"})])
    assert checked(mail, it="a@x.example") == {"it": "a@x.example"}
    assert "'email'" in checked(mail, it="Ada")


def test_a_field_as_a_default_gives_the_rules_the_default_and_the_name():
    def find(
        most: int = Field(10, le=50, description="How many."),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        start: int = Field(alias="from"),
    ):
        return most, tags, start

    schema = FunctionTool(find).definition.parameters
    most = {"type": "integer", "default": 10, "maximum": 50, "description": "How many."}
    assert (schema["required"], schema["properties"]["most"]) == (["from"], most)
    assert FunctionTool(find).call({"from": 1, "most": None}, CONTEXT) == (10, [], 1)
    assert "most" in checked(find, **{"from": 1, "most": 51})


class Card(pydantic.BaseModel):
    way: Literal["card"] = "card"
    digits: int


@dataclasses.dataclass
class Transfer:
    bank: Final[str]
    way: Literal["transfer"] = "transfer"


@dataclasses.dataclass
class Scaled:
    size: int
    factor: dataclasses.InitVar[int]

    def __post_init__(self, factor):
        self.size *= factor


Payment = Annotated[Card | Transfer, Field(discriminator="way")]
Lowered = Annotated[Literal["red"], pydantic.BeforeValidator(str.lower)]


@pytest.mark.parametrize(
    ("hint", "written", "meant"),
    [
        (Path, "a/b.txt", Path("a/b.txt")),
        (bytes, "+/8=", b"\xfb\xff"),
        (Card | Transfer, {"bank": "North"}, Transfer("North")),
        (Payment, {"way": "card", "digits": "7"}, Card(digits=7)),
        (Scaled, {"size": 2, "factor": 3}, Scaled(6, 1)),
        (Lowered, "RED", "red"),
        (int, "20", 20),
        (int, 20.0, 20),
        (int, "20.0", 20),
        (pydantic.StrictInt, "20", 20),
        (float, "1.5", 1.5),
        (bool, "False", False),
        (Literal[1, 2], "2", 2),
        (int | Literal["all"], "20", 20),
        (int | None, "null", None),
        (list[int], '["1", 2]', [1, 2]),
        (tuple[str, int], ["1", "2"], ("1", 2)),
        (dict[str, list[int]], {"a": "[1]"}, {"a": [1]}),
        (Address, '{"floor": 1, "size": null}', Address(floor=1)),
        # Each of these is valid as it stands.
        (str, "20", "20"),
        (str | None, "null", "null"),
        (int | str, "20", "20"),
        (list[str] | str, '["a"]', '["a"]'),
        (Any, "[1]", "[1]"),
    ],
)
def test_an_argument_arrives_as_it_was_meant(hint, written, meant):
    (value,) = checked(taking(hint), it=written).values()
    assert (type(value), value) == (type(meant), meant)


@pytest.mark.parametrize(
    ("hint", "written"),
    [(int, 20.5), (int, True), (int, "twenty"), (int, None), (float, "NaN"), (list[str], "a")],
)
def test_an_argument_in_doubt_is_refused(hint, written):
    assert checked(taking(hint), it=written).startswith("The arguments are wrong.")


def test_null_means_the_default_only_where_it_is_no_value_itself():
    assert checked(taking(int, 10), it=None) == {}
    assert checked(taking(int | None, 10), it=None) == {"it": None}


def test_a_rule_that_pydantic_would_ignore_is_refused():
    @dataclasses.dataclass
    class Inner:
        n: Annotated[int, msgspec.Meta(le=3)]

    outer = pydantic.create_model("Outer", inner=(list[Inner], ...))
    with pytest.raises(spectre.SpectreError, match=r'"it".*msgspec\.Meta in Outer'):
        FunctionTool(taking(outer))
    with pytest.raises(spectre.SpectreError, match=r"msgspec\.Meta in Outer"):
        shapes.output_schema(outer)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        (int, {"max_length": 3}),
        (str, {"le": 100}),
        (list[int], {"gt": 0}),
        (list[str], {"pattern": "^a"}),
        (Path, {"pattern": "^a"}),
    ],
)
def test_a_rule_that_its_type_cannot_have_is_refused(kind, rule):
    hint, words = Annotated[kind, Field(**rule)], f"the rule {next(iter(rule))} does not apply"
    for function in (taking(hint), taking(kind, Field(**rule))):
        with pytest.raises(spectre.SpectreError, match=f'"it".*{words}'):
            FunctionTool(function)
    with pytest.raises(spectre.SpectreError, match=f'"it".*{words}'):
        shapes.output_schema(dataclasses.make_dataclass("Answer", [("it", hint)]))


def test_a_rule_after_a_validator_is_about_what_the_validator_returns():
    function = taking(Annotated[str, pydantic.AfterValidator(lambda it: int(it)), Field(le=5)])
    assert checked(function, it="5") == {"it": 5}
    assert checked(function, it="6").startswith("The arguments are wrong.")


SLOW = "^(a|aa)+$"


class Backtracks(pydantic.BaseModel, regex_engine="python-re"):
    it: str = Field(pattern=SLOW)


class Compiled(pydantic.BaseModel):
    it: Annotated[str, pydantic.AfterValidator(str.strip), Field(pattern=re.compile(SLOW))]


@pytest.mark.parametrize(
    "kind",
    [Backtracks, Compiled, *in_each_kind_of_class(Annotated[str, msgspec.Meta(pattern=SLOW)])],
)
def test_no_types_own_pattern_is_matched_without_a_time_limit(kind, monkeypatch):
    bait = {"it": "a" * 90 + "!"}
    assert type(checked(taking(kind), it={"it": "aaa"})) is dict
    tool = FunctionTool(taking(kind))
    with pytest.raises(OutOfTime), Deadline(0.02).applied():
        tool.check({"it": bait})
    monkeypatch.setattr(shapes, "_SECONDS_TO_MATCH", 0.02)
    with pytest.raises(msgspec.ValidationError, match="could not be matched"):
        shapes.parsed(kind, json.dumps(bait))


class Left(pydantic.BaseModel, strict=True):
    next: "Left | Right | datetime"


class Right(pydantic.BaseModel):
    next: "Left | Right | datetime"


def test_a_union_that_holds_itself_stops_at_the_deadline():
    Left.model_rebuild()
    tool, deep = FunctionTool(taking(Left)), f"{NOON}Z"
    assert type(checked(taking(Left), it={"next": deep})) is dict
    for _ in range(60):
        deep = {"next": deep}
    with pytest.raises(OutOfTime), Deadline(0.2).applied():
        tool.check({"it": deep})


def tide(key: str, harbour: str):
    """The next high tide.

    Args:
        key: The secret.
        harbour: Where.
    """
    return key, harbour


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@functools.wraps(tide)
def tide_with_key(harbour):
    return tide("secret", harbour)


class Tides:
    def at(self, key: str, harbour: str):
        """The next high tide."""
        return key, harbour

    __call__ = at
    keyed = functools.partialmethod(at, key="secret")


BY_NAME, BY_PLACE = functools.partial(tide, key="secret"), functools.partial(tide, "secret")


@pytest.mark.parametrize(
    "function",
    [
        BY_NAME,
        BY_PLACE,
        logged(logged(BY_NAME)),
        functools.cache(BY_NAME),
        functools.partial(spectre.tool(BY_NAME, timeout=1)),
        functools.partial(logged(tide), key="secret"),
        functools.update_wrapper(functools.partial(tide, key="secret"), tide),
        functools.update_wrapper(functools.partial(tide, "secret"), tide),
        functools.partial(Tides(), key="secret"),
        Tides().keyed,
        tide_with_key,
    ],
    ids=range(11),
)
def test_a_bound_argument_is_hidden_and_the_docstring_kept_under_any_wrapping(function):
    function = spectre.tool(function, name="tide")
    tool = FunctionTool(function)
    assert tool.definition.description == "The next high tide."
    assert [*tool.definition.parameters["properties"]] == ["harbour"]
    assert tool.call({"harbour": "Hull"}, CONTEXT) == ("secret", "Hull")
    assert "key" in checked(function, harbour="Hull", key="mine")


def test_a_callable_object_with_no_other_docstring_has_that_of_its_class():
    class Bus:
        """The next bus."""

        def __call__(self, stop: str): ...

    @dataclasses.dataclass
    class Tram:
        key: str = "secret"

        def __call__(self, stop: str): ...

    tools = [FunctionTool(spectre.tool(one, timeout=1)) for one in (Bus(), Tram())]
    assert [tool.definition.description for tool in tools] == ["The next bus.", ""]


@pytest.mark.parametrize(
    ("entries", "rest"),
    [
        ("Args:\n    a (int): The first,\n        of two.\n    b: Lost.\n", "Note:\n    Once."),
        (
            "Parameters\n---\na : int\n    The first,\n    of two.\nb\n    Lost.\n",
            "Notes\n---\nOnce.",
        ),
        (
            ":param int a: The first,\n    of two.\n:type a: int\n:param b: Lost.\n",
            ":returns: One.",
        ),
    ],
    ids=["Google", "NumPy", "Sphinx"],
)
def test_a_docstrings_entries_move_to_their_parameters(entries, rest):
    def add(a: int, b: Annotated[int, Field(description="Its own.")]): ...

    add.__doc__ = f"Add.\n\n{entries}\n{rest}"
    tool = FunctionTool(add).definition
    said = [field["description"] for field in tool.parameters["properties"].values()]
    assert (tool.description, said) == (f"Add.\n\n{rest}", ["The first, of two.", "Its own."])
