"""The bill of a call that stops after the provider has searched, and what a search reserves."""

import itertools
import json
from decimal import Decimal

import httpx
import pytest
import trio

import spectre
from spectre import Allowance, Budget, Model, Prices, SpectreError, WebSearch
from spectre.adapter import Bounds, Endpoint
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from tests.adapters.test_search import (
    CLAUDE,
    GEMINI,
    GPT,
    NOVA,
    ROUTED,
    URL,
    found,
    recorded,
    search,
    search_call,
)
from tests.support import clouds, responses
from tests.support.cluster import open_cluster
from tests.support.fake import Fake
from tests.support.recordings import RECORDED, REQUEST, decode, sse
from tests.support.vendors import answering, preset

PRICES = Prices(input=1, output=0, fees={"web_search": "0.01"})
OPTIONS = {"tools": [WebSearch()], "retry": spectre.Retry(max_attempts=1)}
GROQ = "groq/compound"
SEARCH_MODEL = "openai/gpt-4o-search-preview"
FAILURE = {"type": "web_search_tool_result_error", "error_code": "unavailable"}


def claude_blocks(*blocks):
    usage = {"input_tokens": 9, "output_tokens": 1}
    events = [{"type": "message_start", "message": {"id": "m", "usage": usage}}]
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    return sse(*events)


def claude_end(searches):
    usage = {"input_tokens": 500, "output_tokens": 5}
    usage["server_tool_use"] = {"web_search_requests": searches}
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    return sse(end, {"type": "message_stop"})


def done(item):
    return responses.event("output_item.done", item=item)


def begun(id, place):
    item = {"type": "web_search_call", "id": id, "status": "in_progress"}
    return responses.event("output_item.added", item=item, output_index=place)


def chunk(model="m", **delta):
    return {"id": "r", "model": model, "choices": [{"delta": delta, "finish_reason": None}]}


def chat_end(searches):
    usage = {"prompt_tokens": 500, "completion_tokens": 5}
    usage["server_tool_use_details"] = {"web_search_requests": searches}
    return sse({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}, b"[DONE]")


def gemini_chunk(part, prompt, **candidate):
    usage = {"promptTokenCount": prompt, "candidatesTokenCount": 5}
    return sse(
        {"candidates": [{"content": {"parts": [part]}, **candidate}], "usageMetadata": usage}
    )


def gpt_end(searches):
    usage = {"input_tokens": 500, "output_tokens": 5}
    return responses.ending(usage=usage, tool_usage={"web_search": {"num_requests": searches}})


CREATED = responses.event("created", response={"id": "resp"})
PAGE_OPENED = search_call("c") | {"action": {"type": "open_page"}}
GOOGLE_CALL = {"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["a", "b", ""]}}}
NOVA_CALL = {"toolUseId": "s", "name": "nova_grounding", "type": "server_tool_use"}
# For each model: a beginning with no text, the searches that it shows, and an end that counts one.
STREAMS = {
    CLAUDE: (
        claude_blocks(
            *(search("a"), found("a"), search("b"), found("b")),
            *(search("c"), found("c") | {"content": FAILURE}),
        ),
        2,
        claude_end(1),
    ),
    GPT: (
        sse(CREATED, done(search_call("a")), done(search_call("b")), done(PAGE_OPENED)),
        2,
        sse(gpt_end(1)),
    ),
    GEMINI: (
        gemini_chunk(GOOGLE_CALL, 9),
        2,
        gemini_chunk(
            {"text": "Six."},
            500,
            finishReason="STOP",
            groundingMetadata={"webSearchQueries": ["c"]},
        ),
    ),
    NOVA: (
        clouds.BEGINNING + clouds.start(0, toolUse=NOVA_CALL) + clouds.stop(0),
        1,
        clouds.event("messageStop", stopReason="end_turn")
        + clouds.event("metadata", usage={"inputTokens": 500, "outputTokens": 5}),
    ),
    ROUTED: (
        sse(chunk(annotations=[{"type": "url_citation", "url_citation": {"url": URL}}])),
        1,
        chat_end(1),
    ),
    GROQ: (
        sse(*(chunk(executed_tools=[{"index": n, "type": "search"}]) for n in (0, 0, 1))),
        2,
        chat_end(1),
    ),
    SEARCH_MODEL: (sse(chunk("gpt-4o-search-preview", role="assistant")), 1, chat_end(1)),
}


def priced(model):
    return preset(model, models=[Model(model.partition("/")[2], prices=PRICES)])


def options(model):
    return OPTIONS | {"model": model} | ({"tools": []} if model in (GROQ, SEARCH_MODEL) else {})


class Stalling(httpx.AsyncByteStream):
    def __init__(self, beginning):
        self._beginning = beginning

    async def __aiter__(self):
        yield self._beginning
        await trio.sleep_forever()


def stalling(model):
    return httpx.Response(200, stream=Stalling(STREAMS[model][0]))


def check_bill(usage, model):
    searches = STREAMS[model][1]
    assert usage.parts == {"web_search": searches}
    assert usage.cost == Decimal("0.01") * searches + Decimal(usage.input_tokens) / 10**6
    # Gemini counts tokens in every chunk, so nothing of its input is estimated.
    assert usage.input_tokens // 10_000 == (0 if model == GEMINI else searches)


@pytest.mark.parametrize("model", STREAMS)
async def test_a_cut_call_pays_for_the_searches_that_it_showed(model):
    async with answering(priced(model), STREAMS[model][0]) as (user, _):
        with pytest.raises(SpectreError) as caught:
            await user.generate("hi", **options(model))
        spending = await user.spending()
    check_bill(caught.value.usage, model)
    assert (spending.spent.cost, spending.held.cost) == (caught.value.usage.cost, 0)


@pytest.mark.parametrize("model", STREAMS)
async def test_a_cancelled_call_pays_for_the_searches_that_it_showed(model, autojump_clock):
    async with answering(priced(model), stalling(model)) as (user, _):
        run = await user.start("hi", **options(model))
        await trio.sleep(1)
        await run.cancel()
        usage = (await run.status()).usage
    check_bill(usage, model)
    assert usage.quality == "estimated"


@pytest.mark.parametrize("model", STREAMS)
async def test_the_searches_of_a_call_are_billed_after_its_worker_crashed(model, autojump_clock):
    transport = httpx.MockTransport(lambda _: stalling(model))
    async with (
        httpx.AsyncClient(transport=transport) as client,
        open_cluster(Fake(), providers=[priced(model)], http_client=client) as cluster,
    ):
        first = await cluster.worker()
        await first.runtime.instance().start("hi", run_id="r", **options(model))
        await trio.sleep(5)
        await first.crash()
        run = (await cluster.worker()).runtime.instance().run("r")
        with pytest.raises(SpectreError):
            await run.result()
        check_bill((await run.status()).usage, model)


@pytest.mark.parametrize("model", STREAMS)
async def test_the_providers_totals_replace_what_the_stream_showed(model):
    beginning, _, end = STREAMS[model]
    async with answering(priced(model), beginning + end) as (user, _):
        usage = (await user.generate("hi", **options(model))).usage
    assert (usage.parts, usage.input_tokens) == ({"web_search": 1}, 500)
    assert (usage.cost, usage.quality) == (Decimal("0.0105"), "provider")


@pytest.mark.parametrize(
    ("model", "end"), [(CLAUDE, claude_end(0)), (GPT, sse(gpt_end(0))), (ROUTED, chat_end(0))]
)
async def test_a_total_of_no_searches_replaces_it_too(model, end):
    async with answering(priced(model), STREAMS[model][0] + end) as (user, _):
        usage = (await user.generate("hi", **options(model))).usage
    assert (usage.parts, usage.cost) == ({}, Decimal("0.0005"))


FAILED = found("b") | {"content": FAILURE}
OPENED = done(PAGE_OPENED) | {"output_index": 1}


@pytest.mark.parametrize(
    ("model", "beginning", "searches"),
    [
        (CLAUDE, claude_blocks(search("a")), 1),
        (CLAUDE, claude_blocks(search("a"), search("b"), found("a")), 2),
        (CLAUDE, claude_blocks(search("a"), search("b"), found("a"), FAILED), 1),
        (CLAUDE, claude_blocks(search("b"), FAILED), 0),
        (GPT, sse(CREATED, begun("a", 0)), 1),
        (GPT, sse(CREATED, begun("a", 0), begun("b", 1)), 2),
        (GPT, sse(CREATED, begun("a", 0), begun("c", 1), OPENED), 1),
        (GPT, sse(CREATED, begun("c", 1), OPENED), 0),
    ],
)
async def test_a_search_is_billed_while_it_runs_and_not_once_it_proves_free(
    model, beginning, searches, autojump_clock
):
    stalled = httpx.Response(200, stream=Stalling(beginning))
    async with answering(priced(model), stalled) as (user, _):
        run = await user.start("hi", **options(model))
        await trio.sleep(1)
        await run.cancel()
        usage = (await run.status()).usage
    assert usage.parts.get("web_search", 0) == searches
    assert usage.cost == Decimal("0.01") * searches + Decimal(usage.input_tokens) / 10**6


CLAUDE_UNCOUNTED = claude_end(None)
GPT_UNCOUNTED = sse(responses.ending(usage={"input_tokens": 500, "output_tokens": 5}))


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (CLAUDE, claude_blocks(search("a")) + CLAUDE_UNCOUNTED),
        (GPT, sse(CREATED, begun("a", 0)) + GPT_UNCOUNTED),
    ],
)
async def test_a_search_that_a_whole_reply_never_ran_is_free(model, reply):
    async with answering(priced(model), reply) as (user, _):
        usage = (await user.generate("hi", **options(model))).usage
    assert (usage.parts, usage.cost, usage.quality) == ({}, Decimal("0.0005"), "provider")


async def test_a_providers_error_after_a_search_is_not_free():
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    async with answering(priced(CLAUDE), STREAMS[CLAUDE][0] + sse(error)) as (user, _):
        with pytest.raises(SpectreError) as caught:
            await user.generate("hi", **options(CLAUDE))
    check_bill(caught.value.usage, CLAUDE)


def test_a_resumed_response_counts_on_from_its_cursor():
    dialect = OpenAIResponsesAdapter(
        Endpoint(name="p", base_url="http://127.0.0.1", background=True)
    )
    frames = responses.numbered([CREATED, *(done(search_call(id)) for id in "abc"), gpt_end(0)])
    decoder = dialect.decoder(dialect.compile(REQUEST), Bounds(), None)
    decoder.feed(sse(*frames[:3]))
    cursor = decoder.cursor()
    assert decode(dialect, sse(frames[3]), cursor=cursor).usage == {"parts": {"web_search": 3}}
    ending = decode(dialect, sse(frames[4] | {"sequence_number": 3}), cursor=cursor)
    assert ending.events[0].usage.parts == {"web_search": 0}


async def test_the_input_of_searches_is_held_and_given_back(autojump_clock):
    async with answering(priced(CLAUDE), stalling(CLAUDE)) as (user, _):
        await user.set_allowance(Allowance(cost=1, total_tokens=100_000))
        search = {"model": CLAUDE, "max_output_tokens": 100}
        with pytest.raises(SpectreError, match="lower the search's max_uses"):
            await user.generate("hi", tools=[WebSearch(max_uses=4)], **search)
        run = await user.start("x" * 4000, tools=[WebSearch(max_uses=3)], **search)
        held = (await user.spending()).held
        await run.cancel()
        after = (await user.spending()).held
    # Four readings of a prompt of about 1,000 tokens, and six of a search's results.
    assert 64_100 <= held.total_tokens < 64_200
    assert held.cost == Decimal("0.03") + Decimal(held.total_tokens - 100) / 10**6
    assert (after.total_tokens, after.cost) == (0, 0)


@pytest.mark.skipif(not RECORDED.is_dir(), reason=f"no recordings in {RECORDED}")
@pytest.mark.parametrize(
    ("model", "name", "searches"),
    [
        (CLAUDE, "anthropic/anthropic-7d01072ce0", 1),
        (CLAUDE, "anthropic/anthropic-a4da1141fd", 2),
        # The provider counts 10, but only its end says that the last one never ran.
        (CLAUDE, "anthropic/anthropic-607c7ce5bf", 11),
        (CLAUDE, "anthropic/anthropic-a8bdc2ebdb", 5),
        (GPT, "openai-responses/openai-1c7018c120", 7),
        (GEMINI, "gemini/google-6725a6cc14", 1),
        (ROUTED, "openai-chat/openrouter-d063e9b63e", 1),
    ],
)
async def test_a_recorded_stream_without_its_end_has_the_providers_count(model, name, searches):
    ends = ('"message_delta"', '"response.completed"', '"groundingMetadata"', '"prompt_tokens"')
    frames = itertools.takewhile(
        lambda frame: not any(end in json.dumps(frame) for end in ends), recorded(name)[1]
    )
    cut = [frame for frame in frames if '"finish_reason": "stop"' not in json.dumps(frame)]
    async with answering(priced(model), sse(*cut)) as (user, _):
        with pytest.raises(SpectreError) as caught:
            await user.generate("hi", **options(model))
    assert caught.value.usage.parts == {"web_search": searches}


async def test_a_budget_on_input_counts_what_searches_may_find():
    async with answering(priced(CLAUDE)) as (user, sent):
        with pytest.raises(SpectreError, match=r"needs 100\d\d"):
            await user.generate(
                "hi", model=CLAUDE, tools=[WebSearch(max_uses=1)], budget=Budget(input_tokens=9000)
            )
    assert sent == []
