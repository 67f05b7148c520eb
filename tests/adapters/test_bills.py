"""What each dialect reports of a bill: its parts, its tier, and the model and id to match it by."""

import json
from decimal import Decimal

import pytest
from anthropic.types.beta import BetaUsage
from google.genai.types import GenerateContentResponse
from hypothesis import given
from mistralai.client.models import TranscriptionResponse, UsageInfo
from openai.types import CompletionUsage
from openai.types.audio import Transcription

import spectre
from spectre import Quality, Usage
from spectre.adapter import Endpoint, ProviderStarted, ProviderUsage
from spectre_adapters.bedrock import BedrockAdapter
from spectre_adapters.http import Frame, FrameDecoder, usage_of
from tests.adapters.test_hooks import adapter
from tests.support import clouds, responses
from tests.support.clouds import offline  # noqa: F401
from tests.support.recordings import JSON_VALUES, RECORDED, decode, load, recordings, sse
from tests.support.server import serve

BEDROCK = BedrockAdapter(Endpoint(name="p", wire={"region": "us-east-1"}))
APIS = {"openai": "openai-chat", "mistral": "openai-chat"}


def chat(prompt=100, completion=10, *, delta=None, head=None, **usage):
    head = {"id": "r-1", "model": "served"} | (head or {})
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, **usage}
    choice = {"delta": {"content": "Hi"} | (delta or {}), "finish_reason": "stop"}
    return sse(head | {"choices": [choice]}, {"choices": [], "usage": usage}, b"[DONE]")


def response(*items, streamed=(), **fields):
    created = {"id": "r-1", "model": "served", "service_tier": "priority"}
    return sse(
        responses.event("created", response=created),
        *(responses.event("output_item.done", item=item) for item in streamed),
        responses.ending(*items, responses.message("Hi"), **fields),
    )


def claude(first=None, **last):
    first = {"input_tokens": 100, "output_tokens": 1} | (first or {})
    return sse(
        {"type": "message_start", "message": {"id": "r-1", "model": "served", "usage": first}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 10, **last},
        },
        {"type": "message_stop"},
    )


def gemini(grounding=None, model="served", **usage):
    candidate = {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}
    return {
        "responseId": "r-1",
        "modelVersion": model,
        "candidates": [candidate | ({"groundingMetadata": grounding} if grounding else {})],
        "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 10, **usage},
    }


def converse(*blocks, usage=None, **metadata):
    usage = {"inputTokens": 5, "outputTokens": 2} | (usage or {})
    end = clouds.event("messageStop", stopReason="end_turn")
    end += clouds.event("metadata", usage=usage, **metadata)
    return clouds.BEGINNING + b"".join(blocks) + clouds.delta(9, text="Hi") + end


def shares(**tokens):
    return [{"modality": modality, "tokenCount": count} for modality, count in tokens.items()]


def search(id, action="search", status="completed"):
    return {"type": "web_search_call", "id": id, "status": status, "action": {"type": action}}


def read(api, body):
    outcome = decode(BEDROCK if api == "bedrock" else adapter(api), body)
    assert (outcome.text, outcome.code) == ("Hi", None)
    return outcome


async def called(address, body, *, api=None, method="generate", prompt="Hello", **options):
    """The result of a call that a loopback server answers with `body`, at published prices."""
    name = address.partition("/")[0]
    kind = "text/event-stream" if isinstance(body, bytes) else "application/json"

    async def handler(request, reply):
        await reply.whole(200, body, {"content-type": kind})

    async with serve(handler) as server:
        provider = spectre.Provider(
            name, api=api or APIS.get(name, name), base_url=server.url, api_key="k"
        )
        async with spectre.open_runtime(providers=[provider], prices="genai-prices") as runtime:
            return await getattr(runtime.instance(), method)(prompt, model=address, **options)


AUDIO = {"audio_tokens": 9_900, "cached_tokens": 0}
HOUR = {
    "input_tokens": 0,
    "cache_creation_input_tokens": 100_000,
    "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100_000},
    "output_tokens": 0,
}
SILENT_HOUR = sse(
    {"type": "message_start", "message": {"id": "r-1", "model": "served", "usage": HOUR}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}},
    {"type": "message_stop"},
)
SEARCHED = {"web_search_requests": 2, "web_fetch_requests": 5}


@pytest.mark.parametrize(
    ("address", "body", "cost"),
    [
        (
            "gemini/gemini-3.1-pro-preview",
            sse(gemini(promptTokenCount=300_000, candidatesTokenCount=2_000)),
            "1.236",
        ),
        (
            "anthropic/claude-sonnet-4-5",
            claude({"input_tokens": 300_000}, output_tokens=2_000),
            "1.845",
        ),
        ("openai/gpt-audio", chat(10_000, 100, prompt_tokens_details=AUDIO), "0.31805"),
        ("anthropic/claude-opus-5-5", SILENT_HOUR, "0.80"),
        # $3 and $15 for a million tokens, and a cent for a search.
        ("anthropic/claude-sonnet-4-5", claude(server_tool_use=SEARCHED), "0.02045"),
        # $2 and $12 for a million tokens, and $14 for a thousand queries.
        ("gemini/gemini-3.1-pro-preview", sse(gemini({"webSearchQueries": ["a", "b"]})), "0.02832"),
    ],
    ids=["long gemini", "long claude", "audio", "one-hour cache", "search", "grounding"],
)
async def test_cost_is_the_published_one(address, body, cost):
    result = await called(address, body)
    assert (result.usage.cost, result.usage.quality) == (Decimal(cost), "provider")
    assert (result.served_model, result.response_id) == ("served", "r-1")


async def test_search_of_a_response_is_billed():
    plain, searched = [
        (await called("openai/gpt-5", response(*items), api="openai-responses")).usage
        for items in ([], [search("a"), search("b", "open_page")])
    ]
    assert (searched.cost - plain.cost, searched.quality) == (Decimal("0.01"), "provider")


async def test_call_that_asked_for_priority_is_billed_in_the_tier_that_served_it():
    served, downgraded, plain = [
        (await called("openai/gpt-5", chat(head={"service_tier": tier}), service_tier=asked)).usage
        for asked, tier in [("priority", "priority"), ("priority", "default"), (None, "default")]
    ]
    assert downgraded == plain
    assert (served.service_tier, served.cost) == ("priority", 2 * plain.cost)


async def test_tool_with_no_price_makes_the_bill_an_estimate():
    image = {"type": "image_generation_call", "id": "i", "status": "completed"}
    usage = (await called("openai/gpt-5", response(image), api="openai-responses")).usage
    assert (usage.unpriced, usage.quality) == (("image_generation",), "estimated")


MISTRAL = {
    "prompt_audio_seconds": 60,
    "prompt_tokens": 10,
    "completion_tokens": 20,
    "total_tokens": 780,
    "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 750},
}


async def test_mistral_bills_audio_by_its_seconds_and_not_as_tokens():
    UsageInfo.model_validate(MISTRAL)
    address = "mistral/voxtral-small-24b-2507"
    heard = (await called(address, chat(**MISTRAL))).usage
    plain = (await called(address, chat(10, 20))).usage
    assert (heard.input_tokens, heard.output_tokens, heard.audio_seconds) == (10, 20, 60)
    assert (heard.cost - plain.cost, heard.quality) == (Decimal("0.004"), "provider")


async def transcribed(address, body):
    sound = spectre.File(data=b"RIFF", media_type="audio/wav", name="a.wav")
    return await called(address, body, method="transcribe", prompt=sound)


async def test_mistral_bills_a_transcription_by_its_seconds():
    body = {"model": "voxtral-mini-2602", "text": "Hi", "language": None, "usage": MISTRAL}
    TranscriptionResponse.model_validate(body)
    result = await transcribed("mistral/voxtral-mini-2602", body)
    assert result.usage == Usage(audio_seconds=60, cost="0.003")
    assert result.served_model == "voxtral-mini-2602"


@pytest.mark.parametrize(
    ("audio", "billed", "quality"),
    [(90, 90, "provider"), (0, 100, "estimated"), ("x", 100, "estimated")],
)
async def test_transcription_reports_its_audio_tokens(audio, billed, quality):
    usage = {"type": "tokens", "input_tokens": 100, "output_tokens": 5, "total_tokens": 105}
    body = {"text": "Hi", "usage": usage | {"input_token_details": {"audio_tokens": audio}}}
    if quality == "provider":
        Transcription.model_validate(body)
    usage = (await transcribed("openai/gpt-4o-transcribe", body)).usage
    assert (usage.parts, usage.quality) == ({"input_audio": billed}, quality)


@pytest.mark.parametrize(
    ("address", "body", "named"),
    [
        ("openai/e", {"id": "r-1", "model": "s", "data": [{"embedding": [1]}]}, ("s", "r-1")),
        ("openai/e", {"id": 7, "model": ["s"], "data": [{"embedding": [1]}]}, (None, None)),
        ("ollama/e", {"model": "s", "embeddings": [[1]]}, ("s", None)),
    ],
)
async def test_embedding_names_its_model_and_id(address, body, named):
    result = await called(address, body, method="embed")
    assert (result.served_model, result.response_id) == named


def test_frames_have_the_shapes_of_the_vendors_sdks():
    CompletionUsage.model_validate(
        {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        | {"prompt_tokens_details": AUDIO}
    )
    claudes = BetaUsage.model_validate(HOUR | {"server_tool_use": SEARCHED, "speed": "fast"})
    chunk = gemini({"webSearchQueries": ["a"]}, cacheTokensDetails=shares(AUDIO=1))
    googles = GenerateContentResponse.model_validate(chunk)
    assert claudes.cache_creation.ephemeral_1h_input_tokens == 100_000
    assert googles.usage_metadata.cache_tokens_details[0].token_count == 1


CODE = {"type": "code_interpreter_call", "container_id": "c"}
GROQ = [{"index": 0, "type": "search"}, {"index": 1, "type": "python"}, {"index": 2, "type": "f"}]
QUERIES = {"webSearchQueries": ["", "a", "b", "a"]}
PARTS = {
    "chat, zeros": ("openai-chat", chat(prompt_tokens_details={"audio_tokens": 0}), {}),
    "chat, media": (
        "openai-chat",
        chat(
            prompt_tokens_details={"audio_tokens": 10, "image_tokens": 20, "video_tokens": 30},
            completion_tokens_details={"audio_tokens": 4, "image_tokens": 5},
        ),
        {"input_audio": 10, "input_image": 20, "input_video": 30}
        | {"output_audio": 4, "output_image": 5},
    ),
    "chat, more audio than was not cached": (
        "openai-chat",
        chat(prompt_tokens_details={"audio_tokens": 90, "cached_tokens": 40}),
        {"input_audio": 60, "cache_read_audio": 30},
    ),
    "chat, audio in the total alone": (
        "openai-chat",
        chat(total_tokens=485, prompt_tokens_details={"audio_tokens": 375}),
        {"input_audio": 375},
    ),
    "openrouter": ("openai-chat", chat(server_tool_use_details=SEARCHED), {"web_search": 2}),
    "perplexity": ("openai-chat", chat(num_search_queries=3), {"web_search": 3}),
    "search model": ("openai-chat", chat(head={"model": "gpt-5-search-api"}), {"web_search": 1}),
    "groq": (
        "openai-chat",
        chat(delta={"executed_tools": GROQ * 2}),
        {"web_search": 1, "code_execution": 1},
    ),
    "responses, billed actions": (
        "openai-responses",
        response(
            search("a"), search("b"), search("c", "find_in_page"), search("d", status="failed")
        ),
        {"web_search": 2},
    ),
    "responses, renamed": (
        "openai-responses",
        response(search("a"), streamed=[search("b"), search("b")]),
        {"web_search": 1},
    ),
    "responses, only streamed": (
        "openai-responses",
        response(streamed=[{"type": "file_search_call", "id": "f"}, {"type": "mcp_call"}]),
        {"file_search": 1},
    ),
    "responses, one container": (
        "openai-responses",
        response(CODE | {"id": "a"}, CODE | {"id": "b"}),
        {"code_execution": 1},
    ),
    "responses, discounted": (
        "openai-responses",
        response(search("a"), tool_usage={"web_search": {"num_requests": 0}}),
        {},
    ),
    "responses, no tokens": (
        "openai-responses",
        response(search("a"), usage=None),
        {"web_search": 1},
    ),
    "xai": (
        "openai-responses",
        response(
            usage={"input_tokens": 5, "server_side_tool_usage_details": {"x_search_calls": 9}}
        ),
        {"x_search": 9},
    ),
    "anthropic, zeros in the last report": (
        "anthropic",
        claude(HOUR, cache_creation={"ephemeral_1h_input_tokens": 0}, server_tool_use=SEARCHED),
        {"cache_write_1h": 100_000, "web_search": 2},
    ),
    "anthropic, iterations": (
        "anthropic",
        claude(HOUR, iterations=[HOUR, HOUR | {"type": "advisor_message"}]),
        {"cache_write_1h": 200_000, "advisor": 1},
    ),
    "gemini, media": (
        "gemini",
        sse(
            gemini(
                cachedContentTokenCount=30,
                promptTokensDetails=shares(TEXT=10, AUDIO=50, IMAGE=15, VIDEO=25),
                cacheTokensDetails=shares(AUDIO=20, IMAGE=10),
                toolUsePromptTokenCount=7,
                toolUsePromptTokensDetails=shares(IMAGE=7),
                candidatesTokensDetails=shares(TEXT=1, IMAGE=6, AUDIO=3),
            )
        ),
        {"input_audio": 30, "cache_read_audio": 20, "input_image": 12, "input_video": 25}
        | {"output_image": 6, "output_audio": 3},
    ),
    "gemini, a cache that only the last chunk reports": (
        "gemini",
        sse(
            {"usageMetadata": {"promptTokenCount": 100, "promptTokensDetails": shares(AUDIO=50)}},
            gemini(
                cachedContentTokenCount=50,
                promptTokensDetails=shares(AUDIO=50),
                cacheTokensDetails=shares(AUDIO=50),
            ),
        ),
        {"cache_read_audio": 50},
    ),
    "gemini 3": ("gemini", sse(gemini(QUERIES, "gemini-3-flash")), {"web_search": 2}),
    "gemini 2.5": ("gemini", sse(gemini(QUERIES, "gemini-2.5-flash")), {"web_search": 1}),
    "gemini, grounding after the usage": (
        "gemini",
        sse(gemini(), {"candidates": [{"groundingMetadata": QUERIES}]}),
        {"web_search": 2},
    ),
    "maps": (
        "gemini",
        sse(gemini(QUERIES | {"groundingChunks": [{"maps": {"uri": "u"}}]})),
        {"maps_search": 2},
    ),
    "vertex retrieval": ("gemini", sse(gemini({"retrievalQueries": ["a", "b"]})), {"retrieval": 1}),
    "bedrock": (
        "bedrock",
        converse(
            clouds.start(0, toolUse={"type": "server_tool_use", "name": "nova_grounding"}),
            usage={
                "cacheWriteInputTokens": 30,
                "cacheDetails": [
                    {"ttl": "1h", "inputTokens": 20},
                    {"ttl": "5m", "inputTokens": 10},
                ],
            },
        ),
        {"cache_write_1h": 20, "web_search": 1},
    ),
}


@pytest.mark.parametrize(("api", "body", "parts"), PARTS.values(), ids=PARTS)
def test_parts_are_counted_as_the_vendor_bills_them(api, body, parts):
    assert read(api, body).usage.get("parts", {}) == parts


TIERS = [
    ("openai-chat", chat(), None),
    ("openai-chat", chat(head={"service_tier": "default"}), "default"),
    ("openai-chat", chat(head={"service_tier": ""}), None),
    ("openai-chat", chat(service_tier="Priority"), "priority"),
    ("openai-responses", response(service_tier="flex"), "flex"),
    ("openai-responses", response(service_tier="auto"), None),
    ("anthropic", claude({"service_tier": "standard"}), "standard"),
    ("anthropic", claude({"service_tier": "priority"}, speed="standard"), "priority"),
    ("anthropic", claude({"speed": "fast"}, service_tier="standard"), "fast"),
    ("gemini", sse(gemini(serviceTier="flex")), "flex"),
    ("gemini", sse(gemini(trafficType="ON_DEMAND")), "standard"),
    ("gemini", sse(gemini(trafficType="ON_DEMAND_FLEX")), "flex"),
    ("gemini", sse(gemini(trafficType="PROVISIONED_THROUGHPUT")), "provisioned_throughput"),
    ("gemini", sse(gemini(trafficType="TRAFFIC_TYPE_UNSPECIFIED")), None),
    ("gemini", sse({"usageMetadata": {"trafficType": "ON_DEMAND_PRIORITY"}}, gemini()), "priority"),
    ("bedrock", converse(serviceTier={"type": "default"}), "default"),
    ("bedrock", converse(performanceConfig={"latency": "optimized"}), "optimized"),
]


@pytest.mark.parametrize(("api", "body", "tier"), TIERS, ids=[f"{a}-{t}" for a, _, t in TIERS])
def test_tier_is_the_one_that_the_provider_says_it_served(api, body, tier):
    assert read(api, body).usage.get("service_tier") == tier


def test_tier_on_every_chunk_makes_no_report_for_each():
    chunks = [{"usageMetadata": {"trafficType": "ON_DEMAND"}}] * 3
    events = read("gemini", sse(*chunks, gemini(), *chunks)).events
    assert sum(isinstance(event, ProviderUsage) for event in events) == 1


@given(JSON_VALUES)
def test_malformed_field_of_a_bill_spoils_no_answer(odd):
    head = {"model": odd, "service_tier": odd}
    tokens = dict.fromkeys(("audio_tokens", "image_tokens", "cached_tokens"), odd)
    lists = [odd, {"modality": "AUDIO", "tokenCount": odd}, {"modality": odd}]
    writes = [odd, {"ttl": "1h", "inputTokens": odd}, {"ttl": odd}]
    grounding = {"webSearchQueries": [odd], "imageSearchQueries": odd, "groundingChunks": [odd]}
    tools = [odd, {"type": "search", "index": odd}, {"type": odd}]
    for api, body in [
        ("openai-chat", chat(head=head, prompt_audio_seconds=odd, server_tool_use_details=odd)),
        ("openai-chat", chat(prompt_tokens_details=tokens, completion_tokens_details=tokens)),
        ("openai-chat", chat(delta={"executed_tools": tools}, num_search_queries=odd)),
        ("openai-responses", response(tool_usage={"web_search": {"num_requests": odd}}, **head)),
        ("openai-responses", response(search(odd, odd, odd), CODE | {"container_id": odd})),
        ("openai-responses", response(usage={"server_side_tool_usage_details": odd})),
        ("anthropic", claude({"speed": odd, "cache_creation": odd}, iterations=[odd])),
        ("anthropic", claude(service_tier=odd, server_tool_use={"web_search_requests": odd})),
        ("gemini", sse(gemini(grounding, odd, trafficType=odd, candidatesTokensDetails=odd))),
        ("gemini", sse(gemini(odd, promptTokensDetails=lists, cacheTokensDetails=lists))),
        ("bedrock", converse(usage={"cacheDetails": writes}, serviceTier=odd)),
        ("bedrock", converse(usage={"cacheDetails": odd}, performanceConfig={"latency": odd})),
    ]:
        assert all(count > 0 for count in read(api, body).usage.get("parts", {}).values())


def test_impossible_part_makes_the_bill_an_estimate():
    events = read("anthropic", claude(server_tool_use={"web_search_requests": -2})).events
    assert (events[-2].usage.parts, events[-2].usage.quality) == ({}, "estimated")


def test_usage_of_leaves_out_zeros_and_doubts_what_is_impossible():
    assert usage_of(parts={"web_search": 0, "input_audio": None}, audio_seconds=0) == Usage()
    assert usage_of(parts={"a": "2"}, audio_seconds=1.5, service_tier="FLEX") == Usage(
        parts={"a": 2}, audio_seconds=1.5, service_tier="flex"
    )
    for odd in {"parts": {"a": -1}}, {"audio_seconds": float("nan")}:
        assert usage_of(**odd) == Usage(quality=Quality.ESTIMATED)


def test_start_has_the_model_of_the_first_frames_that_name_one():
    azure = sse({"id": "", "model": "", "choices": []}) + chat()
    lines = b'{"model": "served", "message": {"content": "Hi"}}\n{"done": true}\n'
    assert read("openai-chat", azure).events[0] == ProviderStarted("r-1", model="served")
    assert read("ollama", lines).events[0] == ProviderStarted(model="served")
    assert read("openai-chat", chat(head={"model": "m" * 600})).events[0].model is None


def test_decoder_may_have_attributes_of_its_own_for_a_model():
    class Line(Frame):
        model: str

    class Own(FrameDecoder):
        frame_type = Line
        model = _model = served_model = "its own"

        def read(self, frame, reply):
            reply.text(self.model + self._model + self.served_model)

    dialect = adapter("ollama")
    dialect.decoder = Own
    outcome = decode(dialect, sse({"model": "served"}))
    assert (outcome.events[0].model, outcome.text) == ("served", "its own" * 3)


RECORDED_BILLS = {
    "anthropic/anthropic-607c7ce5bf": ({"web_search": 10}, "standard"),
    "anthropic/anthropic-5c1edde71b": ({}, "standard"),
    "anthropic/anthropic-a509a7745d": ({"advisor": 1}, "standard"),
    "bedrock/bedrock-f109eb6357": ({"code_execution": 1}, None),
    "gemini/google-6725a6cc14": ({"web_search": 1}, None),
    "gemini/google-8f58b87ebf": ({}, "standard"),
    "openai-chat/groq-dea1a96497": ({"web_search": 1}, None),
    "openai-chat/openai-12372c299e": ({}, "default"),
    "openai-chat/openrouter-8a04bb69c7": ({"web_search": 1}, "default"),
    "openai-responses/openai-1c7018c120": ({"web_search": 7}, "default"),
    "openai-responses/openai-d0cba9a961": ({"file_search": 1}, "default"),
    "openai-responses/openai-e67f7baf47": ({}, "flex"),
}


@pytest.mark.skipif(not RECORDED.is_dir(), reason="there are no recordings")
@pytest.mark.parametrize(("name", "bill"), RECORDED_BILLS.items(), ids=RECORDED_BILLS)
def test_real_stream_reports_its_parts_and_its_tier(name, bill):
    api = name.partition("/")[0]
    usage = decode(BEDROCK if api == "bedrock" else adapter(api), load(RECORDED / name).body).usage
    assert (usage.get("parts", {}), usage.get("service_tier")) == bill


@pytest.mark.parametrize(
    ("api", "recording"),
    [
        pytest.param(api, *found.values, marks=found.marks, id=f"{api}/{found.id}")
        for api in ("openai-chat", "openai-responses", "anthropic", "gemini")
        for found in recordings(api)
        if found.marks or "source" in found.values[0].label
    ],
)
def test_real_stream_names_the_model_that_its_first_frame_does(api, recording):
    lines = (line for line in recording.body.splitlines() if line.startswith(b"data:"))
    first = json.loads(next(lines)[5:])
    first = first.get("message") or first.get("response") or first
    model = first.get("model") or first.get("modelVersion")
    assert decode(adapter(api), recording.body).events[0].model == model
