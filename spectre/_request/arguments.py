"""A tool's arguments: the schema that the model is told of, and how a call is held to it."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from spectre._errors.error import SpectreError
from spectre._request import signatures
from spectre._request.tool_context import ToolContext, ToolError
from spectre._schemas import records, shapes, slips
from spectre._schemas.patterns import Deadline

if TYPE_CHECKING:
    from spectre._schemas.typed import Shape

_SECONDS_TO_READ_AGAIN = 60


def invalid_tool(name: str, problem: str) -> SpectreError:
    return SpectreError("invalid_request", f'tool "{name}" {problem}')


def hold_to_schema(given: Mapping[str, Any], schema: dict[str, Any]) -> None:
    """Raises `ToolError`. It can take long, so call it through `structured.bounded`."""
    from spectre._schemas import validator

    if (fault := validator.fault_in(msgspec.json.encode(given).decode(), schema)) is not None:
        raise ToolError(f"The arguments are wrong. {fault.details}")


def check_schema(name: str, schema: dict[str, Any]) -> None:
    from spectre._schemas import validator

    try:
        problem = validator.schema_problem(msgspec.json.decode(msgspec.json.encode(schema)))
    except (TypeError, ValueError, RecursionError) as error:
        problem = f"it is not JSON ({error})"
    if problem is None and schema.get("type", "object") != "object":
        problem = 'its type is not "object"'
    if problem is not None:
        raise invalid_tool(name, f"has parameters that are not a usable JSON Schema: {problem}")


class PlainArguments:
    """For a function that takes the arguments as one dict, and perhaps a `ToolContext`."""

    may_be_slow = False

    def __init__(self, name: str, function: Callable[..., Any], schema: dict[str, Any]) -> None:
        check_schema(name, schema)
        self.schema = copy.deepcopy(schema)
        taken = signatures.open_parameters(function)
        in_order = [one for one in taken if one.kind <= one.VAR_POSITIONAL]
        needed = [
            one
            for one in taken
            if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        ]
        if not in_order or any(one not in in_order[:2] for one in needed):
            problem = "has parameters=, so it must take (arguments) or (arguments, context)"
            raise invalid_tool(name, problem)
        # A second parameter with a default is the function's own, as in `lambda a, name=name:`.
        self._takes_context = any(
            one in needed or one.name == "context" or "ToolContext" in str(one.annotation)
            for one in in_order[1:2]
        )

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        hold_to_schema(values := self.read(given), self.schema)
        return values

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = copy.deepcopy(slips.mended(given, self.schema))
        return values

    def with_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return values

    def apply(
        self, function: Callable[..., Any], values: dict[str, Any], context: ToolContext
    ) -> Any:
        return function(values, context) if self._takes_context else function(values)


class TypedArguments:
    """For a function whose parameters have types. `notes` are what its docstring says of each."""

    def __init__(self, name: str, function: Callable[..., Any], notes: Mapping[str, str]) -> None:
        self._name = name
        self._contexts: list[str] = []
        self._parameters = signatures.open_parameters(function)
        scope = getattr(signatures.layers(function)[-1], "__globals__", {})
        read = (self._field(one, scope, notes.get(one.name)) for one in self._parameters)
        self._shape, self.schema = self._described([field for field in read if field is not None])
        self._lenient_schema = self._shape.lenient_schema()

    @property
    def may_be_slow(self) -> bool:
        return self._shape.may_be_slow

    def _undescribed(self, name: str, error: Exception) -> SpectreError:
        lines = str(error).splitlines() or [type(error).__name__]
        # Keep only the cause. The rest of pydantic's message is advice about its own settings.
        cause = (lines[-1] if lines[0].endswith(":") else lines[0]).partition(". Set `")[0]
        problem = f'has a parameter "{name}" that cannot be described ({cause}): change its type'
        return invalid_tool(self._name, problem)

    def _field(
        self, parameter: inspect.Parameter, scope: dict[str, Any], note: str | None
    ) -> records.Field | None:
        from spectre._schemas import typed

        name, hint = parameter.name, parameter.annotation
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise invalid_tool(self._name, f'cannot take "{parameter}": name each parameter')
        if hint is parameter.empty:
            raise invalid_tool(self._name, f'has no type for its parameter "{name}": annotate it')
        try:
            hint = shapes.resolved(hint, scope)
            bare = hint.__origin__ if records.marks(hint) else hint
            if bare in (ToolContext, ToolContext | None):
                self._contexts.append(name)
                return None
            if ToolContext in records.reachable(bare):
                raise TypeError("a ToolContext must be a parameter by itself")
        except Exception as error:  # noqa: BLE001 - annotations are the user's code
            raise self._undescribed(name, error) from None
        default = records.NO_DEFAULT if parameter.default is parameter.empty else parameter.default
        return records.field(name, typed.described(hint, note) if note else hint, default)

    def _described(self, fields: list[records.Field]) -> "tuple[Shape, dict[str, Any]]":
        from spectre._schemas.typed import Shape

        try:
            shape = Shape.of_fields(fields)
            schema = shapes.portable(shape.schema(titles=False))
        except Exception as error:  # noqa: BLE001 - annotations are the user's code
            if len(fields) == 1:
                raise self._undescribed(fields[0].name, error) from None
            for field in fields:  # pydantic's error does not name the parameter.
                self._described([field])
            raise invalid_tool(self._name, f"cannot be described: {error}") from None
        del schema["title"]
        return shape, {"required": [], **schema}

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        meant = slips.mended(given, self.schema)
        # The schema can say more than the type enforces, such as the format of a string.
        hold_to_schema(meant, self._lenient_schema)
        return self._typed(meant)

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Fresh typed values for arguments that have passed `check`."""
        with Deadline(_SECONDS_TO_READ_AGAIN).applied():
            return self._typed(slips.mended(given, self.schema))

    def _typed(self, meant: object) -> dict[str, Any]:
        try:
            values: dict[str, Any] = self._shape.read(msgspec.json.encode(meant).decode())
        except msgspec.ValidationError as error:
            raise ToolError(f"The arguments are wrong. {error}") from None
        return values

    def with_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults = {
            one.name: one.default
            for one in self._parameters
            if one.default is not one.empty and one.name not in self._contexts
        }
        return defaults | dict(values)

    def apply(
        self, function: Callable[..., Any], values: dict[str, Any], context: ToolContext
    ) -> Any:
        values |= dict.fromkeys(self._contexts, context)
        positional = [
            values.pop(parameter.name, parameter.default)
            for parameter in self._parameters
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return function(*positional, **values)
