import contextlib
import inspect
import os
import signal

import pytest
import trio.testing
from hypothesis import HealthCheck, settings

from spectre._store.postgres import PostgreSQL
from spectre._store.sqlite import SQLite
from tests.support import postgres

# Tests here that open a lab or a cluster run a second time, on PostgreSQL.
ON_EVERY_STORE = (
    *("tests/api/", "tests/budget/", "tests/control/", "tests/instance/", "tests/jobs/"),
    *("tests/observing/test_receipts", "tests/ownership/", "tests/run/"),
)

# How the names begin of the variables that presets read, besides their keys.
VENDORS_VARIABLES = (
    *("ANTHROPIC_", "AZURE_OPENAI_", "GROQ_", "OLLAMA_HOST", "OPENAI_", "OPENROUTER_"),
    *("AWS_ENDPOINT_URL", "AWS_IGNORE_CONFIGURED_", "GOOGLE_GEMINI_", "GOOGLE_VERTEX_"),
)

# A shell's background job ignores SIGINT, and so would the children that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# No cloud's SDK may ask a metadata server. google-auth reads its switch when it is imported.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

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
def no_ambient_keys_addresses_or_proxies(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_PROXY")) or name.startswith(VENDORS_VARIABLES):
            monkeypatch.delenv(name)


def pytest_configure(config):
    for line in (
        "postgres: needs PostgreSQL",
        "thorough: left to `make test-postgres`, so that `make test` stays quick",
        "sqlite_only: has no second run on PostgreSQL",
    ):
        config.addinivalue_line("markers", line)


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    opens_one = (
        test.nodeid.startswith(ON_EVERY_STORE)
        and {"open_lab", "open_cluster"} & vars(metafunc.module).keys()
        and inspect.iscoroutinefunction(metafunc.function)
    )
    asks = {"store_url", "every_store"} & {*metafunc.fixturenames}
    if (opens_one or asks) and not test.get_closest_marker("sqlite_only"):
        wait = [] if test.nodeid.startswith("tests/store/") else [pytest.mark.thorough]
        second = pytest.param("postgres", marks=[pytest.mark.postgres, *wait])
        metafunc.parametrize("store_kind", ["sqlite", second], indirect=True)


@pytest.fixture(scope="session")
def installed():
    """Calls its argument, and skips the test if that finds a program missing."""

    def call(function, *arguments, **options):
        try:
            return function(*arguments, **options)
        except postgres.Absent as absent:
            give_up = pytest.fail if os.environ.get("REQUIRE_POSTGRES") else pytest.skip
            return give_up(f"the PostgreSQL tests cannot run: {absent}")

    return call


@pytest.fixture(scope="session")
def postgres_server(installed):
    with installed(postgres.Server) as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.empty() as url:
        yield url


@pytest.fixture(autouse=True)
def store_kind(request, monkeypatch):
    """On `postgres`, PostgreSQL stands behind every cluster and every memory store."""
    if (kind := getattr(request, "param", "sqlite")) == "sqlite":
        yield kind
        return
    server = request.getfixturevalue("postgres_server")

    class Scratch(PostgreSQL):
        durable = False

        def __init__(self, clock=None):
            self._loan = contextlib.ExitStack()
            super().__init__(self._loan.enter_context(server.empty()), 2, clock)

        def open(self, hear=None):
            """Notices come from a thread, which a mock clock would race."""
            super().open()

        def close(self):
            super().close()
            self._loan.close()

    monkeypatch.setattr("tests.support.cluster.new_database", Scratch)
    monkeypatch.setattr(
        "spectre._store.opening.SQLite",
        lambda path, *clock, **may: SQLite(path, **may) if path else Scratch(*clock),
    )
    yield kind


@pytest.fixture
def every_store(store_kind):
    """For a test that `pytest_generate_tests` would not pick by itself."""


@pytest.fixture
def store_url(store_kind, request, tmp_path):
    """An empty durable store that several processes can open."""
    if store_kind == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "runs.db")
