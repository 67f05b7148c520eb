import inspect
import os

import pytest
import trio.testing
from hypothesis import HealthCheck, settings

settings.register_profile(
    "ci", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("ci"), derandomize=False, max_examples=5_000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "ci"))


def _run_on_mock_clock(test, **options):
    return trio.run(test, **{**options, "clock": trio.testing.MockClock(autojump_threshold=0)})


def pytest_itemcollected(item):
    if item.get_closest_marker("mock_clock") and inspect.iscoroutinefunction(item.obj):
        item.add_marker(pytest.mark.trio(run=_run_on_mock_clock), append=False)


@pytest.fixture(autouse=True)
def no_ambient_keys_or_proxies(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_PROXY")):
            monkeypatch.delenv(name)
