"""Every stream and error reply, served over loopback to the real runtime."""

import contextlib
import itertools
import json

import pytest

import spectre
from tests.support.chat import open_chat
from tests.support.fake import collect, raised, text_of
from tests.support.recordings import chunkings, cut, error_replies, recordings
from tests.support.server import serve

DIALECTS = ("openai-chat", "openai-responses", "anthropic", "gemini", "ollama")
FIGURES = ("input_tokens", "output_tokens", "cache_read_tokens")
# The labels leave out the tokens that only `usage.iterations` reports.
BILLED = {
    "anthropic-a509a7745d": {"input_tokens": 4954, "output_tokens": 163},
    "anthropic-abe6694e34": {
        "input_tokens": 55377,
        "output_tokens": 91,
        "cache_read_tokens": 55096,
    },
}
STREAMS = [
    pytest.param(dialect, *found.values, marks=found.marks, id=f"{dialect}/{found.id}")
    for dialect in DIALECTS
    for found in recordings(dialect)
]


@contextlib.asynccontextmanager
async def open_user(dialect, handler):
    async with serve(handler) as server:
        provider = spectre.Provider("lab", api=dialect, base_url=server.url)
        retry = spectre.Retry(max_attempts=1)
        async with spectre.open_runtime(providers=[provider], retry=retry) as runtime:
            yield runtime.instance("user")
    assert len(server.requests) == 1


def sanitizer_for(recording):
    """A real recording is labelled with the text on the wire, and a quirk with what is shown."""
    if "source" in recording.label:
        return False
    return spectre.Markup(starts_hidden="starts_hidden" in recording.label.get("needs", ""))


@pytest.mark.parametrize(("dialect", "recording"), STREAMS)
async def test_stream_gives_its_expected_outcome(dialect, recording):
    label = recording.label

    async def handler(request, reply):
        content_type = label.get("content_type", "text/event-stream")
        await reply.start(label.get("status", 200), {"content-type": content_type})
        *_, chunks, _ = chunkings(recording.body)
        for chunk in chunks:
            await reply.send(chunk)

    options = {"sanitizer": sanitizer_for(recording), "include_reasoning": True}
    expected = label["expected"] | BILLED.get(recording.name, {})
    if expected.get("finish") == "length":
        options["max_output_tokens"] = 100_000
    elif expected.get("finish") == "pause":
        options["max_steps"] = 1
    async with open_user(dialect, handler) as user:
        events = await collect(await user.stream("Hello", model="lab/m", **options))

    last = events[-1]
    if expected.get("finish") == "content_filter":
        assert (last.error.code, last.error.reason) == ("incomplete_output", "content_filter")
        assert last.partial_text == expected.get("text", last.partial_text)
        return
    if expected.get("finish") == "pause":
        assert last.error.code == "too_many_steps"
        assert last.error.messages[0].text == expected["text"]
        return
    if expected.pop("fails", False) or expected.get("finish") == "error":
        assert isinstance(last, spectre.Failed), last
        assert last.error.code.startswith(("provider_", "invalid_tool_call"))
        assert last.error.code == expected.get("code", last.error.code)
        assert expected.get("message_has", "") in last.error.message
        assert last.partial_text == text_of(events) == expected.get("text", last.partial_text)
        return
    assert isinstance(last, spectre.Committed), last
    result = last.result
    # An estimate stands in for a figure that the provider did not give.
    unreported = {figure for figure in FIGURES[:2] if expected.get(figure, 0) is None}
    seen = {
        "finish": result.finish,
        "text": result.text,
        "reasoning": result.reasoning or None,
        "tool_calls": [{"name": c.name, "arguments": c.arguments} for c in result.tool_calls],
        **{f: None if f in unreported else getattr(result.usage, f) for f in FIGURES},
    }
    # Deltas cannot be taken back when the provider's final text corrects them.
    if recording.name != "final-text-differs":
        assert text_of(events) == result.text
    assert {key: seen[key] for key in expected} == expected
    if "output_tokens" in expected:
        assert result.usage.quality == ("estimated" if unreported else "provider")


@pytest.mark.parametrize("size", [7, 65_536])
@pytest.mark.parametrize("recorded", error_replies())
async def test_error_reply_is_a_refusal_in_the_providers_words(recorded, size):
    async def handler(request, reply):
        await reply.start(recorded["status"], {"content-type": "application/json"})
        for chunk in cut(json.dumps(recorded["body"]).encode(), itertools.repeat(size)):
            await reply.send(chunk)

    async with open_user(recorded["dialect"], handler) as user:
        error = await raised(user.generate("Hello", model="lab/m"))
    assert (error.code, error.dispatch) == ("provider_rejected", "refused")
    assert error.status == recorded["status"]
    assert recorded["body"]["error"]["message"][:200] in error.message


@pytest.mark.parametrize(
    ("status", "headers", "report", "ending"),
    [
        (498, {}, {"code": "capacity_exceeded"}, ("provider_unavailable", "refused", 3)),
        (521, {}, {}, ("provider_unavailable", "refused", 3)),
        (524, {}, {}, ("provider_unavailable", "unknown", 1)),
        (500, {}, {"type": "exceed_context_size_error"}, ("provider_rejected", "refused", 1)),
        (429, {}, {"message": "requests per day"}, ("provider_quota_exhausted", "refused", 1)),
        (
            429,
            {"retry-after": "0"},
            {"message": "per day"},
            ("provider_rate_limited", "refused", 3),
        ),
        (500, {"x-should-retry": "false"}, {}, ("provider_error", "refused", 1)),
    ],
)
async def test_request_is_sent_again_only_if_that_is_free_and_may_help(
    status, headers, report, ending
):
    async def handler(request, reply):
        await reply.whole(status, {"error": report}, headers)

    async with open_chat(handler, retry=spectre.Retry(initial_delay=0.001)) as (lab, server):
        error = await raised(lab.user.generate("Hello", model="lab/m"))
    assert (error.code, error.dispatch, len(server.requests)) == ending
