"""Replies that end badly or oddly."""

import io
import json
import wave
from decimal import Decimal

import httpx
import pytest

import spectre
from spectre.adapter import Bounds, ProviderUsage
from spectre_adapters._speech.turns import TurnDecoder


async def outcome(api, body, call, model):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=body.encode()))
    lab = spectre.Provider("lab", api=api, base_url="http://127.0.0.1", models=[model])
    async with (
        httpx.AsyncClient(transport=transport) as client,
        spectre.open_runtime(providers=[lab], http_client=client) as runtime,
    ):
        try:
            ending = await call(runtime.instance())
        except spectre.SpectreError as error:
            ending = error
        return ending, await runtime.instance().spending()


async def generate(api, *frames):
    return await outcome(
        api,
        "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames),
        lambda user: user.generate("Go.", model="lab/m", tools=[spectre.Tool("purge")]),
        spectre.Model("m", prices=spectre.Prices(input=1000, output=1000)),
    )


async def transcribe(**reply):
    recording = io.BytesIO()
    with wave.open(recording, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(160_000))
    return await outcome(
        "openai-chat",
        json.dumps({"text": "Hello.", **reply}),
        lambda user: user.transcribe(recording.getvalue(), model="lab/m"),
        spectre.Model("m", kind="transcribe", prices=spectre.Prices(audio_minute=6)),
    )


@pytest.mark.parametrize("reason", ["length", "content_filter"])
async def test_a_call_that_is_cut_before_its_arguments_fails_and_is_billed(reason):
    call = {"index": 0, "id": "c", "function": {"name": "purge", "arguments": ""}}
    error, spending = await generate(
        "openai-chat",
        {"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": reason}]},
        {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}},
    )
    assert error.code == "invalid_tool_call"
    assert (spending.spent.cost, spending.held.cost) == (Decimal("0.11"), 0)


@pytest.mark.parametrize("counted", [True, False])
async def test_an_answer_given_up_before_any_output_is_billed_if_counted_and_else_held(counted):
    frame = {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}
    if counted:
        frame["usageMetadata"] = {"promptTokenCount": 100, "candidatesTokenCount": 10}
    error, spending = await generate("gemini", frame)
    assert error.code == "provider_error"
    assert spending.spent.cost == (Decimal("0.11") if counted else 0)
    assert bool(spending.held.cost) is not counted


@pytest.mark.parametrize(
    "reply",
    [
        *[{"duration": length} for length in (0, -1, "nan", "\ud800", [])],
        *[{"usage": bill} for bill in ({"seconds": 0}, {"seconds": -1}, {"input_tokens": -1}, "?")],
    ],
)
async def test_a_recording_said_to_have_no_length_or_an_impossible_one_is_not_free(reply):
    result, _ = await transcribe(**reply)
    assert (result.usage.cost, result.usage.quality) == (1, "estimated")
    assert result.speech.duration is None


async def test_a_segment_that_starts_early_does_not_lose_the_transcript():
    result, _ = await transcribe(segments=[{"text": "Hello.", "start": -0.02, "end": 1}])
    assert result.speech.segments == (spectre.Segment(text="Hello.", start=0, end=1),)


def test_a_spoken_turn_said_to_have_no_length_is_not_free():
    turn = {
        "type": "conversation.item.input_audio_transcription.completed",
        "item_id": "1",
        "transcript": "Hello.",
        "usage": {"type": "duration", "seconds": 0},
    }
    [usage] = [e.usage for e in TurnDecoder(Bounds()).feed(turn) if isinstance(e, ProviderUsage)]
    assert (usage.audio_seconds, usage.quality) == (None, "estimated")
