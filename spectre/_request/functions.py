"""Typed functions as tools: what the model is told of one, and how its arguments are checked."""

import functools
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import attrs
import msgspec

from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._request import signatures
from spectre._schemas import records, shapes, slips
from spectre._schemas.patterns import Deadline
from spectre._threads import Threads, is_async
from spectre._values.request import BrokenCalls, Tool

if TYPE_CHECKING:
    from spectre._schemas.typed import Shape

_F = TypeVar("_F", bound=Callable[..., Any])

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_THREADS_PER_TOOL, _THREADS_PER_KEY = 1024, 256
_SECONDS_TO_READ_AGAIN = 60
_name = checks.rule(
    "1 to 64 ASCII letters, digits, _ or -",
    lambda name: isinstance(name, str) and _NAME.fullmatch(name),
)


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong. Any other exception stays private."""


@attrs.frozen(kw_only=True)
class ToolContext:
    """A tool that has a parameter of this type is given one. The model does not see it.

    `idempotency_key` is the same on every try of one call, and differs between calls.
    """

    key: str
    run_id: str
    idempotency_key: str
    _stop: threading.Event = attrs.field(factory=threading.Event, init=False, repr=False, eq=False)

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for this call any more. A plain tool should look now and then."""
        return self._stop.is_set()


@attrs.frozen(kw_only=True)
class _Terms:
    name: str | None = attrs.field(default=None, validator=_name)
    idempotent: bool = attrs.field(default=False, validator=checks.flag)
    approval: bool = attrs.field(default=False, validator=checks.flag)
    timeout: float | None = attrs.field(default=None, validator=checks.seconds)


@overload
def tool(
    function: _F,
    /,
    *,
    name: str | None = None,
    idempotent: bool | None = None,
    approval: bool | None = None,
    timeout: float | None = None,
) -> _F: ...
@overload
def tool(
    *,
    name: str | None = None,
    idempotent: bool | None = None,
    approval: bool | None = None,
    timeout: float | None = None,
) -> Callable[[_F], _F]: ...
def tool(
    function: _F | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool | None = None,
    approval: bool | None = None,
    timeout: float | None = None,
) -> _F | Callable[[_F], _F]:
    """Say how a function may be run as a tool. It can still be called directly.

    An `idempotent` tool may be run again when nobody knows whether it finished. One with `approval`
    runs only after `Run.approve`. `timeout` is in seconds. An option that is left out keeps the
    value from any earlier `tool()` on the function, so renaming a tool never drops its need for
    approval.
    """
    given = {"name": name, "idempotent": idempotent, "approval": approval, "timeout": timeout}
    said: dict[str, Any] = {term: value for term, value in given.items() if value is not None}

    def decorate(function: _F) -> _F:
        if not callable(function):
            raise checks.invalid("a tool", "a function", function)

        def plain(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await function(*args, **kwargs)

        # A wrapper, so that one function can be two tools with different terms.
        wrapper = functools.wraps(function)(awaited if is_async(function) else plain)
        wrapper.__name__ = _own_name(function)
        vars(wrapper)["_spectre_terms"] = attrs.evolve(_terms(function), **said)
        return cast(_F, wrapper)

    return decorate if function is None else decorate(function)


def _own_name(function: object) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", type(function).__name__)


def _terms(function: object) -> _Terms:
    """The options from the nearest `tool()`, looking through partials, wrappers and `__call__`."""
    found = (getattr(layer, "_spectre_terms", None) for layer in signatures.layers(function))
    return next((terms for terms in found if isinstance(terms, _Terms)), _Terms())


def name_of(function: object) -> str:
    return _terms(function).name or _own_name(function)


Host = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Awaited on Trio. Runs a function on the user's own event loop, and returns its result."""


class FunctionTool:
    """A registered function. Raises `invalid_request` if its signature cannot be described.

    A plain one runs in a thread of this tool's own. An async one runs on `loop`, by default Trio.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type):
            hint = "a function (a spectre.Tool is the caller's to run, and needs no registering)"
            raise checks.invalid("each of a Runtime's tools", hint, function)
        terms = _terms(function)
        self.function = function
        self.name = name_of(function)
        self.idempotent = terms.idempotent
        self.approval = terms.approval
        self.timeout = terms.timeout
        self.is_async = is_async(function)
        self.loop: Host = _on_trio
        self._threads = Threads(_THREADS_PER_TOOL, _THREADS_PER_KEY)
        if not _NAME.fullmatch(self.name):
            raise self._invalid("has a name that models refuse: use spectre.tool(name=...)")
        inner = signatures.layers(function)[-1]
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise self._invalid("is a generator: return its result instead")
        if inspect.iscoroutinefunction(inner) and not self.is_async:
            raise self._invalid("is async under a plain wrapper: make the wrapper async too")
        self._contexts: list[str] = []
        self._parameters = signatures.open_parameters(function)
        description, notes = signatures.documentation(function)
        scope = getattr(inner, "__globals__", {})
        read = (self._field(one, scope, notes.get(one.name)) for one in self._parameters)
        fields = [field for field in read if field is not None]
        self._shape, schema = self._described(fields)
        self._lenient_schema = self._shape.lenient_schema()
        self.definition = Tool(self.name, description, schema, _broken_calls=BrokenCalls.ANSWER)

    def _invalid(self, problem: str) -> SpectreError:
        return SpectreError("invalid_request", f'tool "{self.name}" {problem}')

    def _undescribed(self, name: str, error: Exception) -> SpectreError:
        lines = str(error).splitlines() or [type(error).__name__]
        # Keep only the cause. The rest of pydantic's message is advice about its own settings.
        cause = (lines[-1] if lines[0].endswith(":") else lines[0]).partition(". Set `")[0]
        problem = f'has a parameter "{name}" that cannot be described ({cause}): change its type'
        return self._invalid(problem)

    def _field(
        self, parameter: inspect.Parameter, scope: dict[str, Any], note: str | None
    ) -> records.Field | None:
        from spectre._schemas import typed

        name, hint = parameter.name, parameter.annotation
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise self._invalid(f'cannot take "{parameter}": name each parameter')
        if hint is parameter.empty:
            raise self._invalid(f'has no type for its parameter "{name}": annotate it')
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
            raise self._invalid(f"cannot be described: {error}") from None
        del schema["title"]
        return shape, {"required": [], **schema}

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The model's arguments as typed values. Raises `ToolError` if they do not fit.

        It can take long, so call it through `structured.bounded`.
        """
        from spectre._schemas import validator

        text = self._as_meant(given)
        # The schema can say more than the type enforces, such as the format of a string.
        if (fault := validator.fault_in(text, self._lenient_schema)) is not None:
            raise ToolError(f"The arguments are wrong. {fault.details}")
        return self._read(text)

    def _as_meant(self, given: Mapping[str, Any]) -> str:
        return msgspec.json.encode(slips.mended(given, self.definition.parameters)).decode()

    def _read(self, text: str) -> dict[str, Any]:
        try:
            values: dict[str, Any] = self._shape.read(text)
        except msgspec.ValidationError as error:
            raise ToolError(f"The arguments are wrong. {error}") from None
        return values

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Fresh typed values for arguments that have passed `check`."""
        with Deadline(_SECONDS_TO_READ_AGAIN).applied():
            return self._read(self._as_meant(given))

    def run(self, call: Callable[[], Any], key: str) -> Awaitable[Any]:
        return self.loop(call) if self.is_async else self._threads.run(call, key=key)

    def call(self, given: Mapping[str, Any], context: ToolContext) -> Any:
        if self.is_async:
            return self._awaited(given, context)
        return self._apply(self.arguments(given), context)

    async def _awaited(self, given: Mapping[str, Any], context: ToolContext) -> Any:
        try:
            if self._shape.may_be_slow:
                from anyio import to_thread

                values = await to_thread.run_sync(self.arguments, given, abandon_on_cancel=True)
            else:
                values = self.arguments(given)
            return await self._apply(values, context)
        except SystemExit as order:
            # Argument parsers exit on bad input, and asyncio would stop its loop for that.
            raise RuntimeError("a tool called sys.exit") from order

    def _apply(self, values: dict[str, Any], context: ToolContext) -> Any:
        values |= dict.fromkeys(self._contexts, context)
        positional = [
            values.pop(parameter.name, parameter.default)
            for parameter in self._parameters
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return self.function(*positional, **values)


async def _on_trio(function: Callable[[], Any]) -> Any:
    return await function()


def register(functions: object) -> dict[str, FunctionTool]:
    if not isinstance(functions, list | tuple):
        raise checks.invalid("tools", "a list of functions", functions)
    tools: dict[str, FunctionTool] = {}
    for function in functions:
        one = function if isinstance(function, FunctionTool) else FunctionTool(function)
        if tools.setdefault(one.name, one) is not one:
            raise SpectreError("invalid_request", f'two tools are named "{one.name}": rename one')
    return tools
