import pytest
import trio

from tests.benchmarks.harness import compare
from tests.benchmarks.measure import WrongText, cpu_per_token
from tests.benchmarks.scenarios import Scenario, reply


def test_harness_measures_spectre_and_refuses_wrong_text():
    costs = compare(Scenario(streams=2, tokens=50, per_write=7), ["spectre"], rounds=1)
    assert [cost > 0 for cost in costs["spectre"]] == [True]

    async def lose_a_token(prompt):
        return "".join(reply(int(prompt))[:-1])

    with pytest.raises(WrongText):
        trio.run(cpu_per_token, lose_a_token, "trio", 2, 50)
