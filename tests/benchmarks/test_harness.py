import sys

import pytest
import trio

from tests.benchmarks import against, measure
from tests.benchmarks.harness import CHECKOUT, serving
from tests.benchmarks.order import reply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


def test_harness_measures_spectre_and_refuses_wrong_text():
    with serving() as run:
        assert run("spectre", "cpu", streams=2, tokens=50, per_write=7)["cpu"] > 0
        for client in "spectre.sync, SQLite", "spectre.aio, SQLite, tools", "floor":
            assert run(client, "lateness", streams=2, tokens=50, per_write=7, tls=True)["cpu"] > 0

    async def lose_a_token(prompt, got):
        got("".join(reply(50)[:-1]))

    with pytest.RaisesGroup(measure.WrongText):
        trio.run(lambda: measure.cpu(lose_a_token, 1, tokens=50, per_write=50))


def test_harness_measures_the_bridge_async_and_blocking():
    with serving() as run:
        for client in ("openai_client", "openai_client, blocking"):
            assert run(client, "cpu", streams=2, tokens=50, per_write=7)["cpu"] > 0


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="needs a git checkout")
def test_the_other_commit_is_measured_on_its_own_code(tmp_path, capfd):
    against.export("HEAD", tmp_path)
    for package in "spectre", "adapters/spectre_adapters":
        with (tmp_path / package / "__init__.py").open("a") as source:
            source.write("import sys; print('its', __name__, file=sys.stderr)")
    load = {"repeats": 2, "streams": 1, "tokens": 5, "per_write": 5}
    with serving() as run:
        (here,), (there,) = against.compare(run, "spectre", load, tmp_path, rounds=1)
    assert min(here, there) > 0
    assert capfd.readouterr().err.splitlines() == ["its spectre", "its spectre_adapters"]


def test_the_interval_of_a_median_narrows_as_rounds_are_added():
    # The ranks are those of the sign test at 95%.
    assert against.interval(range(1, 7)) == (1, 6)
    assert against.interval(range(10, 0, -1)) == (2, 9)
    assert against.interval(range(1, 21)) == (6, 15)
