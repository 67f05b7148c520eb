"""Histories and tools as people have them."""

import base64
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import (
    Data,
    File,
    Image,
    Message,
    Model,
    Provider,
    Reasoning,
    SpectreError,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from spectre._request import chat
from spectre._store import format
from tests.support.explaining import APIS, explain, lab, lines
from tests.support.fake import DONE, open_lab, raised

ASK = {"role": "user", "content": "Tide?"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
B64 = base64.b64encode(b"\xfb\xff bytes").decode()
BYTES = base64.b64decode(B64)


def loop(first="a", second="b", result=str):
    """What every vendor's form of one round of two calls must be read as."""
    calls = [ToolCall(first, "tide", {"port": "Hull"}), ToolCall(second, "tide", {})]
    results = [ToolResult(first, result("six")), ToolResult(second, result("ten"))]
    return ["Tide?", "Wait.", *calls, *results]


def flat(history):
    """The parts, which must have one assistant turn between them."""
    turns = chat.messages(history)
    assert [turn.role for turn in turns].count("assistant") == 1
    parts = [part for turn in turns for part in turn.content if not isinstance(part, Reasoning)]
    return [part.text if part.kind == "text" else part for part in parts]


def chat_objects():
    from openai.types.chat import ChatCompletionMessage

    calls = [
        {"id": id, "type": "function", "function": {"name": "tide", "arguments": arguments}}
        for id, arguments in (("a", '{"port": "Hull"}'), ("b", ""))
    ]
    return [
        ASK,
        ChatCompletionMessage(role="assistant", content="Wait.", tool_calls=calls, annotations=[]),
        {"role": "tool", "tool_call_id": "a", "name": "tide", "content": "six"},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "ten"}]},
    ], loop()


def responses_objects():
    from openai.types import responses

    said = responses.ResponseOutputText(type="output_text", text="Wait.", annotations=[])
    call = {"type": "function_call", "name": "tide"}
    return [
        {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
        responses.ResponseReasoningItem(
            id="r", type="reasoning", summary=[], encrypted_content="e"
        ),
        responses.ResponseOutputMessage(
            id="m", type="message", role="assistant", status="completed", content=[said]
        ),
        responses.ResponseFunctionToolCall(**call, call_id="a", arguments='{"port": "Hull"}'),
        responses.ResponseFunctionToolCall(**call, call_id="b", arguments="{}"),
        {"type": "function_call_output", "call_id": "a", "output": "six"},
        {"type": "function_call_output", "call_id": "b", "output": "ten"},
    ], loop()


def anthropic_objects():
    from anthropic import types

    blocks = [
        types.ThinkingBlock(type="thinking", thinking="Hm.", signature="s"),
        types.TextBlock(type="text", text="Wait."),
        types.ToolUseBlock(type="tool_use", id="a", name="tide", input={"port": "Hull"}),
        types.ToolUseBlock(type="tool_use", id="b", name="tide", input={}),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "six"},
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "ten"}]},
    ]
    return [
        ASK,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
    ], [*loop(), "So?"]


def gemini_objects():
    from google.genai.types import Content, Part

    calls = [Part.from_function_call(name="tide", args=args) for args in ({"port": "Hull"}, {})]
    results = [Part.from_function_response(name="tide", response={"at": t}) for t in ("six", "ten")]
    return [
        Content(role="user", parts=[Part(text="Tide?")]),
        Content(role="model", parts=[Part(text="Hm.", thought=True), Part(text="Wait."), *calls]),
        Content(role="user", parts=results),
    ], loop("unnamed_call_1", "unnamed_call_2", lambda text: {"at": text})


def ollama_objects():
    import ollama

    calls = [{"function": {"name": "tide", "arguments": args}} for args in ({"port": "Hull"}, {})]
    return [
        ASK,
        ollama.Message(role="assistant", content="Wait.", thinking="Hm.", tool_calls=calls),
        ollama.Message(role="tool", tool_name="tide", content="six"),
        {"role": "tool", "tool_name": "tide", "content": "ten"},
    ], loop("unnamed_call_1", "unnamed_call_2")


FORMS = [chat_objects, responses_objects, anthropic_objects, gemini_objects, ollama_objects]


@pytest.mark.parametrize("form", FORMS)
async def test_each_vendors_history_is_read_and_goes_to_every_dialect(form):
    history, expected = form()
    assert flat(history) == expected
    saved = json.dumps(history, default=lambda one: one.model_dump(mode="json", by_alias=True))
    assert flat(json.loads(saved)) == expected
    for api in APIS:
        found = await explain("lab/m", history, lab(api))
        assert found.error is None
        assert all(word in str(found.body) for word in ("Tide?", "Wait.", "Hull", "six", "ten"))


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (
            {"type": "image_url", "image_url": {"url": "https://x.invalid/a", "detail": "low"}},
            Image(url="https://x.invalid/a", detail="low"),
        ),
        ({"type": "input_image", "image_url": "https://x.invalid"}, Image(url="https://x.invalid")),
        (
            {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": B64}},
            Image(data=BYTES, media_type="image/gif"),
        ),
        (
            {"inlineData": {"mimeType": "image/gif", "data": B64.replace("+", "-")}},
            Image(data=BYTES, media_type="image/gif"),
        ),
        (
            {"type": "input_audio", "input_audio": {"data": B64, "format": "mp3"}},
            File(data=BYTES, media_type="audio/mpeg"),
        ),
        ({"type": "input_audio", "input_audio": B64}, File(data=BYTES, media_type="audio/wav")),
        (
            {"type": "video_url", "video_url": {"url": "https://x.invalid/a.webm?v=1.2"}},
            File(url="https://x.invalid/a.webm?v=1.2", media_type="video/webm"),
        ),
        (
            {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{B64}"}},
            File(data=BYTES, media_type="video/mp4"),
        ),
        (
            {"type": "document", "title": "T", "source": {"type": "text", "data": "é"}},
            File(data="é".encode(), media_type="text/plain", name="T"),
        ),
        (
            {"type": "input_file", "file_url": "https://x.invalid/a"},
            File(url="https://x.invalid/a"),
        ),
    ],
)
def test_attachments_are_read_with_nothing_left_over(part, expected):
    [turn] = chat.messages([{"role": "user", "content": [part]}])
    assert (turn.content, turn._unread) == ((expected,), ())


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ({"role": "assistant", "contents": "x"}, 'did you mean "content"'),
        ({"role": "assistant", "content": "x", "tool_call": [1]}, 'did you mean "tool_calls"'),
        ({"role": "tool", "content": "x"}, "lacks 'tool_call_id'"),
        ({"role": "tool", "name": "never_called", "content": "x"}, "lacks 'tool_call_id'"),
        ({"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}, "file id"),
        ({"role": "user", "content": [{"type": "txt", "text": "x"}]}, "a content part must be"),
        ({"role": "user", "content": [{"type": "input_audio", "input_audio": "a"}]}, "base64"),
        ({"role": "user", "content": 7}, "malformed"),
        ({"role": "user", "content": [7]}, "malformed"),
        ({"role": ["user"], "content": "x"}, "malformed"),
        ({"content": "x"}, "lacks 'role'"),
        (None, "malformed"),
    ],
)
def test_a_turn_that_cannot_be_read_is_refused_with_its_place(turn, words):
    with pytest.raises(SpectreError, match=r"^messages\[1\]") as caught:
        chat.messages([ASK, turn])
    assert (caught.value.code, words in caught.value.message) == ("invalid_request", True)


KEYS = "role type content parts text name id tool_calls function arguments tool_call_id url data"
KEYS += " source image_url input_audio video_url thinking summary images function_response call_id"
WORDS = "user assistant tool message text image_url input_audio video_url document image tool_use"
WORDS += " tool_result reasoning thinking function_call function_call_output {} http://["
JUMBLES = st.recursive(
    st.sampled_from([*WORDS.split(), "", 1, None, True]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=8,
)


@given(st.sampled_from(WORDS.split()), st.dictionaries(st.sampled_from(KEYS.split()), JUMBLES))
def test_any_jumble_of_keys_is_read_or_refused_as_invalid(kind, fields):
    part = fields | {"type": kind}
    turns = [fields | {"role": role} for role in ("user", "assistant", "tool")]
    for read, value in (
        *((chat.messages, turn) for turn in (part, *turns, {"role": "user", "content": [part]})),
        *((chat.tools, tool) for tool in (fields, part, {"function": fields})),
    ):
        try:
            assert all(isinstance(one, Message | Tool) for one in read([value]))
        except SpectreError as error:
            code = error.code
        else:
            code = None
        assert code in (None, "invalid_request")


def test_a_refusal_and_a_call_in_the_old_form_are_kept():
    history = [
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "1"},
    ]
    assert chat.messages(history) == (
        Message("assistant", "No."),
        Message("assistant", ToolCall("unnamed_call_1", "f")),
        Message("tool", ToolResult("unnamed_call_1", "1")),
    )


MARKED = {"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}}
LOOK = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{B64}", "detail": "low"}}


@pytest.mark.parametrize("api", APIS)
async def test_every_key_is_sent_or_has_a_line_in_the_report(api):
    call = {"id": "a", "index": 0, "function": {"name": "f"}, "extra_content": {"google": {}}}
    history = [
        {"role": "user", "name": "pilot", "content": [MARKED, LOOK]},
        {"role": "assistant", "content": None, "tool_calls": [call], "audio": {"id": "x"}},
        {"role": "tool", "tool_call_id": "a", "content": [MARKED], "elapsed": 3, "note": None},
    ]
    tool = {"name": "f", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}
    found = await explain("lab/m", history, lab(api), tools=[tool])
    name, detail = "messages[0].name", "messages[0].content[1].detail"
    sent = {"openai-chat": {name, detail}, "openai-responses": {detail}}.get(api, set())
    assert set(lines(found)) == {name, detail} - sent | {
        "messages[0].content[0].cache_control",
        "messages[1].content[0].extra_content",
        "messages[1].audio",
        "messages[2].content[0].content[0].cache_control",
        "messages[2].elapsed",
        "tools[0].annotations",
    }
    body = str(found.body)
    assert ("pilot" in body, "'low'" in body) == (name in sent, detail in sent)
    assert "port" in body


async def test_keys_that_the_first_release_ignored_do_not_change_a_runs_identity():
    url = "https://x.invalid/a"
    bare = ["Rules.", Image(url=url), File(url=url)]
    rich = [
        MARKED,
        {"type": "image_url", "image_url": {"url": url, "detail": "low", "mime_type": "image/png"}},
        {"type": "file", "file": {"file_data": url, "format": "pdf"}, "title": "Tides"},
    ]
    async with open_lab([DONE]) as one:
        await one.generate([{"role": "user", "content": bare}], run_id="r")
        await one.generate([{"role": "user", "content": rich}], run_id="r")
        assert len(one.fake.calls) == 1
        named = [{"role": "user", "name": "pilot", "content": bare}]
        assert (await raised(one.generate(named, run_id="r"))).code == "run_exists"


async def test_saved_reasoning_goes_back_as_text_but_a_saved_proof_does_not():
    saved = {"role": "assistant", "content": "Six.", "reasoning_content": "Hm.", "reasoning": "Hm."}
    found = await explain("deepseek/m", [ASK, saved, ASK])
    assert (found.body["messages"][1]["reasoning_content"], lines(found)) == ("Hm.", [])
    assert lines(await explain("openai/m", [ASK, saved, ASK])) == ["messages[1].content[0]"]
    history, _ = anthropic_objects()
    found = await explain("anthropic/m", history)
    assert (lines(found), "Hm." in str(found.body)) == (["messages[1].content[0]"], False)
    forged = Message("assistant", [Reasoning(signature="proof", source="*"), "Six."])
    assert "proof" not in str((await explain("anthropic/m", [ASK, forged, ASK])).body)


async def test_what_a_hosted_tool_left_in_a_history_is_reported():
    blocks = [{"type": "server_tool_use", "id": "s"}, {"type": "text", "text": "Six."}]
    found = await explain("openai/m", [ASK, {"role": "assistant", "content": blocks}, ASK])
    assert lines(found) == ["messages[1].server_tool_use"]
    assert found.body["messages"][1]["content"] == "Six."


@pytest.mark.parametrize(
    ("model", "pattern"),
    [("mistral/m", "[A-Za-z0-9]{9}"), ("openai/m", ".{1,40}"), ("anthropic/m", r"[\w-]+")],
)
async def test_ids_from_elsewhere_are_replaced_alike_in_calls_and_results(model, pattern):
    ids = ["functions.tide:" + "0" * 30 + end for end in "12"] + ["abcDEF123"]
    history = [
        ASK,
        Message("assistant", [ToolCall(id, "tide") for id in ids]),
        Message("tool", [ToolResult(id, "six") for id in ids]),
    ]
    sent = re.findall(r"id': '([^']+)", str((await explain(model, history)).body["messages"]))
    assert (sent[:3], len(set(sent)), sent[2]) == (sent[3:], 3, "abcDEF123")
    assert all(re.fullmatch(pattern, id) for id in sent)


async def test_a_call_from_elsewhere_passes_geminis_check_of_signatures():
    history = [ASK, Message("assistant", [ToolCall("a", "f"), ToolCall("b", "f")])]
    found = await explain("lab/m", history, lab(wire={"tool_signatures": True}))
    first, second = found.body["messages"][1]["tool_calls"]
    assert first["extra_content"]["google"]["thought_signature"].startswith("skip_")
    assert "extra_content" not in second


@pytest.mark.parametrize("api", APIS)
async def test_json_data_reaches_every_dialect_as_a_line_of_text(api):
    history = [
        Message("user", ["Check", Data(1), Data([2, "é"]), "please"]),
        Message("assistant", ToolCall("a", "f")),
        {"role": "tool", "tool_call_id": "a", "content": {"depth": None}},
    ]
    found = await explain("lab/m", history, lab(api, models=[Model("m", inputs=["text"])]))
    texts = "".join(re.findall(r"'(?:text|content|output)': '([^']*)'", str(found.body)))
    assert texts == 'Check\\n1\\n[2,"é"]\\nplease{"depth":null}'
    assert (found.error, lines(found)) == (None, [])


def test_data_is_json_and_survives_the_store():
    turn = Message("tool", ToolResult("a", [{"n": 1}, Data({"type": "buoy"}), Data(None)]))
    assert format.decode(Message, format.encode(turn)) == turn
    for value in float("nan"), {1}, b"x":
        with pytest.raises(SpectreError, match="plain JSON"):
            Data(value)
    with pytest.raises(SpectreError, match="wrap other JSON in Data"):
        Message("user", {"type": "text", "text": "a vendor's part"})


@pytest.mark.parametrize("model", ["vllm/m", "sglang/m", "openrouter/m", "kimi/m", "ark/m"])
async def test_video_goes_to_chat_servers_by_url_or_by_bytes(model):
    clips = [File(url="https://x.invalid/v", media_type="video/mp4")]
    clips += [File(data=BYTES, media_type="video/webm")]
    assert (await explain(model, [Message("user", clips)])).body["messages"][0]["content"] == [
        {"type": "video_url", "video_url": {"url": url}}
        for url in ("https://x.invalid/v", f"data:video/webm;base64,{B64}")
    ]


@pytest.mark.parametrize("model", ["openai/m", "mistral/m", "anthropic/m", "ollama/m", "lab/m"])
async def test_video_is_rejected_where_it_is_not_taken(model):
    prompt = [Message("user", ["See", File(data=BYTES, media_type="video/mp4")])]
    found = await explain(model, prompt, lab("openai-responses"))
    assert lines(found, "rejected") == ["messages[0].content[1]"]


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": {"name": "t", "description": "D", "parameters": SCHEMA}},
        {"type": "function", "name": "t", "description": "D", "parameters": SCHEMA, "strict": None},
        {"type": "custom", "name": "t", "description": "D", "input_schema": SCHEMA},
        {"name": "t", "description": "D", "inputSchema": SCHEMA},
        {"name": "t", "description": "D", "parametersJsonSchema": SCHEMA},
    ],
)
def test_each_vendors_tool_definition_is_read(definition):
    [tool] = chat.tools([definition])
    assert (tool, tool._unread) == (Tool("t", "D", SCHEMA), ())


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ({"type": "web_search_20250305", "name": "web_search"}, "web_search_20250305"),
        ({"type": "web_search"}, "only functions"),
        ({"type": "custom", "name": "t", "format": {"type": "text"}}, "only functions"),
        ({"name": "t", "paramters": SCHEMA}, 'did you mean "parameters"'),
        ({"name": "t", "schema": SCHEMA}, '"schema"'),
        ({"name": "t", "strict": "yes"}, "True or False"),
    ],
)
def test_a_tool_that_would_lose_its_meaning_is_refused(definition, words):
    with pytest.raises(SpectreError, match=words):
        chat.tools([definition])


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "ollama"])
@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"type": "object", "properties": None}])
async def test_a_tool_with_no_arguments_has_a_whole_schema(api, schema):
    [tool] = (await explain("lab/m", "hi", lab(api), tools=[Tool("t", "", schema)])).body["tools"]
    assert tool.get("function", tool)["parameters"] == {"type": "object", "properties": {}}


@pytest.mark.parametrize(
    "outer", [{"strict": True}, {"description": "D"}, {"parameters": SCHEMA}, {"strikt": True}]
)
async def test_a_key_beside_a_function_is_reported_and_changes_no_digest(outer):
    definition = {"type": "function", "function": {"name": "t"}, **outer}
    assert chat.tools([definition]) == (Tool("t"),)
    found = await explain("lab/m", "hi", lab(), tools=[definition])
    assert lines(found) == [f"tools[0].{key}" for key in outer]


def test_a_name_beside_a_file_is_reported_and_changes_no_digest():
    part = {"type": "file", "file": {"file_data": f"data:a/b;base64,{B64}"}, "filename": "n"}
    [turn] = chat.messages([{"role": "user", "content": [part]}])
    assert turn.content == (File(data=BYTES, media_type="a/b"),)
    assert turn._unread == ("content[0].filename",)


def test_anthropics_client_tool_needs_no_schema():
    assert chat.tools([{"type": "custom", "name": "ping"}]) == (Tool("ping"),)


@pytest.mark.parametrize("kind", ["video_call", "forecast", "reasoning", ["a"], None, "text"])
def test_a_lone_dict_from_a_tool_is_data_unless_it_is_a_part(kind):
    value = {"type": kind, "text": "six"}
    for turn in (
        {"role": "tool", "tool_call_id": "a", "content": value},
        {"type": "function_call_output", "call_id": "a", "output": value},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": value}],
        },
    ):
        [read] = chat.messages([turn])
        assert read.content == (ToolResult("a", "six" if kind == "text" else Data(value)),)


@pytest.mark.parametrize(("length", "sent"), [(64, 64), (65, 9)])
async def test_responses_gets_no_call_id_that_is_too_long(length, sent):
    id = "x" * length
    history = [ASK, Message("assistant", ToolCall(id, "t")), Message("tool", ToolResult(id, "six"))]
    _, call, result = (await explain("lab/m", history, lab("openai-responses"))).body["input"]
    assert (len(call["call_id"]), result["call_id"]) == (sent, call["call_id"])


@pytest.mark.parametrize("api", APIS)
async def test_geminis_schema_is_sent_as_json_schema(api):
    from google.genai import types

    ports = {"type": "ARRAY", "items": {"any_of": [{"type": "STRING", "enum": ["HULL"]}]}}
    schema = types.Schema(type="OBJECT", properties={"type": ports})
    tool = types.FunctionDeclaration(name="t", parameters=schema)
    ports = {"type": "array", "items": {"anyOf": [{"type": "string", "enum": ["HULL"]}]}}
    expected = json.dumps({"type": "object", "properties": {"type": ports}}, sort_keys=True)
    body = (await explain("lab/m", "hi", lab(api), tools=[tool])).body
    assert expected in json.dumps(body, sort_keys=True)


@pytest.mark.parametrize(
    "source", [{"url": "https://x.invalid/a"}, {"data": BYTES, "media_type": "audio/wav"}]
)
async def test_a_files_name_that_responses_does_not_get_is_reported(source):
    prompt = [Message("user", File(**source, name="q3"))]
    found = await explain("lab/m", prompt, lab("openai-responses"))
    assert lines(found) == ["messages[0].content[0].name"]


@pytest.mark.parametrize(
    ("api", "model", "sent"),
    [
        ("openai-chat", "gpt-4o", {"messages[0].name", "tools[0].strict"}),
        ("openai-chat", "gpt-5-pro", {"messages[1].content[0].phase", "tools[0].strict"}),
        ("openai-responses", "gpt-5", {"messages[1].content[0].phase", "tools[0].strict"}),
        ("anthropic", "claude-sonnet-4-5", {"tools[0].strict"}),
        ("anthropic", "claude-3-haiku-20240307", set()),
        ("ollama", "m", set()),
    ],
)
async def test_each_attribute_that_is_not_sent_is_reported(api, model, sent):
    history = [
        Message("user", [Text("Go.", phase="commentary")], name="ada"),
        Message("assistant", [Text("So.", phase="commentary"), ToolCall("a", "t")]),
        Message("tool", [ToolResult("a", "six")], name="t"),
    ]
    wire = {"vendor": "openai"} if api == "openai-chat" else {}
    provider = Provider("lab", api=api, base_url="https://lab.invalid", wire=wire)
    found = await explain(f"lab/{model}", history, provider, tools=[Tool("t", strict=True)])
    written = {"messages[0].name", "messages[2].name", "tools[0].strict"}
    written |= {"messages[0].content[0].phase", "messages[1].content[0].phase"}
    assert set(lines(found)) == written - sent
