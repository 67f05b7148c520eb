"""Typed functions as tools: what the model is told of one, and how its arguments are checked."""

import contextlib
import copy
import functools
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast, overload

import attrs
import msgspec

from spectre._threads import Threads, is_async
from spectre._values import checks, shapes
from spectre._values.errors import SpectreError
from spectre._values.request import Tool

_F = TypeVar("_F", bound=Callable[..., Any])

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_THREADS_PER_TOOL = 256
_MOST_WRAPPERS = 32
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
    """Say how a function may be run as a tool. It can still be called as before.

    An `idempotent` tool may be run again when nobody knows whether it finished. One with
    `approval` runs only after `Run.approve`. `timeout` is in seconds. What is not said is as it
    was for the function, so renaming a tool never drops its need for approval.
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


def _inner(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def _own_name(function: object) -> str:
    return getattr(_inner(function), "__name__", type(function).__name__)


def _terms(function: object) -> _Terms:
    """Those of the nearest function that has any, under partials, wrappers and `__call__`."""
    for _ in range(_MOST_WRAPPERS):
        for place in (function, type(function).__call__):
            if isinstance(terms := getattr(place, "_spectre_terms", None), _Terms):
                return terms
        function = getattr(function, "__wrapped__", None) or _inner(function)
    return _Terms()


def name_of(function: object) -> str:
    return _terms(function).name or _own_name(function)


Host = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Called on Trio. Has a function called where it belongs, and gives back its result."""


class FunctionTool:
    """A registered function. Raises `invalid_request` if its signature cannot be described.

    `host` runs it: by default in a thread of this tool's own or, if it is async, on Trio.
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
        self.host: Host = _on_trio if self.is_async else Threads(_THREADS_PER_TOOL).run
        if not _NAME.fullmatch(self.name):
            raise self._invalid("has a name that models refuse: use spectre.tool(name=...)")
        inner = inspect.unwrap(_inner(function))
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise self._invalid("is a generator: return its result instead")
        if inspect.iscoroutinefunction(inner) and not self.is_async:
            raise self._invalid("is async under a plain wrapper: make the wrapper async too")
        self._contexts: list[str] = []
        self._signature = inspect.signature(function)
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        asked = [p for p in self._signature.parameters.values() if p.name not in fixed]
        fields = [field for one in asked if (field := self._field(one, inner)) is not None]
        self._arguments = msgspec.defstruct(
            "arguments", fields, kw_only=True, forbid_unknown_fields=True
        )
        self.definition = Tool(self.name, inspect.getdoc(inner) or "", self._schema(asked))

    def _invalid(self, problem: str) -> SpectreError:
        return SpectreError("invalid_request", f'tool "{self.name}" {problem}')

    def _field(self, parameter: inspect.Parameter, owner: object) -> Any:
        name, kind = parameter.name, parameter.annotation
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise self._invalid(f'cannot take "{parameter}": name each parameter')
        if kind is parameter.empty:
            raise self._invalid(f'has no type for its parameter "{name}": annotate it')
        try:
            scope = getattr(owner, "__globals__", None) or vars(inspect.getmodule(owner))
            kind = shapes.resolved(kind, scope)
            if kind is ToolContext or kind == ToolContext | None:
                self._contexts.append(name)
                return None
            shapes.schema_of(kind)
        except Exception as error:  # noqa: BLE001 - annotations are the user's code
            problem = (
                f'has a parameter "{name}" that cannot be described ({error}): change its type'
            )
            raise self._invalid(problem) from None
        return (name, kind) if parameter.default is parameter.empty else (name, kind, msgspec.UNSET)

    def _schema(self, parameters: Iterable[inspect.Parameter]) -> dict[str, Any]:
        try:
            schema = shapes.schema_of(self._arguments)
        except TypeError as error:
            raise self._invalid(f"cannot be described: {error}") from None
        del schema["title"]
        for one in parameters:
            if type(one.default) in (str, int, float, bool) and one.name in schema["properties"]:
                schema["properties"][one.name]["default"] = one.default
        return schema

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The model's arguments as typed values. Raises `ToolError` if they do not fit."""
        try:
            typed = msgspec.structs.asdict(shapes.value_of(self._arguments, given))
        except msgspec.ValidationError as error:
            raise ToolError(f"The arguments are wrong: {error}") from None
        return {name: value for name, value in typed.items() if value is not msgspec.UNSET}

    def call(self, given: Mapping[str, Any], context: ToolContext) -> Any:
        values = self.arguments(copy.deepcopy(given)) | dict.fromkeys(self._contexts, context)
        positional = [
            values.pop(name, parameter.default)
            for name, parameter in self._signature.parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        with _no_exit():
            value = self.function(*positional, **values)
        return _awaited(value) if self.is_async else value


@contextlib.contextmanager
def _no_exit() -> Iterator[None]:
    """Argument parsers exit on bad input, which a model must not be able to turn on the program."""
    try:
        yield
    except SystemExit as order:
        raise RuntimeError("a tool called sys.exit") from order


async def _awaited(value: Awaitable[Any]) -> Any:
    with _no_exit():
        return await value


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
