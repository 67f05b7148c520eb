"""Options that only some dialects have, patches for one provider, and what they do to a bill."""

from decimal import Decimal

import pytest

import spectre
from spectre import Budget, Model, Prices, Provider, Route, Tier, Tool
from tests.support.chat import answer
from tests.support.explaining import APIS, explain, lab, lines
from tests.support.fake import raised
from tests.support.server import serve

TOOLS = [Tool("t")]
PRICED = Model("m", prices=Prices(input="1", output="1"))


@pytest.mark.parametrize(
    ("option", "value", "fates"),
    [
        ("parallel_tool_calls", False, "native native native rejected rejected"),
        ("service_tier", "flex", "native native native native rejected"),
        ("verbosity", "low", "native native rejected rejected rejected"),
        ("safety_identifier", "u1", "native native native dropped dropped"),
        ("max_tool_calls", 3, "rejected native rejected rejected rejected"),
    ],
)
async def test_an_option_changes_the_body_exactly_where_it_is_native(option, value, fates):
    for api, fate in zip(APIS, fates.split(), strict=True):
        plain = await explain("lab/m", "hi", lab(api), tools=TOOLS)
        found = await explain("lab/m", "hi", lab(api), tools=TOOLS, **{option: value})
        assert option in lines(found, fate), api
        assert (found.body not in (None, plain.body)) == (fate == "native"), api


@pytest.mark.parametrize("api", APIS)
async def test_one_call_at_a_time_holds_by_itself_without_tools(api):
    found = await explain("lab/m", "hi", lab(api), parallel_tool_calls=False)
    assert found.body == (await explain("lab/m", "hi", lab(api))).body


async def test_a_vendor_that_lacks_an_option_is_not_sent_it():
    found = await explain("mistral/m", safety_identifier="u1")
    assert (lines(found), "u1" in str(found.body)) == (["safety_identifier"], False)
    assert lines(await explain("groq/m", verbosity="low"), "rejected") == ["verbosity"]


async def test_a_patch_for_one_provider_reaches_no_other_target():
    route = Route("r", [Tier("all", ["kimi/m", "mistral/m"])])
    patches = {"json_set": {"a": 1, "b": 1}, "json_set_for": {"kimi": {"b": 2, "c.d": 3}}}
    async with spectre.open_runtime(routes=[route]) as runtime:
        kimi = runtime.explain("hi", route="r", **patches)
    [mistral] = kimi.alternatives
    assert [kimi.body.get(key) for key in "abc"] == [1, 2, {"d": 3}]
    assert [mistral.body.get(key) for key in "abc"] == [1, 1, None]
    assert (lines(kimi), lines(mistral)) == ([], ["json_set_for.kimi"])
    assert "json_set_for.kimi.c.d" in lines(kimi, "native")


async def test_a_patch_for_one_provider_has_the_same_rules():
    found = await explain("kimi/m", json_set_for={"kimi": {"model": "other"}})
    assert lines(found, "rejected") == ["json_set_for.kimi"]
    found = await explain("kimi/m", seed=1, json_set_for={"kimi": {"seed": 2}})
    assert lines(found, "rejected") == ["json_set_for.kimi.seed"]
    with pytest.raises(spectre.SpectreError, match="each provider's name"):
        await explain("kimi/m", json_set_for={"thinking.type": "enabled"})


@pytest.mark.parametrize("key", ["Model", "OPTIONS.num_predict", "Think", "option\u017f.num_ctx"])
async def test_a_reserved_field_is_refused_in_any_letter_case(key):
    assert lines(await explain("ollama/m", json_set={key: 1}), "rejected") == ["json_set"]


async def test_a_route_passes_over_a_model_that_gives_no_text():
    models = [Model("painter", outputs=["image"]), Model("writer", outputs=["text", "image"])]
    route = Route("r", [Tier("all", ["lab/painter", "lab/writer"])])
    async with spectre.open_runtime(providers=[lab(models=models)], routes=[route]) as runtime:
        found = runtime.explain("hi", route="r")
    assert found.model == "lab/writer"
    assert "without text output" in found.alternatives[0].error.message


async def attempt(api="openai-chat", wire=None, model=PRICED, **options):
    """The error of a call to a server that refuses it, and the bodies that reached the server."""

    async def refuse(request, reply):
        await reply.send(b'data: {"error": {"message": "no"}}\n\n')

    async with serve(refuse) as server:
        provider = Provider("lab", api=api, base_url=server.url, models=[model], wire=wire or {})
        async with spectre.open_runtime(providers=[provider]) as runtime:
            once = spectre.Retry(max_attempts=1)
            call = runtime.instance().generate("hi", model="lab/m", retry=once, **options)
            error = await raised(call)
    return error, [request.json for request in server.requests]


@pytest.mark.parametrize(
    ("api", "patch"),
    [
        ("anthropic", {"fallbacks": [{"model": "dearer"}]}),
        ("anthropic", {"mcp_servers": [{"url": "https://x.invalid"}]}),
        ("anthropic", {"context_management.edits": [{"type": "compact_20260112"}]}),
        ("openai-responses", {"models": ["dearer"]}),
        ("openai-chat", {"best_of": 8}),
        ("openai-chat", {"Best_Of": 8}),
        ("openai-chat", {"web_search_options": {}}),
        ("openai-chat", {"search_parameters.mode": "on"}),
        ("openai-chat", {"search_parameters": {"return_citations": False}}),
        ("openai-chat", {"plugins": [{"id": "web"}]}),
        ("openai-chat", {"plugins": [{"id": "response-healing"}, {"id": "web"}]}),
    ],
)
async def test_a_field_that_buys_more_is_refused_only_under_a_limit(api, patch):
    error, sent = await attempt(api, json_set=patch, budget=Budget(cost=1))
    assert (error.code, error.dispatch, sent) == ("price_required", "not_sent", [])
    assert next(iter(patch)).partition(".")[0].lower() in error.message
    error, sent = await attempt(api, {"extra_body": patch}, budget=Budget(total_tokens=9999))
    assert (error.code, sent) == ("budget_exhausted", [])
    _, sent = await attempt(api, json_set=patch, budget=Budget(attempts=1))
    assert len(sent) == 1


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"service_tier": "priority"}, False),
        ({"json_set": {"inference_geo": "us"}}, False),
        ({"json_set": {"cache_control": {"type": "ephemeral", "ttl": "1h"}}}, False),
        ({"service_tier": "flex"}, True),
        ({"json_set": {"cache_control": {"type": "ephemeral"}}}, True),
        ({"json_set": {"best_of": 1, "enable_search": False, "plugins": []}}, True),
        ({"json_set": {"plugins": [{"id": "response-healing"}]}}, True),
        ({"json_set": {"plugins": [{"id": "web", "enabled": False}]}}, True),
        ({"json_set": {"search_parameters": {"mode": "off", "return_citations": True}}}, True),
        ({"json_set_for": {"other": {"best_of": 8}}}, True),
        ({"service_tier": "priority", "wire": {"allow_unpriced": ["service_tier"]}}, True),
        ({"service_tier": "priority", "budget": Budget(total_tokens=9999)}, True),
    ],
)
async def test_other_prices_are_refused_under_a_limit_on_cost(options, passes):
    error, sent = await attempt(**{"budget": Budget(cost=1)} | options)
    assert (len(sent), error.code == "price_required") == (int(passes), not passes)


async def test_a_route_goes_past_a_target_whose_patch_cannot_be_reserved():
    async with serve(answer("ok")) as server:
        providers = [
            Provider(name, api="openai-chat", base_url=server.url, models=[PRICED]) for name in "ab"
        ]
        route = Route("r", [Tier("all", ["a/m", "b/m"])])
        async with spectre.open_runtime(providers=providers, routes=[route]) as runtime:
            result = await runtime.instance().generate(
                "hi", route="r", json_set_for={"a": {"best_of": 8}}, budget=Budget(cost=1)
            )
    assert [(one.model, one.error) for one in result.attempts] == [
        ("a/m", "price_required"),
        ("b/m", None),
    ]


@pytest.mark.parametrize("patch", [{"thinking_budget": 900}, {"thinking.budget_tokens": 900}])
async def test_a_patched_thinking_budget_is_reserved_on_top_of_the_cap(patch):
    budget = Budget(output_tokens=1000)
    for asked, cap in (None, 100), (60, 60):
        _, [body] = await attempt(json_set=patch, budget=budget, max_output_tokens=asked)
        assert body["max_tokens"] == cap
    error, sent = await attempt(json_set=patch, budget=budget, max_output_tokens=101)
    assert (error.code, sent) == ("budget_exhausted", [])
    error, sent = await attempt(json_set=patch, budget=Budget(cost=Decimal("0.0009")))
    assert (error.code, sent) == ("budget_exhausted", [])
    _, [body] = await attempt(json_set=patch)
    assert "max_tokens" not in body


@pytest.mark.parametrize(("most", "cap"), [(None, 16_384), (10_000, 10_000)])
async def test_the_default_cap_makes_room_for_a_thinking_budget(most, cap):
    budget = Budget(cost=1, output_tokens=most, attempts=1)
    _, [body] = await attempt("anthropic", reasoning_effort="8192", budget=budget)
    assert (body["thinking"]["budget_tokens"], body["max_tokens"]) == (8192, cap)
