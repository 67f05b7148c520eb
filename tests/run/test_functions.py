"""From a function's signature to what the model is told, and from its arguments to a call."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

import spectre
from spectre._request.functions import FunctionTool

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
    assert {*tool.parameters["$defs"]} == {"Box", "Size"}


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
