"""Strict tools and enforced replies."""

import copy

import jsonschema
import pytest

from spectre import Tool
from tests.support.explaining import explain, lab, lines

BOAT = {"type": "object", "properties": {"length": {"type": "integer", "minimum": 1}}}
BERTH = {
    "type": "object",
    "properties": {
        "boat": {"$ref": "#/$defs/Boat", "description": "Whose."},
        "side": {"oneOf": [{"const": "port"}, {"type": "null"}], "default": None},
    },
    "required": ["boat"],
    "$defs": {"Boat": BOAT},
}
CLOSED = {
    "type": "object",
    "properties": {
        "boat": {"description": "Whose.", "anyOf": [{"$ref": "#/$defs/Boat"}]},
        "side": {"anyOf": [{"const": "port"}, {"type": "null"}]},
    },
    "required": ["boat", "side"],
    "additionalProperties": False,
    "$defs": {"Boat": BOAT | {"required": ["length"], "additionalProperties": False}},
}
MAPPING = {"type": "object", "additionalProperties": {"type": "string"}}
OPENAI = ["openai-chat", "openai-responses"]


def holding(schema, **more):
    return {"type": "object", "properties": {"it": schema}, **more}


async def strict_tool(api, schema):
    found = await explain("lab/m", "hi", lab(api), tools=[Tool("t", "", schema, strict=True)])
    [tool] = found.body["tools"]
    return tool.get("function", tool), lines(found)


async def strict_reply(api, schema):
    provider = lab(api, wire={"structured_output": "strict"})
    found = await explain("lab/m", "hi", provider, output_schema=schema)
    if api == "openai-chat":
        return found.body["response_format"]["json_schema"], lines(found)
    return found.body["text"]["format"], lines(found)


@pytest.mark.parametrize("api", OPENAI)
async def test_openai_gets_closed_objects_with_every_property_required(api):
    before = copy.deepcopy(BERTH)
    tool, dropped = await strict_tool(api, BERTH)
    assert (tool["parameters"], tool["strict"], dropped) == (CLOSED, True, [])
    reply, dropped = await strict_reply(api, BERTH)
    assert (reply["schema"], reply["strict"], dropped) == (CLOSED, True, [])
    assert before == BERTH
    for schema in BERTH, CLOSED:
        jsonschema.validate({"boat": {"length": 9}, "side": None}, schema)


async def test_a_tool_made_by_openais_sdk_is_sent_as_it_is():
    import openai
    import pydantic

    class Boat(pydantic.BaseModel):
        length: int
        tender: "Boat | None" = None

    class FindBerth(pydantic.BaseModel):
        """Find one."""

        boat: Boat
        note: str | None = None

    tool = openai.pydantic_function_tool(FindBerth)
    found = await explain("openai/m", tools=[tool])
    assert (found.body["tools"], lines(found)) == ([tool], [])


@pytest.mark.parametrize("api", [*OPENAI, "anthropic"])
async def test_a_strict_tool_says_what_cannot_be_enforced(api):
    tool, dropped = await strict_tool(api, holding(MAPPING))
    assert (bool(tool.get("strict")), dropped) == (False, ["tools[0].strict"])
    assert holding(MAPPING) in tool.values()
    unique = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    tool, dropped = await strict_tool(api, holding(unique))
    assert (tool["strict"], dropped) == (True, ["tools[0].strict"])
    assert """'description': '{"uniqueItems":true}'""" in str(tool)
    tool, dropped = await strict_tool(api, {})
    assert (tool["strict"], dropped) == (True, [])


@pytest.mark.parametrize("api", OPENAI)
@pytest.mark.parametrize(
    "schema", [MAPPING, {"type": "array", "items": BOAT}, holding({"allOf": [BOAT, BOAT]})]
)
async def test_a_reply_that_openai_cannot_enforce_is_asked_for_plainly(api, schema):
    reply, dropped = await strict_reply(api, schema)
    assert (reply["schema"], bool(reply.get("strict"))) == (schema, False)
    assert dropped == ["output_schema.enforcement"]


async def test_strict_is_a_mode_for_gemini_and_is_dropped_by_ollama():
    tools = [Tool("plain"), Tool("t", strict=True)]
    found = await explain("gemini/m", tools=tools)
    assert found.body["toolConfig"] == {"functionCallingConfig": {"mode": "VALIDATED"}}
    assert [decision.components for decision in found.report] == [(), ()]
    assert lines(await explain("ollama/m", tools=tools)) == ["tools[1].strict"]


async def test_anthropic_gets_a_nullable_enum_without_its_types():
    schema = holding({"type": ["string", "null"], "enum": ["ebb", None]})
    found = await explain("anthropic/m", output_schema=schema)
    sent = found.body["output_config"]["format"]["schema"]
    assert (sent["properties"], lines(found)) == ({"it": {"enum": ["ebb", None]}}, [])


A, B = {"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}


@pytest.mark.parametrize(
    ("schema", "recursive"),
    [
        (holding({"anyOf": [{"$ref": "#"}, {"type": "null"}]}), True),
        (A | {"$defs": {"A": holding({"type": "array", "items": A})}}, True),
        (A | {"$defs": {"A": holding(B), "B": holding(A)}}, True),
        ({"anyOf": [A, B], "$defs": {"A": holding(B), "B": {"type": "string"}}}, False),
    ],
)
async def test_anthropic_is_told_a_recursive_schema_in_words(schema, recursive):
    found = await explain("anthropic/m", output_schema=schema)
    assert ("output_config" in found.body, "system" in found.body) == (not recursive, recursive)
    assert lines(found) == ["output_schema.enforcement"] * recursive


@pytest.mark.parametrize("api", [*OPENAI, "anthropic"])
@pytest.mark.parametrize("key", ["properties", "$defs", "anyOf", "allOf", "items", "$ref", "type"])
@pytest.mark.parametrize("value", [7, "x", [7], {"a": 7}, None])
async def test_a_malformed_schema_of_a_strict_tool_is_left_for_the_provider(api, key, value):
    tool, _ = await strict_tool(api, holding({"type": "string", key: value}, required=[]))
    assert tool["name"] == "t"
