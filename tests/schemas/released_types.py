"""Classes whose schemas release 0.2.0 made rightly. `released_types.json` has those schemas.

A stored Run's digest covers its schema, so neither the classes nor that file may change.
"""

import dataclasses
import datetime
import enum
import uuid
from decimal import Decimal
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import annotated_types
import attrs
import msgspec
import pydantic
from msgspec import Meta

T = TypeVar("T")
Id = NewType("Id", int)


class Colour(enum.Enum):
    """A colour."""

    RED = "red"
    BLUE = "blue"


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclasses.dataclass
class Scalars:
    """One of each."""

    id: Id
    key: uuid.UUID
    at: datetime.datetime
    day: datetime.date
    clock: datetime.time
    span: datetime.timedelta
    price: Decimal
    data: bytes
    anything: Any
    mode: Literal["b", "a", 1] = "b"
    colour: Colour = Colour.RED
    note: Annotated[str | None, "a remark"] = None


@dataclasses.dataclass(frozen=True)
class Collections:
    pair: tuple[int, str]
    many: tuple[float, ...]
    unique: frozenset[int]
    by_number: dict[int, list[bool]]
    point: Point
    tags: list[str] = dataclasses.field(default_factory=list)


@attrs.define
class Bounded:
    code: Annotated[str, Meta(pattern="^(?=.*[0-9])[a-z0-9]+$", description="A code.")]
    share: Annotated[float, Meta(gt=0, le=1, multiple_of=0.25)]
    at: Annotated[datetime.datetime, Meta(tz=True)]
    _hidden: int = 3
    kept: str = attrs.field(default="a", converter=str.upper)
    more: list[int] = attrs.Factory(list)


class Cat(msgspec.Struct, tag=True, rename="camel", forbid_unknown_fields=True):
    lives_left: int = 9


class Dog(msgspec.Struct, tag=True):
    trick: str | msgspec.UnsetType = msgspec.UNSET


class Row(msgspec.Struct, array_like=True, tag="row"):
    cell: int


class Pets(msgspec.Struct):
    pets: list[Cat | Dog]
    row: Row


class Partly(TypedDict, total=False):
    a: int


class Keyed(Partly):
    b: Colour
    c: NotRequired[list[Partly]]


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Trees(Page[Tree]):
    last: bool = False


class Model(pydantic.BaseModel):
    """A model."""

    link: pydantic.HttpUrl
    stars: int = pydantic.Field(3, ge=1, alias="n")
    tree: Tree | None = None
    kind: Literal["one"] = "one"


@dataclasses.dataclass
class HoldsModel:
    model: Model


@pydantic.dataclasses.dataclass
class Checked:
    count: int = pydantic.Field(gt=0)


@pydantic.dataclasses.dataclass
class Unchecked:
    count: int


@dataclasses.dataclass
class Validated:
    """Its rules are none that a schema can say."""

    name: Annotated[str, pydantic.AfterValidator(lambda name: name.title())]
    even: Annotated[int, annotated_types.Predicate(lambda n: n % 2 == 0)]
    exact: pydantic.StrictInt
    inner: Unchecked


@dataclasses.dataclass
class Decorated:
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def titled(cls, name):
        return name.title()


PLAIN = {
    Scalars: {
        "id": 1,
        "key": "123e4567-e89b-12d3-a456-426614174000",
        "at": "2027-01-05T10:00:00",
        "day": "2027-01-05",
        "clock": "10:00:00Z",
        "span": "PT90S",
        "price": "0.10",
        "data": "+/8=",
        "anything": [1, {}],
        "mode": 1,
    },
    Collections: {
        "pair": [1, "a"],
        "many": [0.5],
        "unique": [1, 2],
        "by_number": {"1": [True]},
        "point": [1],
    },
    Bounded: {"code": "a1", "share": 0.75, "at": "2027-01-05T10:00:00Z", "_hidden": 4, "kept": "b"},
    Pets: {"pets": [{"type": "Cat", "livesLeft": 2}, {"type": "Dog"}], "row": ["row", 1]},
    Keyed: {"b": "red", "c": [{}]},
    Tree: {"children": [{"children": []}]},
    Page[Colour]: {"items": ["blue"]},
    Trees: {"items": [{"children": []}]},
}
"""With a value of each, for those that msgspec can read alone."""

KINDS = [*PLAIN, Model, HoldsModel, Checked, Validated, Decorated, dict[str, int]]
