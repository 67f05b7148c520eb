import sys

import pytest
import trio

from tests.benchmarks import measure
from tests.benchmarks.harness import serving
from tests.benchmarks.order import reply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def test_harness_measures_spectre_and_refuses_wrong_text():
    with serving() as run:
        assert run("spectre", "cpu", streams=2, tokens=50, per_write=7)["cpu"] > 0

    async def lose_a_token(prompt, got):
        got("".join(reply(50)[:-1]))

    with pytest.RaisesGroup(measure.WrongText):
        trio.run(lambda: measure.cpu(lose_a_token, 1, tokens=50, per_write=50))
