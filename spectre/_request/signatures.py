"""A function's open parameters and its documentation, under any partials and wrappers.

`inspect.signature` will not do. It shows a bound keyword with its value as the default, and looks
past a partial that has been given its function's name with `update_wrapper`.
"""

import functools
import inspect
import itertools
import re
from inspect import Parameter
from typing import Any

from spectre._schemas import records

_MOST_LAYERS = 32
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

_HEADING = r"(?:Args|Arguments|Params|Parameters|Keyword Arg(?:ument)?s|Other Parameters)"
# For Google's, NumPy's and Sphinx's style: a section, and one parameter's entry in its body.
_STYLES = (
    (
        rf"^{_HEADING}: *\n(?P<body>(?:\n* +.*\n)+)",
        r"^(?P<indent> +)(?P<name>\w+)(?: *\(.*?\))? *:(?P<text>.*\n(?:\n*(?P=indent) +.*\n)*)",
    ),
    (
        rf"^{_HEADING}\n-+\n(?P<body>(?:(?!.+\n-+\n).*\n)+)",
        r"^(?P<name>\w+)(?: *:.*)?\n(?P<text>(?:\n* +.*\n)*)",
    ),
    (
        r"(?P<body>^:(?:param|type) .*\n(?: +.*\n)*)",
        r"^:(?:type|(?P<told>param))(?: [^:]*)? (?P<name>\w+):(?P<text>.*\n(?: +.*\n)*)",
    ),
)


def layers(function: Any) -> list[Any]:
    """A callable and each one that it calls in turn, down to the function that really runs."""
    found = [function]
    while len(found) < _MOST_LAYERS and (function := _under(function)) is not None:
        found.append(function)
    return found


def _under(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return function.func
    if inspect.ismethod(function):
        return function.__func__
    if hasattr(function, "__wrapped__"):
        return function.__wrapped__
    if callable(function) and not isinstance(function, type):
        call = function.__call__
        return call if inspect.ismethod(call) or isinstance(call, functools.partial) else None
    return None


def open_parameters(function: Any) -> list[Parameter]:
    """The parameters that no partial, method or wrapper has already bound."""
    innermost, *outer = reversed(layers(function))
    parameters = list(inspect.signature(innermost).parameters.values())
    bound: set[str] = set()
    for layer in outer:
        names = [one.name for one in parameters if one.kind in _POSITIONAL]
        if isinstance(layer, functools.partial):
            bound |= {*names[: len(layer.args)], *layer.keywords}
        elif inspect.ismethod(layer):
            bound |= {*names[:1]}
        elif isinstance(stated := getattr(layer, "__signature__", None), inspect.Signature):
            parameters = list(stated.parameters.values())
        elif inspect.isfunction(layer):
            own = inspect.signature(layer, follow_wrapped=False).parameters
            inner = {one.name for one in parameters}
            # A wrapper that takes only some of its function's parameters supplies the others.
            if own.keys() <= inner and not any(one.kind in _VARIADIC for one in own.values()):
                bound |= inner - own.keys()
        parameters = [one for one in parameters if one.name not in bound]
    return parameters


def documentation(function: Any) -> tuple[str, dict[str, str]]:
    """The docstring without its entries for parameters, and what each of those entries says."""
    found = layers(function)
    names = inspect.signature(found[-1]).parameters
    notes: dict[str, str] = {}

    def take(entry: re.Match[str]) -> str:
        if entry["name"] not in names:
            return entry[0]
        if entry.groupdict().get("told", True):
            notes[entry["name"]] = " ".join(entry["text"].split())
        return ""

    def shorten(entries: str, section: re.Match[str]) -> str:
        rest = re.sub(entries, take, section["body"], flags=re.MULTILINE)
        return section[0].replace(section["body"], rest) if rest.strip() else ""

    text = _docstring(found) + "\n"
    for section, entries in _STYLES:
        text = re.sub(section, functools.partial(shorten, entries), text, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", text).strip(), notes


def _docstring(found: list[Any]) -> str:
    """The outermost docstring that is not a copy of an inner one.

    For a callable object, its class's docstring is the last choice.
    """
    for layer, under in itertools.pairwise(found):
        own = layer.__doc__
        if isinstance(own, str) and own not in (under.__doc__, type(layer).__doc__):
            return inspect.cleandoc(own)
    objects = [one for one in found[:-1] if type(one).__module__ not in ("builtins", "functools")]
    of_classes = (records.own_docstring(type(one)) for one in objects)
    # `getdoc` would give a `__call__` that has no docstring the one of `type.__call__`.
    has_none = objects and not found[-1].__doc__ and found[-1].__name__ == "__call__"
    own = None if has_none else inspect.getdoc(found[-1])
    return own or next(filter(None, of_classes), "")
