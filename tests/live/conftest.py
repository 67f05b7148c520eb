"""Tests against real model servers. They are collected only when named: `make test-live`."""

import os
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(config):
    named = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
    return None if any(path.resolve().is_relative_to(HERE) for path in named) else True


def program(variable, default):
    name = os.environ.get(variable) or default
    if not (found := shutil.which(name)):
        pytest.exit(f'there is no program "{name}": correct {variable}, or run make test-live', 1)
    return Path(found).absolute()


@pytest.fixture(scope="session")
def ollama():
    """An `Ollama` of the tests' own, which has the models `smollm2` and `minilm`."""
    from tests.live.server import run_ollama

    with run_ollama(program("OLLAMA", "ollama")) as server:
        # With more threads than idle cores, generation all but stops. A repeat penalty could
        # end an answer that a test needs to be endless.
        server.create(
            "smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", num_thread=1, repeat_penalty=1
        )
        server.create("minilm", "sentence-transformers/all-MiniLM-L6-v2", num_thread=1)
        yield server


@pytest.fixture(scope="session")
def tool_model(ollama):
    """The name of a model in `ollama` that can call tools, and go on from a prefill.

    At temperature 0, it calls a tool that takes one number when asked "Where is order 7?", and
    then repeats the result. Given several tools, it may choose the wrong one.
    """
    template = (HERE / "tools.gotmpl").read_text()
    fields = {"from": "smollm2", "template": template, "parameters": {"temperature": 0}}
    ollama.define("smollm2-tools", **fields)
    return "smollm2-tools"


@pytest.fixture(scope="session")
def run_llamacpp(ollama):
    """Starts llama.cpp's server on one of Ollama's models, with more options if given."""
    from tests.live.server import run_llamacpp

    path = program("LLAMA_SERVER", "llama-server")
    return lambda name, *options: run_llamacpp(path, name, ollama.gguf(name), *options)


@pytest.fixture(scope="session")
def llamacpp(run_llamacpp):
    with run_llamacpp("smollm2", "--ctx-size", "4096") as server:
        yield server


@pytest.fixture
def server(request):
    """The fixture that the test's `server` parameter names."""
    return request.getfixturevalue(request.param)
