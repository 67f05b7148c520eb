import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
def test_mypy_infers_what_a_user_expects():
    command = [sys.executable, "-m", "mypy", "tests/surface/typed.py"]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
