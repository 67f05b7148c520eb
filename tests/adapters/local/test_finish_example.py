"""docs/examples/finish, as a user runs it, on the tiny model."""

import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "finish" / "finish.py"

# The tiny model would end its answer before it could be killed, so in the first process, which is
# the one with an argument, it stops after 43 tokens.
STALL = """
import itertools, sys, threading

if sys.orig_argv[-1].endswith(".db"):
    from spectre_adapters.local._reply import Detokenizer

    add, count = Detokenizer.add, itertools.count()
    Detokenizer.add = lambda *it: add(*it) if next(count) < 43 else threading.Event().wait(100)
"""


def test_second_process_goes_on_from_the_last_whole_word_and_prints_both_bills(converted, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALL)
    environment = os.environ | {
        "FINISH_MODEL": str(converted(says="blue ", forever=True)),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)]),
    }
    done = subprocess.run(
        [sys.executable, EXAMPLE], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    cut, note, whole, bills = done.stdout.split("\n\n")
    endless = "blue " * 100
    assert endless.startswith(cut)
    assert endless.startswith(whole)
    assert 40 < len(cut) <= 43 < len(whole)
    assert "killed" in note
    first, second = re.findall(r"Attempt \d, (\w+): (\d+) tokens in, \d+ out, \$(\S+)", bills)
    assert (first[0], second[0]) == ("interrupted", "completed")
    assert int(second[1]) == int(first[1]) + len(endless[:39])
    assert bills.endswith(f"Total: ${Decimal(first[2]) + Decimal(second[2])}\n")
