import pytest

from spectre import CountBasis, Image, Message, SpectreError, TokenCount
from spectre.adapter import Bounds, Request
from tests.adapters.sglang.stand_in import MODEL, StandIn, open_adapter

RESTART = {"startup_time": {"load_weight": 3.5, "scheduler_e2e": 19.0}}


async def identify(server=(), model=(), name=MODEL, **wire):
    stand_in = StandIn()
    stand_in.replies["/server_info"].update(server)
    stand_in.replies["/model_info"].update(model)
    async with open_adapter(stand_in, **wire) as (adapter, _):
        return await adapter.identify(name, Bounds())


async def count(stand_in, content="Hi"):
    request = Request(
        model=MODEL, messages=(Message("user", content),), system="Be brief", cache_prefix=True
    )
    async with open_adapter(stand_in) as (adapter, server):
        return await adapter.count_tokens(adapter.compile(request), Bounds()), server.requests


async def test_identity_ignores_secrets_and_live_counters():
    facts = await identify()
    assert list(facts) == ["version", "profile", "runtime_sha256"]
    assert (facts["version"], facts["profile"]) == ("1.0.1", "dense")
    assert await identify({"api_key": "other", "internal_states": [], "port": 1}) == facts


@pytest.mark.parametrize("wire", [{}, {"deployment": "r1"}])
@pytest.mark.parametrize(
    "change",
    [
        {"model": {"weight_version": "2"}},
        {"model": {"model_path": "/weights/tuned"}},
        {"server": {"quantization": "fp8"}},
        {"server": {"chat_template": "chatml"}},
        {"server": {"enable_hierarchical_cache": True}},
    ],
)
async def test_identity_changes_with_what_decides_the_answers(change, wire):
    assert await identify(**change, **wire) != await identify(**wire)


async def test_only_a_named_deployment_keeps_its_identity_across_a_restart():
    assert await identify(RESTART) != await identify()
    named = await identify(deployment="r1")
    assert await identify(RESTART | {"random_seed": 5}, deployment="r1") == named
    assert await identify(deployment="r2") != named


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"name": "other"}, "unknown_model", MODEL),
        ({"model": {"is_generation": False}}, "invalid_provider", "--is-embedding"),
        ({"model": {"disaggregation_mode": "decode"}}, "invalid_provider", "prefill and decode"),
        ({"server": {"skip_tokenizer_init": True}}, "invalid_provider", "no tokenizer"),
        ({"server": {"allow_auto_truncate": True}}, "invalid_provider", "silently cut"),
        ({"server": {"enable_hisparse": True}}, "invalid_provider", "1.0.1, profile hisparse"),
        ({"profile": "hicache"}, "invalid_provider", "declared as hicache"),
        ({"profile": "sparse"}, "invalid_provider", "wire setting"),
        ({"server": {"version": "1\x1b[2J"}}, "provider_protocol_error", "version"),
        ({"model": {"is_generation": None}}, "provider_protocol_error", "is_generation"),
    ],
)
async def test_an_unsuitable_server_is_refused_with_the_reason(change, code, words):
    with pytest.raises(SpectreError, match=words) as caught:
        await identify(**change)
    assert caught.value.code == code
    assert "server-secret" not in str(caught.value)


async def test_the_server_counts_the_prompt_that_the_call_would_send():
    counted, [request] = await count(StandIn())
    assert counted == TokenCount(3, CountBasis.PROVIDER)
    assert (request.path, request.headers["authorization"]) == ("/tokenize", "Bearer k")
    assert [message["content"] for message in request.json["messages"]] == ["Be brief", "Hi"]
    assert "stream" not in request.json


async def test_a_prompt_with_an_image_is_not_counted():
    assert await count(StandIn(), [Image(data=b"png", media_type="image/png")]) == (None, [])


async def test_only_a_missing_tokenizer_endpoint_means_no_count():
    stand_in = StandIn()
    stand_in.statuses["/tokenize"] = 404
    assert (await count(stand_in))[0] is None
    stand_in.statuses["/tokenize"] = 401
    with pytest.raises(SpectreError) as caught:
        await count(stand_in)
    assert caught.value.code == "provider_auth_failed"


@pytest.mark.parametrize("reply", [{}, [], {"count": [3]}, {"count": -1}, {"count": True}, "<p>"])
async def test_a_malformed_count_is_a_protocol_error(reply):
    stand_in = StandIn()
    stand_in.replies["/tokenize"] = reply
    with pytest.raises(SpectreError) as caught:
        await count(stand_in)
    assert caught.value.code == "provider_protocol_error"
