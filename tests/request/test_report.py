"""Declarations and the compile report, through the real dialects. `explain` dials nothing."""

import pytest

import spectre
from spectre import File, Image, Message, Model, Provider, Reasoning, ToolCall, ToolResult
from tests.support.chat import answer, open_chat
from tests.support.fake import DONE, open_lab

APIS = ["openai-chat", "openai-responses", "anthropic", "gemini", "ollama"]
PICTURE = Image(data=b"png", media_type="image/png")
SOUND = File(data=b"wav", media_type="audio/wav")


def lab(*, api="openai-chat", model=None, **more):
    models = [Model("m", **model)] if model else []
    key = "${env:UNSET_API_KEY}"
    return Provider(
        "lab", api=api, base_url="https://x.invalid", api_key=key, models=models, **more
    )


async def explain(prompt="hi", provider=None, **options):
    async with spectre.open_runtime(providers=[provider or lab()]) as runtime:
        return runtime.explain(prompt, **{"model": "lab/m", **options})


def fates(found):
    return {decision.field: decision.disposition for decision in found.report}


def notes(found, field="messages"):
    [decision] = [one for one in found.report if one.field == field]
    return [(note.field.removeprefix(field), note.disposition) for note in decision.components]


def after_tool(*parts):
    return [
        Message("user", "hi"),
        Message("assistant", [ToolCall("c", "t")]),
        Message("tool", [ToolResult("c", list(parts))]),
    ]


@pytest.mark.parametrize(
    ("declared", "options", "words"),
    [
        ({"max_output_tokens": 5}, {"max_output_tokens": 6}, "maximum is 5"),
        ({"tools": False}, {"tools": [spectre.Tool("t")]}, "without tools"),
        ({"structured_output": False}, {"output_schema": {"type": "object"}}, "structured_output"),
        ({"reasoning": "always"}, {"reasoning_effort": "none"}, "always"),
        ({"reasoning": "none"}, {"reasoning_effort": "low"}, "none"),
        ({"inputs": ["text"]}, {"prompt": [Message("user", [PICTURE])]}, "without image"),
        ({"lifecycle": "retired", "replacement": "lab/n"}, {}, "lab/n"),
        ({"kind": "embed"}, {}, "declared to embed"),
    ],
)
async def test_a_declaration_is_enforced_before_any_work(declared, options, words):
    async with open_lab([DONE], models=[Model("m", **declared)]) as one:
        assert words in (await one.failure(**options)).message
        assert (one.fake.calls, await one.user.runs()) == ([], [])


async def test_a_limit_is_neither_a_clamp_nor_a_guess():
    limited = lab(model={"max_output_tokens": 5, "max_input_tokens": 1})
    found = await explain("many words " * 50, limited, max_output_tokens=5)
    assert (found.error, found.body["max_tokens"]) == (None, 5)


async def test_a_model_that_never_reasons_is_not_told_not_to():
    found = await explain("hi", lab(model={"reasoning": "none"}), reasoning_effort="none")
    assert fates(found)["reasoning_effort"] == "native"
    assert "reasoning_effort" not in found.body
    found = await explain("hi", lab(model={"reasoning": "toggle"}), reasoning_effort="none")
    assert found.body["reasoning_effort"] == "none"


async def test_a_deprecated_model_answers_and_warns_once(caplog):
    old = Model("m", lifecycle="deprecated", replacement="lab/n")
    async with open_lab([DONE], models=[old]) as one:
        await one.generate()
        await one.generate()
    assert caplog.messages == ["lab/m is deprecated: move to lab/n"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "option",
    [
        {"system": "s"},
        {"max_output_tokens": 7},
        {"temperature": 0},
        {"top_p": 0.5},
        {"top_k": 3},
        {"seed": 0},
        {"stop": "x"},
        {"tools": [spectre.Tool("t")]},
        {"output_schema": {"type": "object"}},
        {"reasoning_effort": "low"},
        {"metadata": {"k": "v"}},
        {"json_set": {"k": "v"}},
    ],
    ids=lambda option: next(iter(option)),
)
async def test_an_option_changes_the_body_or_is_reported(api, option):
    plain, found = await explain("hi", lab(api=api)), await explain("hi", lab(api=api), **option)
    [decision] = [one for one in found.report if one.field in option]
    if decision.disposition == "native":
        assert found.body not in (None, plain.body)
    else:
        assert decision.reason
        assert (found.body is None) == (decision.disposition == "rejected")


async def test_explain_gives_the_body_that_is_sent_and_the_results_report():
    options = {"model": "lab/m", "metadata": {"k": "v"}, "json_set": {"a.b": 1}}
    async with open_chat(answer("ok")) as (one, server):
        found = one.runtime.explain("hi", **options)
        assert server.connections == 0
        result = await one.generate(**options)
    assert (server.requests[0].json, result.report) == (found.body, found.report)
    assert fates(found) == {"messages": "native", "metadata": "dropped", "json_set": "native"}


@pytest.mark.parametrize("envelope", ["metadata", "client_metadata"])
async def test_metadata_rides_in_its_envelope(envelope):
    found = await explain("hi", lab(wire={"metadata_envelope": envelope}), metadata={"a.b": "v"})
    assert (found.body[envelope], fates(found)["metadata"]) == ({"a.b": "v"}, "native")


@pytest.mark.parametrize(("store", "sent"), [(None, False), (True, True), ("omit", "absent")])
async def test_responses_are_kept_only_if_asked(store, sent):
    found = await explain("hi", lab(api="openai-responses", wire={"store": store}))
    assert found.body.get("store", "absent") == sent


@pytest.mark.parametrize(
    ("json_set", "thinking"),
    [
        ({}, {"type": "on", "keep": 1}),
        ({"thinking.keep": None}, {"type": "on", "keep": None}),
        ({"thinking": {"x": 1}}, {"x": 1}),
        ({"thinking.type.deep": 1}, {"type": {"deep": 1}, "keep": 1}),
        ({"thinking.a\\.b": 1}, {"type": "on", "keep": 1, "a.b": 1}),
    ],
)
async def test_json_set_is_written_over_extra_body(json_set, thinking):
    provider = lab(wire={"extra_body": {"thinking": {"type": "on", "keep": 1}}})
    found = await explain("hi", provider, json_set=json_set)
    assert found.body["thinking"] == thinking
    assert not json_set or notes(found, "json_set") == [(f".{key}", "native") for key in json_set]


BAD_PATCHES = [
    *({key: 1} for key in ("model", "max_tokens", "store", "reasoning.effort", "n", "stream")),
    {f"k{n}": n for n in range(33)},
    {"k": "x" * 65_536},
    {"k": float("nan")},
    {"a..b": 1},
]


@pytest.mark.parametrize("patch", BAD_PATCHES, ids=lambda patch: str(patch)[:20])
async def test_both_kinds_of_patch_have_the_same_bounds(patch):
    assert (await explain(json_set=patch)).error.code == "request_rejected"
    with pytest.raises(spectre.SpectreError, match="extra_body"):
        async with spectre.open_runtime(providers=[lab(wire={"extra_body": patch})]):
            pass


async def test_a_patch_at_its_bounds_passes():
    assert (await explain(json_set={f"k{n}": "x" * 2000 for n in range(32)})).error is None


@pytest.mark.parametrize(
    ("api", "key"),
    [("gemini", "generationConfig.maxOutputTokens"), ("ollama", "options.num_predict")],
)
async def test_no_dialects_output_cap_can_be_patched(api, key):
    assert (await explain("hi", lab(api=api), json_set={key: 9})).error is not None


async def test_a_key_that_an_option_has_set_gets_one_decision():
    found = await explain(seed=1, json_set={"seed": 2, "other": 3})
    assert notes(found, "json_set") == [(".seed", "rejected"), (".other", "native")]


async def test_extra_body_needs_a_model_that_generates():
    provider = lab(model={"kind": "embed"}, wire={"extra_body": {"k": 1}})
    with pytest.raises(spectre.SpectreError, match="models that generate"):
        async with spectre.open_runtime(providers=[provider]):
            pass


async def test_changing_an_explanation_changes_no_later_call():
    async with spectre.open_runtime(providers=[lab(wire={"extra_body": {"k": [1]}})]) as runtime:
        runtime.explain("hi", model="lab/m").body["k"].append(2)
        assert runtime.explain("hi", model="lab/m").body["k"] == [1]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["text", "file"], ["native", "dropped", "rejected"]),
        (None, ["native", "native", "rejected"]),
        (["text", "image"], ["native", "native", "dropped"]),
    ],
)
async def test_a_tool_result_that_lost_a_part_has_one_note_for_each(inputs, expected):
    prompt = after_tool("before", PICTURE, File(url="https://x.invalid/a.pdf"))
    found = await explain(prompt, lab(model={"inputs": inputs}))
    assert notes(found) == [(f"[2].content[0].content[{n}]", it) for n, it in enumerate(expected)]
    assert fates(found)["messages"] == expected[-1]


async def test_a_dropped_part_leaves_a_placeholder_in_its_place():
    found = await explain(after_tool("a ", SOUND, " b"), lab(model={"inputs": ["text"]}))
    assert found.body["messages"][2]["content"] == "a [omitted tool output: audio] b"


async def test_a_field_that_lost_nothing_has_no_notes():
    assert notes(await explain(after_tool("a", PICTURE), lab(api="anthropic"))) == []


def thought(source, *rest):
    trace = Reasoning(text="hmm", id="rs_1", signature="proof", encrypted="proof", source=source)
    return [Message("user", "a"), Message("assistant", [trace, *rest]), Message("user", "b")]


@pytest.mark.parametrize("api", ["anthropic", "openai-responses"])
@pytest.mark.parametrize(
    ("source", "wire", "profile", "replayed"),
    [
        ("lab/m", {}, None, True),
        ("lab/m", {}, "default", True),
        ("lab/m", {}, "eu", False),
        ("lab/m/eu", {}, "eu", True),
        ("lab/other", {}, None, False),
        (None, {}, None, False),
        ("shared", {"reasoning_scope": "shared"}, "eu", True),
    ],
)
async def test_a_trace_is_replayed_only_in_its_scope(api, source, wire, profile, replayed):
    provider = lab(api=api, wire=wire, profiles={"eu": "k"})
    found = await explain(thought(source, "said"), provider, profile=profile)
    assert ("proof" in str(found.body), "said" in str(found.body)) == (replayed, True)
    if not replayed:
        assert notes(found) == [("[1].content[0]", "dropped")]
        assert (source or "unknown") in found.report[0].reason
        assert "not lab/m" in found.report[0].reason


@pytest.mark.parametrize("api", APIS)
async def test_a_turn_that_was_only_a_foreign_trace_leaves_nothing_empty(api):
    found = await explain(thought("elsewhere"), lab(api=api))
    assert found.error is None
    assert "[]" not in str(found.body)
    assert "None" not in str(found.body)


async def test_an_envelope_cannot_be_a_field_that_means_something_else():
    found = await explain("hi", lab(wire={"metadata_envelope": "store"}), metadata={"k": "v"})
    assert ("store" in found.body, fates(found)["metadata"]) == (False, "dropped")


@pytest.mark.parametrize(
    "options",
    [
        {"json_set": {"a": {1: 2}}},
        {"output_schema": {"properties": {1: {}}}},
        {"tools": [spectre.Tool("w", parameters={1: 2})]},
    ],
)
async def test_a_key_that_is_not_a_string_is_not_json(options):
    with pytest.raises(spectre.SpectreError, match="not JSON"):
        await explain(**options)
