"""Tests against a real model server. They are collected only when named: `make test-live`."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(config):
    named = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
    return None if any(path.resolve().is_relative_to(HERE) for path in named) else True


@pytest.fixture(scope="session")
def ollama():
    """An `Ollama` of the tests' own, which has the model `smollm2`."""
    from tests.live.server import run_ollama

    name = os.environ.get("OLLAMA") or "ollama"
    if not (program := shutil.which(name)):
        pytest.exit(f'there is no program "{name}": correct OLLAMA, or run make test-live', 1)
    with (
        tempfile.TemporaryDirectory(prefix="spectre-live-") as folder,
        run_ollama(Path(program).absolute(), Path(folder)) as server,
    ):
        # With more threads than idle cores, generation all but stops. A repeat penalty could
        # end an answer that a test needs to be endless.
        server.create(
            "smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", num_thread=1, repeat_penalty=1
        )
        yield server
