import re
from decimal import Decimal
from pathlib import Path

import attrs
import pytest

import spectre
from spectre import CircuitBreaker, Limits, Model, Prices, Provider, Retry, Route, RouteTarget, Tier
from spectre._config import load
from tests.support.chat import answer
from tests.support.server import serve

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
A = '[providers.a]\napi = "openai-chat"\nendpoint.base_url = "https://a.invalid/v1"\n'
R = A + "models.m = {}\n[routes.r]\n"
TIERS = 'tiers = [{ name = "t", targets = ["a/m"] }]\n'
SECRET = "sk-hunter2"

FULL = """
limits = { open_timeout = "2m", stall_timeout = 1.5, max_streams = 9 }
retry = { initial_delay = "100ms", max_delay = "1.5h", multiplier = 1.5, retryable = ["timeout"] }

[providers.a]
api = "openai-chat"
endpoint = { base_url = "http://a.invalid", headers = { x-team = "red" }, allow_http = true }
profiles.default.api_key = "${env:A_KEY}"
profiles.eu.api_key = "plain"
wire.extra_body = { thinking = { type = "enabled" }, min_p = 0.05, user = "é" }
self_hosted = false
models."m-4.1" = { inputs = ["text"], prices = { input = 0.123456789012345678901, output = "2" } }
models.e = { kind = "embed", lifecycle = "deprecated" }

[providers.openai]
api_key = "${env:OTHER}"
models = ["x"]

[routes.chat]
weights = { speed = 0.5 }
retry = { max_attempts = 2, fallback_on_retry_exhausted = true }
circuit_breaker = { failure_threshold = 5, recovery_window = "45s" }

[[routes.chat.tiers]]
name = "fast"
targets = [{ model = "a/m-4.1", profile = "eu", score = { speed = 0.9 } }, "openai/x"]
"""


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "spectre.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def mistake(path):
    with pytest.raises(spectre.SpectreError) as caught:
        load(path)
    assert caught.value.code == "invalid_config"
    assert SECRET not in caught.value.message
    return caught.value.message.removeprefix(f"{path}: ")


@pytest.mark.parametrize(
    "saved",
    [FULL, "\ufeff" + FULL.replace("\n", "\r\n"), FULL.encode("utf-16")],
    ids=["lf", "bom", "utf-16"],
)
def test_a_file_gives_the_same_objects_as_python(write, saved):
    found = load(write(saved))
    prices = Prices(input=Decimal("0.123456789012345678901"), output=2)
    assert found.providers == (
        Provider(
            "a",
            api="openai-chat",
            base_url="http://a.invalid",
            headers={"x-team": "red"},
            allow_http=True,
            profiles={"default": "${env:A_KEY}", "eu": "plain"},
            wire={"extra_body": {"thinking": {"type": "enabled"}, "min_p": 0.05, "user": "é"}},
            self_hosted=False,
            models=[
                Model("m-4.1", inputs=["text"], prices=prices),
                Model("e", kind="embed", lifecycle="deprecated"),
            ],
        ),
        Provider("openai", api_key="${env:OTHER}", models=["x"]),
    )
    target = RouteTarget("a/m-4.1", profile="eu", score={"speed": 0.9})
    assert found.routes == (
        Route(
            "chat",
            [Tier("fast", [target, "openai/x"])],
            weights={"speed": 0.5},
            retry=Retry(max_attempts=2),
            circuit_breaker=CircuitBreaker(recovery_window=45),
        ),
    )
    assert found.limits == Limits(open_timeout=120, stall_timeout=1.5, max_streams=9)
    assert found.retry == Retry(
        initial_delay=0.1, max_delay=5400, multiplier=1.5, retryable=["timeout"]
    )
    assert "plain" not in repr(found)


def test_a_file_gives_rates_and_the_limits_of_the_queue(write):
    found = load(
        write(
            'limits = { max_queued = 100, queue_timeout = "5m" }\n'
            + A
            + 'rate = { requests = 60, tokens = 4e4, per = "1m" }\n'
            + "models = { m.rate = { concurrent = 2 }, n = {} }"
        )
    )
    [provider] = found.providers
    assert provider.rate == spectre.Rate(requests=60, tokens=40_000, per=60)
    assert [model.rate for model in provider.models] == [spectre.Rate(concurrent=2), None]
    assert found.limits == Limits(max_queued=100, queue_timeout=300)


async def test_a_labels_allowance_is_stored_until_the_file_sets_it_to_nothing(write):
    async def remaining(entry):
        path = write(f'store = "runs.db"\n[allowances.labels.tenant]\n"acme.io" = {entry}')
        async with spectre.open_runtime(path) as runtime:
            return (await runtime.labelled(tenant="acme.io").spending("month")).remaining.cost

    assert await remaining('{ cost = 200, per = "month" }') == 200
    assert await remaining("[]") is None


def test_an_empty_file_declares_nothing(write):
    found = load(write(""))
    assert (found.providers, found.routes) == ((), ())
    assert found.store is found.limits is found.retry is None


MISTAKES = [
    ("[provider.a]", "provider", 'did you mean "providers"'),
    ("providers = 3", "providers", "a table"),
    ('[[providers]]\nname = "a"', "providers", "a table"),
    ('[providers."a/b"]', 'providers."a/b"', 'without "/"'),
    ("[providers.a]", "providers.a", "needs api"),
    ('[providers.a]\napi = "openai_chat"', "providers.a.api", 'did you mean "openai-chat"'),
    ('[providers.a]\napi = "openai-chat"', "providers.a.endpoint.base_url", "needs an address"),
    (A.replace("https://", ""), "providers.a.endpoint.base_url", "whole URL"),
    (A.replace("//", f"//me:{SECRET}@"), "providers.a.endpoint.base_url", "user name"),
    (A.replace("https://a.invalid", "${env:UNSET}"), "providers.a.endpoint.base_url", "UNSET is"),
    (A + 'base_url = "x"', "providers.a.base_url", 'did you mean "endpoint.base_url"'),
    (A + 'endpoint.header.x = "y"', "providers.a.endpoint.header", 'did you mean "headers"'),
    (A + "endpoint.headers.x = 1", "providers.a.endpoint.headers.x", "a string"),
    (A + f'background = "{SECRET}"', "providers.a.background", "true or false"),
    (A + f'profiles.default = "{SECRET}"', "providers.a.profiles.default", "api_key"),
    (A + f'profiles.x.apikey = "{SECRET}"', "providers.a.profiles.x.apikey", 'mean "api_key"'),
    (A + 'api_key = "${A_KEY}"', "providers.a.api_key", "${env:NAME}"),
    (A + 'api_key = "$A_KEY"', "providers.a.api_key", "${env:NAME}"),
    (A + 'api_key = "Bearer ${env:A}"', "providers.a.api_key", "nothing else"),
    (A + 'api_key = "k"\nprofiles.default.api_key = "k"', "providers.a.profiles", "remove one"),
    (A + "wire.extra_bdy = {}", "providers.a.wire.extra_bdy", 'did you mean "extra_body"'),
    (A + 'wire.reasoning_scop = ""', "providers.a.wire.reasoning_scop", '"reasoning_scope"?'),
    (A + 'wire.reasoning_feild = ""', "providers.a.wire.reasoning_feild", '"reasoning_field"?'),
    (A + "wire = { top_k = true, extra_body.n = 2 }", "providers.a.wire.extra_body", "reserved"),
    (A + "wire.extra_body.at = 2020-01-01", "providers.a.wire.extra_body", "not JSON"),
    (A + "models.m.max_output_token = 1", "providers.a.models.m.max_output_token", 'tokens"?'),
    (A + "models.m.max_output_tokens = 1.5", "providers.a.models.m.max_output_tokens", "whole"),
    (A + "models.gpt-4.1 = {}", "providers.a.models.gpt-4.1", "in quotes"),
    (A + 'models.m.kind = "chat"', "providers.a.models.m.kind", "generate, embed"),
    (A + "models.m.prices.input = 1", "providers.a.models.m", "input and output"),
    (A + "models.m.prices.input = nan", "providers.a.models.m.prices.input", "dollars"),
    (R, "routes.r.tiers", "is missing"),
    (R + "tiers = []", "routes.r.tiers", "non-empty"),
    (R + TIERS.replace("a/m", "a/mm"), "routes.r.tiers[0].targets[0].model", 'mean "m"'),
    (R + TIERS.replace("a/m", "b/m"), "routes.r.tiers[0].targets[0].model", "[providers]"),
    (
        R + TIERS.replace('"a/m"', '{ model = "a/m", profile = "defualt" }'),
        "routes.r.tiers[0].targets[0].profile",
        'did you mean "default"',
    ),
    (R + TIERS + "weights.sped = 1", "routes.r.weights.sped", 'did you mean "speed"'),
    (R + TIERS + "weights.speed = 2", "routes.r.weights", "0 to 1"),
    (R + TIERS + 'retry.max_delay = "30"', "routes.r.retry.max_delay", '"30s"'),
    ('limits.lease = "0s"', "limits.lease", "positive"),
    ("limits.lease = inf", "limits.lease", "finite"),
    (f"limits.lease = {'9' * 400}", "limits.lease", "finite"),
    ('store = ""', "store", "non-empty"),
    (A + "rate = 60", "providers.a.rate", "a table"),
    (A + 'rate.per = "1m"', "providers.a.rate", "needs requests"),
    (A + "rate.request = 1", "providers.a.rate.request", 'did you mean "requests"'),
    (A + "rate.requests = 0", "providers.a.rate.requests", "whole number"),
    (A + 'rate = { requests = 1, per = "minute" }', "providers.a.rate.per", '"30s"'),
    (A + 'rate = { requests = 1, per = "5w" }', "providers.a.rate", "31 days"),
    (A + "models.m.rate.tokens = 1.5", "providers.a.models.m.rate.tokens", "whole"),
    ("limits.max_queued = -1", "limits.max_queued", "whole"),
    ('limits.queue_timeout = "soon"', "limits.queue_timeout", "duration"),
    ("allowances.labels = 1", "allowances.labels", "a table"),
    ("allowances.labels.t = [{ cost = 1 }]", "allowances.labels.t", "a table"),
    ("allowances.labels.t.cost = 1", "allowances.labels.t.cost", "NAME.VALUE"),
    ("allowances.labels.key.a.cost = 1", "allowances.labels.key.a", "other than key"),
    ('allowances.labels.t." ".cost = 1', 'allowances.labels.t." "', "printable text"),
    ("allowances.labels.t.a.cots = 1", "allowances.labels.t.a.cots", 'did you mean "cost"'),
    ("allowances.labels.t.a.io.cost = 1", "allowances.labels.t.a.io", "in quotes"),
]


@pytest.mark.parametrize(("text", "key", "words"), MISTAKES, ids=[row[1] for row in MISTAKES])
def test_a_mistake_has_its_key_path_and_its_cure(write, text, key, words):
    place, _, problem = mistake(write(text)).partition(": ")
    assert place == key
    assert words in problem


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"a = 1\napi_key = {SECRET}", "line 2"),
        (f"{A}# é".encode("cp1252"), "save it as UTF-8"),
        ("a = " + "[" * 5000, "too deeply"),
        (b"#" * 4_000_001, "bytes"),
    ],
    ids=["syntax", "cp1252", "deep", "huge"],
)
def test_what_is_not_toml_is_named(write, content, words):
    assert words in mistake(write(content))


def test_what_is_not_a_file_is_named(tmp_path):
    assert "no such file" in mistake(tmp_path / "none.toml")
    assert "directory" in mistake(tmp_path)


def test_a_store_is_beside_the_file_and_its_variable_is_read_late(write, tmp_path, monkeypatch):
    monkeypatch.chdir(write('store = "data/runs.db"').parent)
    found = load("spectre.toml")
    monkeypatch.chdir("/")
    assert found.store == str(tmp_path / "data" / "runs.db")

    found = load(write('store = "postgresql://me:${env:DB_API_KEY}@db/x"'))
    with pytest.raises(spectre.SpectreError, match="store: DB_API_KEY is not set"):
        _ = found.store
    monkeypatch.setenv("DB_API_KEY", "pw\n")
    assert found.store == "postgresql://me:pw@db/x"


def test_a_route_may_name_a_provider_that_python_declares(write):
    path = write("[routes.r]\n" + TIERS)
    assert load(path, beside=[Provider("a", api="openai-chat")]).routes[0].name == "r"


async def test_a_runtime_calls_through_the_file(write, monkeypatch):
    async with serve(answer("ok")) as server:
        text = R.replace("https://a.invalid/v1", f"{server.url}/v1/") + TIERS
        path = write(text.replace("models.m", 'api_key = "${env:A_API_KEY}"\nmodels.m'))
        async with spectre.open_runtime(path) as runtime:
            monkeypatch.setenv("A_API_KEY", "late\n")
            assert (await runtime.instance().generate("hi", route="r")).text == "ok"
    [request] = server.requests
    assert (request.path, request.headers["authorization"]) == (
        "/v1/chat/completions",
        "Bearer late",
    )


def test_the_manuals_files_load(write):
    first, *others = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    assert load(write(first)).routes
    assert all(load(write(other)).providers for other in others)


@pytest.mark.parametrize("kind", [Provider, Model, Prices, Route, Retry, CircuitBreaker])
def test_the_manual_has_every_field(kind):
    names = attrs.fields_dict(kind).keys() - {"name"}
    assert {name for name in names if not re.search(rf"[`.]{name}[`.]", MANUAL)} == set()


def test_finishing_an_interrupted_answer_is_set_for_the_runtime_a_route_and_a_model(write):
    on = "retry = { interrupted = true }\n"
    text = on + R.replace("{}", "{ prefill = true }") + TIERS + on
    deployment = load(write(text))
    assert deployment.retry == deployment.routes[0].retry == Retry(interrupted=True)
    assert deployment.providers[0].models == (Model("m", prefill=True),)
    for name in ("interrupted", "prefill"):
        with pytest.raises(spectre.SpectreError, match=rf"\.{name}: must be true or false"):
            load(write(text.replace(f"{name} = true", f'{name} = "yes"')))
