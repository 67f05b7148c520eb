"""Citations, media and hosted tools' blocks reach `details`, or are named as dropped."""

import pytest

from tests.adapters.anthropic import test_decoding as anthropic
from tests.adapters.gemini import test_decoding as gemini
from tests.adapters.openai_chat.test_decoding import CHAT, chunk
from tests.adapters.openai_responses import test_decoding as responses
from tests.adapters.test_endings import generate
from tests.support.recordings import decode, sse
from tests.support.responses import ending, event, message

SOURCE = {"type": "url_citation", "url": "https://example.com/tides"}
IMAGE = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}


def test_chat_keeps_each_source_once_and_a_hosted_tool_as_it_ended():
    image, tool = {"type": "image_url", "image_url": {"url": "data:,"}}, {"index": 0}
    frames = [
        chunk(content="a", annotations=[SOURCE], executed_tools=[tool]) | {"citations": ["u"]},
        chunk(images=[image], executed_tools=[tool | {"output": "o"}]) | {"citations": ["u", "v"]},
        chunk("stop", content=[image, {"type": "new"}]) | {"citations": ["u", "v"]},
    ]
    assert decode(CHAT, sse(*frames)).completed.details == {
        "citations": [SOURCE, "u", "v"],
        "media": [image, image],
        "blocks": [tool | {"output": "o"}, {"type": "new"}],
    }


def test_anthropic_keeps_citations_and_puts_hosted_blocks_together():
    outcome = anthropic.read(
        anthropic.start(),
        anthropic.block(0, "server_tool_use", id="s", name="web_search", input={}),
        *(anthropic.delta(0, "input_json", partial_json=piece) for piece in ('{"q":', '"tide"}')),
        anthropic.block(1, "web_search_tool_result", content=[SOURCE]),
        anthropic.block(2, "compaction", content=None),
        anthropic.delta(2, "compaction", content="So far."),
        anthropic.delta(3, "citations", citation=SOURCE),
        anthropic.ending(),
    )
    assert outcome.completed.details == {
        "citations": [SOURCE],
        "blocks": [
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "tide"}},
            {"type": "web_search_tool_result", "content": [SOURCE]},
            {"type": "compaction", "content": "So far."},
        ],
    }


def test_gemini_keeps_grounding_images_and_code():
    code, grounding = {"executableCode": {"code": "1"}}, {"groundingMetadata": {"a": 1}}
    last = gemini.chunk(IMAGE, code, finish="STOP")
    last["candidates"][0] |= grounding
    assert gemini.read(last).completed.details == {
        "citations": [grounding],
        "media": [IMAGE],
        "blocks": [code],
    }


def test_responses_keeps_once_what_the_wire_repeats():
    search = {"type": "web_search_call", "id": "ws"}
    image = {"type": "image_generation_call", "id": "ig", "result": "AAAA"}
    text = message("a")
    text["content"][0]["annotations"] = [SOURCE]
    items = [search, image, text]
    outcome = responses.read(
        event("output_text.annotation.added", annotation=SOURCE),
        *map(responses.done, range(3), items),
        ending(*items),
    )
    assert outcome.completed.details == {
        "citations": [SOURCE],
        "media": [image],
        "blocks": [search],
    }


async def test_image_alone_is_in_the_result_and_is_not_taken_for_free():
    result, _ = await generate("gemini", gemini.chunk(IMAGE, finish="STOP", prompt=9))
    assert (result.text, result.details) == ("", {"media": [IMAGE]})
    assert result.usage.quality == "estimated"


@pytest.mark.parametrize("data", ["A" * 500, float("inf")], ids=["too large", "not finite"])
def test_what_cannot_be_kept_is_named_and_spoils_nothing_else(data):
    frame = gemini.chunk("a", {"inlineData": {"data": data}}, IMAGE, finish="STOP")
    outcome = decode(gemini.ADAPTER, sse(frame), max_reply_bytes=400)
    assert (outcome.text, outcome.completed.details) == (
        "a",
        {"media": [IMAGE], "dropped": ["media"]},
    )


def test_plain_answer_has_no_details():
    assert decode(CHAT, sse(chunk("stop", content="a"))).completed.details is None
