import pytest

import spectre
from tests.adapters.sglang.stand_in import END, MODEL, TIERS, StandIn, answer, delta, open_user, sse

GPU = f"gpu/{MODEL}"


async def generate(frames, **options):
    async with open_user(StandIn(frames)) as (user, _):
        return await user.generate("Hi", model=GPU, **options)


async def failure(frames):
    with pytest.raises(spectre.SpectreError) as caught:
        await generate(frames)
    return caught.value


@pytest.mark.parametrize("suffix", ["", "/v1"])
async def test_a_call_is_one_request_that_asks_for_the_cache_report(suffix):
    async with open_user(StandIn(), suffix, cache_namespace="team") as (user, server):
        result = await user.generate("Hi", model=GPU, top_k=5, max_output_tokens=9)
    [request] = server.requests
    assert request.json == {
        "model": MODEL,
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 9,
        "top_k": 5,
        "return_cached_tokens_details": True,
        "cache_salt": "team",
    }
    assert (result.text, result.finish) == ("Héllo", "stop")
    assert (result.usage.cache_read_tokens, result.details) == (None, {})


async def test_a_call_may_choose_a_namespace_only_if_the_provider_has_none():
    options = {"model": GPU, "json_set": {"cache_salt": "mine"}}
    async with open_user(StandIn()) as (user, server):
        await user.generate("Hi", **options)
    assert server.requests[0].json["cache_salt"] == "mine"
    async with open_user(StandIn(), cache_namespace="team") as (user, server):
        with pytest.raises(spectre.SpectreError, match="cache_salt"):
            await user.generate("Hi", **options)
    assert server.requests == []


@pytest.mark.parametrize(("reported", "cached"), [(None, 28), (27, 27)])
async def test_cache_hits_reach_usage_and_details(reported, cached):
    result = await generate(answer(tiers=TIERS, reported=reported))
    usage = result.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens) == (40, 2, cached)
    assert usage.quality == "provider"
    assert result.details["cache"] == {
        "device_tokens": 16,
        "host_tokens": 8,
        "storage_tokens": 4,
        "storage_backend": "HiCacheFile",
    }


async def test_a_reported_miss_is_zero():
    result = await generate(answer(reported=0))
    assert (result.usage.cache_read_tokens, result.details) == (0, {})


async def test_cached_tokens_never_exceed_the_prompt():
    result = await generate(answer(tiers={"device": 41, "host": 0}))
    assert result.usage.cache_read_tokens == 40
    assert result.details == {"cache": {"device_tokens": 41, "host_tokens": 0}}


async def test_a_cost_limit_needs_no_prices():
    assert (await generate(answer(), budget=spectre.Budget(cost="0.01"))).text == "Héllo"


async def test_reasoning_and_tool_calls_come_through():
    call = {"id": "c1", "index": 0, "function": {"name": "add", "arguments": '{"a": 1}'}}
    frames = answer(delta(reasoning_content="Hm"), delta(tool_calls=[call]), finish="tool_calls")
    result = await generate(frames, tools=[spectre.Tool("add")])
    assert (result.reasoning, result.tool_calls[0].arguments) == ("Hm", {"a": 1})


async def test_an_abort_is_a_failure_though_the_stream_ends_in_order():
    error = await failure(answer(finish="abort", tiers=TIERS))
    assert (error.code, error.partial_text) == ("provider_error", "Héllo")
    assert '"abort"' in error.message


async def test_an_abort_with_a_status_keeps_the_servers_words():
    report = {"object": "error", "message": "KV cache is full", "code": 503}
    error = await failure([*answer()[:2], sse({"error": report}), *answer()[-2:]])
    assert error.code == "provider_unavailable"
    assert "KV cache is full" in error.message


@pytest.mark.parametrize("ending", ["end", "cut"])
async def test_a_cut_answer_is_never_a_success(ending):
    error = await failure([*answer()[:3], lambda reply: getattr(reply, ending)()])
    assert (error.code, error.partial_text) == ("provider_truncated", "Héllo")


async def test_cancelling_hangs_up():
    frames = [*answer()[:2], lambda reply: reply.hung_up(), END]
    async with open_user(StandIn(frames)) as (user, server):
        async with await user.stream("Hi", model=GPU) as stream:
            async for event in stream:
                if event.kind == "delta":
                    await stream.cancel()
        await server.all_closed()
    assert (event.kind, event.remote_status) == ("cancelled", "closed")


async def test_a_document_is_refused_before_anything_is_sent():
    document = spectre.File(data=b"%PDF-", media_type="application/pdf")
    async with open_user(StandIn()) as (user, server):
        with pytest.raises(spectre.SpectreError, match=r"content\[1\].*takes no documents"):
            await user.generate([spectre.Message("user", ["Read", document])], model=GPU)
    assert server.requests == []
