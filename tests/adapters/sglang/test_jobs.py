import pytest

import spectre
from tests.adapters.sglang.stand_in import MODEL, TIERS, StandIn, answer, open_runtime


def job(**more):
    return spectre.Job(task="greet", revision="1", model=f"gpu/{MODEL}", input="Hi", **more)


def calls(server):
    return sum(request.path == "/v1/chat/completions" for request in server.requests)


async def test_an_answer_is_reused_until_the_weights_are_updated():
    stand_in = StandIn(answer(tiers=TIERS))
    reusable = job(reuse_for=60, instructions="Be brief", cache_mode="prefix", max_cost="0.01")
    async with open_runtime(stand_in) as (runtime, server):
        first, second = await runtime.run_job(reusable), await runtime.run_job(reusable)
        assert (first.reused, second.reused, calls(server)) == (False, True, 1)
        assert second.result.details["cache"]["host_tokens"] == 8
        stand_in.replies["/model_info"]["weight_version"] = "2"
        third = await runtime.run_job(reusable)
        assert (third.reused, calls(server)) == (False, 2)
    assert first.fingerprint == second.fingerprint != third.fingerprint


async def test_the_servers_count_stops_a_job_that_is_too_long():
    stand_in = StandIn()
    stand_in.replies["/tokenize"]["count"] = 5000
    async with open_runtime(stand_in) as (runtime, server):
        with pytest.raises(spectre.SpectreError, match="5000 tokens"):
            await runtime.run_job(job(max_input_tokens=4000))
    assert calls(server) == 0


async def test_an_unsuitable_server_is_sent_no_job():
    async with open_runtime(StandIn(), profile="hicache") as (runtime, server):
        with pytest.raises(spectre.SpectreError, match="declared as hicache"):
            await runtime.run_job(job())
    assert calls(server) == 0
