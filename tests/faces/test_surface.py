import inspect
import subprocess
import sys

import pytest

import spectre
import spectre.aio
import spectre.sync

BLOCKING = {
    "aclose": "close",
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "__aiter__": "__iter__",
    "__anext__": "__next__",
}
HANDLES = [
    name
    for name in spectre.__all__
    if isinstance(kind := getattr(spectre, name), type)
    and (name == "Runtime" or any(map(inspect.iscoroutinefunction, vars(kind).values())))
]


def members(kind):
    protocols = {*BLOCKING, *BLOCKING.values()}
    return {name for name in dir(kind) if name[0] != "_" or name in protocols}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("module", [spectre.aio, spectre.sync])
def test_a_face_has_every_method_of_every_handle(module):
    assert sorted(module.__all__) == sorted([*HANDLES, "open_runtime"])
    assert parameters(module.open_runtime) == parameters(spectre.open_runtime)
    rename = BLOCKING if module is spectre.sync else {}
    for handle in HANDLES:
        core, face = getattr(spectre, handle), getattr(module, handle)
        assert members(face) == {rename.get(name, name) for name in members(core)}
        for name in members(core):
            own, method = getattr(core, name), getattr(face, rename.get(name, name))
            if callable(own) and name[0] != "_":
                assert parameters(method) == parameters(own), (handle, name)
                awaited = module is spectre.aio and inspect.iscoroutinefunction(own)
                assert inspect.iscoroutinefunction(method) == awaited, (handle, name)


def test_importing_spectre_loads_nothing_that_a_call_may_not_need():
    late = {"asyncio", "click", "httpx", "jsonschema", "opentelemetry", "psycopg", "rich"}
    code = "import spectre.sync, sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "spectre" in loaded.split()
    assert late.isdisjoint(loaded.split())


@pytest.mark.parametrize("module", [spectre.aio, spectre.sync])
def test_help_describes_the_face(module):
    assert inspect.signature(module.Instance.stream).return_annotation is module.Stream
    assert inspect.signature(module.Instance.run).return_annotation is module.Run
    assert inspect.signature(module.open_runtime).return_annotation.__args__[0] is module.Runtime
    rename = BLOCKING if module is spectre.sync else {}
    for handle in HANDLES:
        core, face = getattr(spectre, handle), getattr(module, handle)
        for name, own in vars(core).items():
            if inspect.isfunction(own) and own.__doc__ and name[0] != "_":
                assert getattr(face, rename.get(name, name)).__doc__ == own.__doc__, (handle, name)


def test_a_handle_names_its_own_class():
    with spectre.sync.open_runtime() as runtime:
        for handle in (runtime, runtime.instance(), runtime.observe(), runtime.audio_pipe()):
            assert repr(handle).startswith(f"<spectre.sync.{type(handle).__name__} ")
