"""pyright needs Node.js, so `make test-web` runs this."""

import subprocess
import sys
from pathlib import Path


def test_pyright_infers_what_a_user_expects():
    program = ".cache/npm/node_modules/.bin/pyright"
    command = [program, "--pythonpath", sys.executable, "tests/surface/typed.py"]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
