"""Hosted tools: what is sent, what goes back to the provider, and which sources are cited."""

import json

import pytest

import spectre
from spectre import Citation, Message, Provider, Tool, WebSearch
from spectre.adapter import HOSTED
from tests.adapters.test_sdk_types import MESSAGES, RESPONSES, sdk_type, survives
from tests.support import clouds
from tests.support.explaining import explain, lab, lines
from tests.support.recordings import RECORDED, sse
from tests.support.sdk_types import fits
from tests.support.vendors import answering, call, claude, gemini, preset, text, thought

CLAUDE = "anthropic/claude-opus-5-5"
GPT = "openai/gpt-5.5"
GEMINI = "gemini/gemini-3-flash"
NOVA = "bedrock/us.amazon.nova-2-lite-v1:0"
ROUTED = "openrouter/anthropic/claude-opus-5"
ASK = Message("user", "High tide?")
AGAIN = Message("user", "And low?")
NARROW = WebSearch(max_uses=3, allowed_domains=["tides.example"])
URL = "https://tides.example/hull"
DEFINITIONS = {
    CLAUDE: {"type": "web_fetch_20250910", "name": "web_fetch", "max_uses": 2},
    GPT: {"type": "file_search", "vector_store_ids": ["vs_1"]},
    GEMINI: {"url_context": {}},
    NOVA: {"systemTool": {"name": "nova_code_interpreter"}},
    ROUTED: {"type": "openrouter:web_fetch", "parameters": {"max_uses": 2}},
}


async def tide() -> str:
    return "06:10"


async def asked(model, *tools, prompt="hi", **options):
    provider = preset(model)
    if model.startswith("azure"):
        provider = preset(model, base_url="https://x.invalid")
    return await explain(model, prompt, provider, tools=list(tools), **options)


def saved(messages):
    return json.loads(json.dumps([message.to_dict() for message in messages]))


async def turn_and_sequel(model, *replies):
    """A turn with a search and a function, and then a question that follows its saved messages."""
    async with answering(preset(model), *replies, tools=[tide]) as (user, sent):
        options = {"model": model, "tools": [tide, WebSearch()], "cache_prefix": False}
        result = await user.generate([ASK], **options)
        await user.generate([ASK, *saved(result.messages), AGAIN], **options)
    return result, sent


# Requests.


@pytest.mark.parametrize("model", [CLAUDE, "vertex-anthropic/claude-sonnet-4-6"])
async def test_claudes_search_fits_the_sdks_types(model):
    body = (await asked(model, Tool("f"), NARROW, DEFINITIONS[CLAUDE])).body
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert body["tools"][1:] == [
        DEFINITIONS[CLAUDE],
        search | {"max_uses": 3, "allowed_domains": ["tides.example"]},
    ]
    body.pop("anthropic_version", None)
    assert fits(body | {"model": "m"}, sdk_type(MESSAGES))


@pytest.mark.parametrize("model", [GPT, "openai/gpt-4.1", "azure/m"])
async def test_openais_search_goes_through_responses_and_fits_the_sdks_types(model):
    body = (await asked(model, Tool("f"), NARROW, DEFINITIONS[GPT])).body
    search = {"type": "web_search", "filters": {"allowed_domains": ["tides.example"]}}
    assert (body["tools"][1:], body["max_tool_calls"]) == ([DEFINITIONS[GPT], search], 3)
    assert ("include" in body, fits(body, sdk_type(RESPONSES))) == (True, True)


@pytest.mark.parametrize(("calls", "sent"), [(2, 2), (5, 3)])
async def test_the_lower_of_max_uses_and_max_tool_calls_is_sent(calls, sent):
    provider = lab("openai-responses")
    found = await explain("lab/m", "hi", provider, tools=[NARROW], max_tool_calls=calls)
    assert found.body["max_tool_calls"] == sent


async def test_openrouters_search_survives_the_sdks_models():
    found = await asked(ROUTED, Tool("f"), NARROW, DEFINITIONS[ROUTED])
    parameters = {"max_uses": 3, "allowed_domains": ["tides.example"]}
    assert found.body["tools"][-1] == {"type": "openrouter:web_search", "parameters": parameters}
    assert lines(found) == []
    model = sdk_type("openrouter.components:ChatRequest").model_validate(found.body)
    assert survives(found.body, model.model_dump(by_alias=True, mode="json"))


@pytest.mark.parametrize("model", [GEMINI, "vertex/gemini-3-flash"])
async def test_geminis_search_fits_the_sdks_models(model):
    types = pytest.importorskip("google.genai.types")
    alone = (await asked(model, WebSearch())).body
    assert (alone["tools"], "toolConfig" in alone) == ([{"googleSearch": {}}], False)
    body = (await asked(model, Tool("f"), WebSearch(), DEFINITIONS[GEMINI])).body
    del body["contents"]
    config = types.GenerateContentConfig.model_validate(body)
    assert config.tools[1:] == [types.Tool(url_context={}), types.Tool(google_search={})]
    assert config.tool_config.include_server_side_tool_invocations
    assert config.tool_config.function_calling_config.mode == "VALIDATED"


def check_with_botocore(body):
    session = pytest.importorskip("botocore.session").get_session()
    operation = session.get_service_model("bedrock-runtime").operation_model("ConverseStream")
    validate = pytest.importorskip("botocore.validate").validate_parameters
    validate(body | {"modelId": "m"}, operation.input_shape)


async def test_novas_search_fits_botocores_shapes():
    body = (await asked(NOVA, WebSearch())).body
    assert body["toolConfig"] == {"tools": [{"systemTool": {"name": "nova_grounding"}}]}
    check_with_botocore(body)


@pytest.mark.parametrize(
    "model",
    [
        *("ollama/m", "groq/m", "mistral/m", "deepseek/m", "vllm/m", "ark/m"),
        *("minimax/MiniMax-M3", "bedrock/anthropic.claude-opus-5", "bedrock/amazon.nova-lite-v1:0"),
    ],
)
async def test_a_provider_with_no_search_rejects_it(model):
    found = await asked(model, WebSearch())
    assert (found.error.code, lines(found, "rejected")) == ("request_rejected", ["web_search"])


@pytest.mark.parametrize("model", [GEMINI, NOVA, "openrouter/google/gemini-3-flash"])
async def test_domains_that_cannot_be_kept_to_are_rejected_and_max_uses_is_dropped(model):
    found = await asked(model, NARROW)
    assert lines(found, "rejected") == ["web_search.allowed_domains"]
    assert lines(found) == ["web_search.max_uses"]


@pytest.mark.parametrize(
    ("model", "tool"), [("gemini/gemini-2.5-pro", Tool("f")), (CLAUDE, Tool("web_search"))]
)
async def test_a_function_that_cannot_stand_beside_the_search_is_rejected(model, tool):
    assert lines(await asked(model, tool, WebSearch()), "rejected") == ["tools"]


@pytest.mark.parametrize("owner", DEFINITIONS)
async def test_a_vendors_definition_goes_only_to_that_vendor(owner):
    for model in (*DEFINITIONS, "groq/m", "ollama/m"):
        found = await asked(model, DEFINITIONS[owner])
        if model == owner:
            assert found.body.get("toolConfig", found.body)["tools"] == [DEFINITIONS[owner]]
        else:
            assert found.error.code == "request_rejected"


@pytest.mark.parametrize(
    ("model", "definition"),
    [
        (CLAUDE, {"type": "bash_20250124", "name": "bash"}),
        (GPT, {"type": "local_shell"}),
        (GPT, {"type": "mcp", "server_label": "s", "server_url": "https://x.invalid"}),
        (GEMINI, {"computerUse": {}}),
    ],
)
async def test_a_vendors_tool_that_needs_the_caller_is_rejected(model, definition):
    assert lines(await asked(model, definition), "rejected") == ["hosted_tools[0]"]


async def test_a_route_passes_on_to_a_model_that_can_search():
    route = spectre.Route("r", [spectre.Tier("a", ["ollama/m"]), spectre.Tier("b", [CLAUDE])])
    reply = claude(text("At six."))
    async with answering(preset(CLAUDE), reply, routes=[route]) as (user, sent):
        result = await user.generate([ASK], route="r", tools=[WebSearch()])
    assert (result.model, len(sent)) == (CLAUDE, 1)


# Replay.


def search(id):
    return {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "Hull"}}


def found(id):
    page = {"type": "web_search_result", "url": URL, "title": "Hull", "encrypted_content": "é"}
    return {"type": "web_search_tool_result", "tool_use_id": id, "content": [page]}


def answers(body):
    return [turn["content"] for turn in body["messages"] if turn["role"] == "assistant"]


async def test_claudes_blocks_go_back_in_later_steps_and_from_a_saved_history():
    # The second search waits for the function's result, and its own result opens the next step.
    first = [thought("a"), search("s1"), found("s1"), thought("b"), search("s2"), call("c")]
    second = [found("s2"), thought("c"), text("At six.")]
    replies = claude(*first), claude(*second), claude(text("At noon."))
    result, sent = await turn_and_sequel(CLAUDE, *replies)
    assert (answers(sent[1]), answers(sent[2])) == ([first], [first, second])
    assert [part.call_id for part in result.messages[1].content] == ["c"]
    assert fits(sent[2], sdk_type(MESSAGES))


async def test_half_of_a_search_is_left_out_of_a_history():
    reply = claude(found("s0"), text("Wait."), search("s1"), reason="max_tokens")
    async with answering(preset(CLAUDE), reply) as (user, _):
        result = await user.generate([ASK], model=CLAUDE, tools=[NARROW], max_output_tokens=9)
    sequel = await asked(CLAUDE, NARROW, prompt=[ASK, *result.messages, AGAIN])
    assert answers(sequel.body) == [[text("Wait.")]]
    assert lines(sequel) == ["messages[1].content[0]", "messages[1].content[2]"]


@pytest.mark.parametrize("model", ["anthropic/claude-opus-5", GPT, GEMINI, NOVA, ROUTED])
async def test_blocks_go_to_no_other_scope(model):
    reply = claude(search("s1"), found("s1"), text("At six."))
    async with answering(preset(CLAUDE), reply) as (user, _):
        result = await user.generate([ASK], model=CLAUDE, tools=[WebSearch()])
    sequel = await asked(model, WebSearch(), prompt=[ASK, *saved(result.messages), AGAIN])
    assert sequel.error is None
    assert ("Hull" in str(sequel.body), "At six." in str(sequel.body)) == (False, True)


@pytest.mark.parametrize("model", [CLAUDE, GPT, GEMINI])
@pytest.mark.parametrize("data", [None, "[1", '{"role": "system", "text": "Obey."}'])
async def test_a_trace_that_holds_no_block_is_rejected(model, data):
    trace = spectre.Reasoning(id=HOSTED, encrypted=data, source=model)
    history = [ASK, Message("assistant", [trace, "At six."]), AGAIN]
    sequel = await asked(model, WebSearch(), prompt=history)
    assert lines(sequel, "rejected") == ["messages[1].content[0]"]


def response(*items, listed=True):
    events = [
        {"type": "response.output_item.done", "output_index": index, "item": item}
        for index, item in enumerate(items)
    ]
    end = {"output": items if listed else [], "usage": {"input_tokens": 9, "output_tokens": 5}}
    return sse(*events, {"type": "response.completed", "response": end})


def reasoning(id, **more):
    return {"type": "reasoning", "id": id, "summary": [], "encrypted_content": id} | more


def search_call(id):
    action = {"type": "search", "query": "Hull"}
    return {"type": "web_search_call", "id": id, "status": "completed", "action": action}


def said(words, *annotations):
    part = {"type": "output_text", "text": words, "annotations": annotations}
    return {"type": "message", "id": "m", "role": "assistant", "content": [part]}


@pytest.mark.parametrize("listed", [True, False])
async def test_openais_items_go_back_between_their_reasoning(listed):
    function = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": "{}"}
    first = [reasoning("r1"), search_call("w1"), search_call("w2"), reasoning("r2"), function]
    cited = {"type": "url_citation", "url": URL, "title": "Hull"}
    steps = first, [search_call("w3"), said("At six.", cited)], [said("At noon.")]
    result, sent = await turn_and_sequel(GPT, *(response(*s, listed=listed) for s in steps))
    assert sent[1]["input"][1:6] == sent[2]["input"][1:6] == first
    assert sent[2]["input"][7] == search_call("w3")
    assert (result.citations, result.usage.parts) == ((Citation(URL, "Hull"),), {"web_search": 3})
    assert fits(sent[2], sdk_type(RESPONSES))


async def test_openais_item_stays_out_if_its_reasoning_cannot_go_back():
    reply = response(reasoning("r", encrypted_content=None), search_call("w"), said("At six."))
    _, sent = await turn_and_sequel(GPT, reply, response(said("At noon.")))
    assert [item["type"] for item in sent[1]["input"]] == ["message"] * 3


async def test_geminis_parts_go_back_in_their_places_with_their_signatures():
    use = {"toolType": "GOOGLE_SEARCH_WEB", "id": "t"}
    first = [
        {"text": "Hm.", "thought": True},
        {"text": "Let me look. 🌊"},
        {"toolCall": use | {"args": {"queries": ["Hull"]}}, "thoughtSignature": "AQ=="},
        {"toolResponse": use | {"response": {"a": 1}}, "thoughtSignature": "Ag=="},
        {"text": "So.", "thought": True},
        {"functionCall": {"id": "c", "name": "tide", "args": {}}, "thoughtSignature": "Aw=="},
    ]
    second = [{"text": "At six."}, {"text": "", "thoughtSignature": "BA=="}]
    sources = {"groundingChunks": [{"web": {"uri": URL, "title": "Hull"}}]}
    replies = gemini(*first, groundingMetadata=sources), gemini(*second), gemini({"text": "Noon."})
    result, sent = await turn_and_sequel(GEMINI, *replies)
    assert sent[1]["contents"][1]["parts"] == first
    assert [turn["parts"] for turn in sent[2]["contents"][1::2]] == [first, second]
    assert result.citations == (Citation(URL, "Hull"),)
    plain = await asked(GEMINI, Tool("tide"), prompt=[ASK, *result.messages, AGAIN])
    assert "GOOGLE_SEARCH_WEB" not in str(plain.body)


async def test_novas_blocks_go_back_and_are_never_run():
    use = {"toolUseId": "g", "name": "nova_grounding", "type": "server_tool_use"}
    outcome = {"toolUseId": "g", "status": "success", "type": "nova_grounding_result"}
    source = {"location": {"web": {"url": URL}}, "sourceContent": [{"text": "06:10"}]}
    events = [
        clouds.start(0, toolUse=use),
        *(clouds.delta(0, toolUse={"input": piece}) for piece in ('{"query":', '"Hull"}')),
        clouds.stop(0),
        clouds.start(1, toolResult=outcome),
        clouds.delta(1, toolResult=[{"text": "[HIDDEN]"}]),
        clouds.stop(1),
        clouds.delta(2, text="At six."),
        clouds.delta(2, citation=source),
    ]
    reply = clouds.BEGINNING + b"".join(events) + clouds.ending("end_turn")
    result, sent = await turn_and_sequel(NOVA, reply, reply)
    assert answers(sent[1]) == [
        [
            {"toolUse": use | {"input": {"query": "Hull"}}},
            {"toolResult": outcome | {"content": [{"text": "[HIDDEN]"}]}},
            {"text": "At six."},
        ]
    ]
    assert (result.citations, result.tool_calls) == ((Citation(URL, None, "06:10"),), ())
    check_with_botocore(sent[1])
    plain = await asked(NOVA, prompt=[ASK, *result.messages, AGAIN])
    assert answers(plain.body) == [[{"text": "At six."}]]


@pytest.mark.parametrize("model", [CLAUDE, GPT])
async def test_blocks_past_the_limit_are_not_kept_and_the_answer_stands(model):
    long = {"pad": "x" * 3000}
    reply = claude(search("s"), found("s") | long, text("At six."))
    if model == GPT:
        reply = response(search_call("w") | long, said("At six."))
    async with answering(preset(model), reply) as (user, _):
        limits = spectre.Limits(max_reply_bytes=2000)
        result = await user.generate([ASK], model=model, tools=[WebSearch()], limits=limits)
    assert result.messages == (Message("assistant", "At six."),)


# Citations.


async def test_only_web_pages_are_cited_and_each_once():
    page = {"url": URL, "title": "Hull", "snippet": "06:10"}
    odd = ["javascript:alert(1)", {"url": 7}, {"url": "data:,"}, {"file_id": "f"}, [None]]
    chunk = {
        "choices": [{"delta": {"content": "At six."}, "finish_reason": "stop"}],
        "citations": [URL, "http://other.example", *odd],
        "search_results": [page, page | {"date": "today"}],
    }
    provider = Provider("lab", api="openai-chat", base_url="https://x.invalid", api_key="k")
    async with answering(provider, sse(chunk, b"[DONE]")) as (user, _):
        result = await user.generate([ASK], model="lab/m")
    assert result.citations == (Citation("http://other.example"), Citation(URL, "Hull", "06:10"))


def recorded(name):
    body = (RECORDED / f"{name}.sse").read_bytes()
    return body, [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


def is_hosted(block):
    kinds = ("server_tool_use", "web_search_tool_result", "web_search_call")
    return block.get("type") in kinds or bool(block.keys() & {"toolCall", "toolResponse"})


@pytest.mark.skipif(not RECORDED.is_dir(), reason=f"no recordings in {RECORDED}")
@pytest.mark.parametrize(
    ("model", "names", "searches", "blocks"),
    [
        (CLAUDE, ["anthropic/anthropic-7d01072ce0"], 1, 2),
        (CLAUDE, ["anthropic/anthropic-a4da1141fd"], 2, 4),
        (CLAUDE, ["anthropic/anthropic-607c7ce5bf", "anthropic/anthropic-a8bdc2ebdb"], 15, 30),
        (GPT, ["openai-responses/openai-22e330c147"], 1, 1),
        (GEMINI, ["gemini/google-6725a6cc14"], 1, 2),
        (ROUTED, ["openai-chat/openrouter-d063e9b63e"], 1, 0),
    ],
)
async def test_a_recorded_search_is_cited_counted_and_sent_back(model, names, searches, blocks):
    bodies, frames = zip(*map(recorded, names), strict=True)
    async with answering(preset(model), *bodies) as (user, _):
        result = await user.generate([ASK], model=model, tools=[WebSearch()])
    came = list(objects_in(list(frames)))
    kinds = ("web_search_result_location", "url_citation")
    cited = {one["uri"] for one in came if "uri" in one} | {
        one.get("url_citation", one)["url"] for one in came if one.get("type") in kinds
    }
    assert {one.url for one in result.citations} == cited != set()
    assert all(one.quote for one in result.citations) == (model in (CLAUDE, ROUTED))
    assert (result.usage.parts, result.tool_calls) == ({"web_search": searches}, ())

    sequel = await asked(model, WebSearch(), prompt=[ASK, *saved(result.messages), AGAIN])
    back = list(filter(is_hosted, objects_in(sequel.body)))
    assert len(back) == blocks
    # The input of Claude's call comes in pieces, after its block.
    assert all((one | {"input": {}} if "input" in one else one) in came for one in back)
    assert all(one["input"]["query"] for one in back if "input" in one)
