"""The public surface as text. `python -m tests.surface.describe` writes it to the pin."""

import dis
import enum
import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import attrs
import click
import msgspec

from spectre import _cli
from spectre._faces.face import Face

PIN = Path(__file__).with_name("pinned.txt")
_PACKAGES = ("spectre", "spectre_adapters", "spectre_conformance")
_PROTOCOLS = {"__aenter__", "__aiter__", "__anext__", "__enter__", "__iter__", "__next__"}
# These are got from a Runtime, so their constructors are private.
_HANDLES = {"Binding", "Follower", "Instance", "Observer", "Prepared", "Run", "Runtime", "Stream"}


def _modules():
    for package in map(importlib.import_module, _PACKAGES):
        yield package
        for found in pkgutil.iter_modules(package.__path__):
            if not found.name.startswith("_"):
                yield importlib.import_module(f"{package.__name__}.{found.name}")


def _default(value):
    plain = isinstance(value, str | int | float | tuple | None)
    return repr(value.value if isinstance(value, enum.Enum) else value) if plain else "..."


def _callable(name, function):
    """A line for each parameter, so that adding an optional one changes no pinned line."""
    parameters = [
        p
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.name[0] != "_"
    ]
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    awaited = "await " * inspect.iscoroutinefunction(function)
    yield f"{name} = {awaited}call({', '.join(required)})"
    for place, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD and typing.get_args(parameter.annotation):
            (options,) = typing.get_args(parameter.annotation)
            yield f"{name}(**{options.__name__})"
        elif parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{name}(*args)"
        elif parameter.kind is not parameter.VAR_KEYWORD:
            where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
            default = parameter.default
            given = "" if default is parameter.empty else f"={_default(default)}"
            yield f"{name}({where}{parameter.name}{given})"


def _class(name, kind):
    yield name
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    if typing.is_typeddict(kind):
        yield from (f"{name}[{key!r}]" for key in kind.__annotations__)
        return
    own = [base for base in kind.__mro__ if base.__module__.startswith(_PACKAGES)]
    handle = kind.__name__ in _HANDLES or issubclass(kind, Face)
    if not handle and any("__init__" in vars(base) for base in own):
        yield from _callable(name, kind.__init__)
    elif issubclass(kind, msgspec.Struct):
        yield from _callable(name, kind)
    fields = attrs.fields_dict(kind) if attrs.has(kind) else {}
    members = {member for base in own for member in vars(base)} | fields.keys()
    for base in own:
        members |= inspect.get_annotations(base).keys()
        if (init := vars(base).get("__init__")) and not attrs.has(base):
            steps = dis.get_instructions(init) if inspect.isfunction(init) else ()
            members |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    for member in sorted(m for m in members if m[0] != "_" or m in _PROTOCOLS):
        value = getattr(kind, member, None)
        if member[0] != "_" and (inspect.isfunction(value) or inspect.ismethod(value)):
            yield from _callable(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def _command(name, command):
    yield name
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from _command(f"{name} {child}", command.get_command(context, child))


def describe():
    lines = list(_command("$ spectre", _cli.spectre))
    for module in _modules():
        for short in getattr(module, "__all__", ()):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if short.endswith("Adapter") and short not in ("Adapter", "HttpAdapter"):
                lines.append(name)  # Its methods are those of `Adapter`.
            elif isinstance(value, type):
                lines += _class(name, value)
            else:
                lines += _callable(name, value) if inspect.isfunction(value) else [name]
    return set(lines)


def pinned():
    return set(PIN.read_text().splitlines())


if __name__ == "__main__":
    PIN.write_text("".join(f"{line}\n" for line in sorted(describe())))
