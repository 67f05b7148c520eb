import contextlib
import email
import email.policy
import io
import wave
from decimal import Decimal

import pytest
from openai.types.audio import Transcription, TranscriptionVerbose
from openai.types.audio.transcription_create_params import TranscriptionCreateParamsBase

import spectre
from tests.support.server import serve

BY_MINUTE = spectre.Prices(audio_minute="0.60")  # a cent a second


def wav(seconds):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(b"\r\n--" * 4000 * seconds)
    return data.getvalue()


def form(request):
    head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + request.body, policy=email.policy.HTTP).iter_parts()
    return {part.get_param("name", header="content-disposition"): part for part in parts}


def provider(server, name="lab", model="m", prices=BY_MINUTE, api="openai-chat"):
    models = [spectre.Model(model, kind="transcribe", prices=prices)]
    return spectre.Provider(name, api=api, base_url=f"{server.url}/v1", api_key="k", models=models)


def answering(body, status=200):
    return serve(lambda request, reply: reply.whole(status, body))


@contextlib.asynccontextmanager
async def scene(body, **declared):
    async with (
        answering(body) as server,
        spectre.open_runtime(providers=[provider(server, **declared)]) as runtime,
    ):
        yield runtime.instance(), server


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize(
    ("model", "language", "shape"),
    [
        ("openai/Whisper-tiny", "language", b"verbose_json"),
        ("gpt-4o-transcribe", "language", b"json"),
        ("gpt-transcribe", "languages[]", b"json"),
    ],
)
async def test_the_form_suits_its_model(api, model, language, shape, tmp_path):
    (path := tmp_path / "private name.bin").write_bytes(wav(1))
    async with scene({"text": ""}, model=model, api=api) as (user, server):
        await user.transcribe(path, model=f"lab/{model}", language="de", hint="Köln")
    [request] = server.requests
    assert request.path == "/v1/audio/transcriptions"
    assert request.headers["authorization"] == "Bearer k"
    parts = form(request)
    assert {name: part.get_payload(decode=True) for name, part in parts.items()} == {
        "model": model.encode(),
        "prompt": "Köln".encode(),
        language: b"de",
        "response_format": shape,
        "file": wav(1),
    }
    assert {name.strip("[]") for name in parts} <= set(
        TranscriptionCreateParamsBase.__annotations__
    )
    assert parts["file"].get_filename() == "audio.wav"
    assert parts["file"].get_content_type() == "audio/wav"


async def test_a_files_name_stays_text():
    name = 'é"; name="model"\r\nx-more: 1.wav'
    async with scene({"text": ""}) as (user, server):
        file = spectre.File(data=b"sound", media_type="audio/webm;codecs=opus", name=name)
        await user.transcribe(file, model="lab/m")
    part = form(server.requests[0])["file"]
    assert part.keys() == ["Content-Disposition", "Content-Type"]
    assert part.get_filename() == "é%22; name=%22model%22%0D%0Ax-more: 1.wav"


async def test_segments_language_and_seconds():
    figures = dict.fromkeys(["id", "seek", "avg_logprob", "compression_ratio", "temperature"], 0)
    segment = {"text": " Hi.", "start": 0, "end": 1.5, "tokens": [], "no_speech_prob": 0, **figures}
    body = {"text": " Hi.\n", "language": "english", "duration": 1.6, "segments": [segment]}
    body["usage"] = {"type": "duration", "seconds": 2}
    TranscriptionVerbose.model_validate(body)
    async with scene(body) as (user, _):
        result = await user.transcribe(wav(1), model="lab/m")
        assert (await user.spending()).spent.cost == Decimal("0.02")
    segments = (spectre.Segment(text="Hi.", start=0, end=1.5),)
    assert result.text == "Hi."
    assert result.speech == spectre.Speech(language="english", duration=1.6, segments=segments)
    assert result.usage == spectre.Usage(audio_seconds=2, cost="0.02")


async def test_tokens_are_priced_as_tokens():
    usage = {"type": "tokens", "input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
    body = {"text": "<think>Hi", "usage": usage, "languages": [{"code": "en"}]}
    Transcription.model_validate(body)
    async with scene(body, prices=spectre.Prices(input="1", output="10")) as (user, _):
        result = await user.transcribe(wav(1), model="lab/m")
    assert (result.text, result.speech.language) == ("<think>Hi", "en")
    assert result.usage == spectre.Usage(input_tokens=10, output_tokens=3, cost="0.00004")


@pytest.mark.parametrize(
    ("more", "cost", "quality"),
    [({}, "0.03", "estimated"), ({"duration": "4"}, "0.04", "provider")],
)
async def test_without_usage_the_recordings_length_is_billed(more, cost, quality):
    async with scene({"text": "Hi.", **more}) as (user, _):
        usage = (await user.transcribe(bytearray(wav(3)), model="lab/m")).usage
    assert (usage.cost, usage.quality) == (Decimal(cost), quality)


async def test_a_long_transcript_trips_no_limit():
    async with scene({"text": "é" * 100_000}) as (user, _):
        limits = spectre.Limits(max_delta_bytes=999, max_events_per_item=8)
        assert (await user.transcribe(wav(1), model="lab/m", limits=limits)).text == "é" * 100_000


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ('{"text": "Hel', "provider_truncated"),
        ("<html>Log in</html>", "provider_protocol_error"),
        ({}, "provider_protocol_error"),
        ({"error": {"message": "No", "type": "invalid_request_error"}}, "provider_rejected"),
    ],
)
async def test_a_bad_reply_is_never_a_transcript(body, code):
    async with scene(body) as (user, _):
        with pytest.raises(spectre.SpectreError) as caught:
            await user.transcribe(wav(1), model="lab/m")
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("audio", "words"),
    [
        (b"", "is empty"),
        (b"\xff\xd8\xff\xe0 a photograph", "is not WAV"),
        (b"RIFF0000WEBP", "is not WAV"),
        ("no such file.wav", "cannot be read"),
        (spectre.File(url="https://example.com/a.wav"), "a File with data="),
        (spectre.File(data=b"x", media_type="audio/wav\r\nx: 1", name="a.wav"), "media_type"),
        (wav(3), "this call needs \\$0.03"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_transcribed_is_never_sent(audio, words):
    async with scene({"text": ""}) as (user, server):
        await user.set_allowance(spectre.Allowance(cost="0.02"))
        with pytest.raises(spectre.SpectreError, match=words):
            await user.transcribe(audio, model="lab/m")
    assert server.requests == []


async def test_a_route_takes_the_whole_file_to_the_next_target():
    tiers = [spectre.Tier("all", ["a/m", "b/m"])]
    route = spectre.Route("speech", tiers, retry=spectre.Retry(max_attempts=1))
    async with answering("Busy", 503) as first, answering({"text": "Hi."}) as second:
        providers = [provider(first, "a"), provider(second, "b")]
        async with spectre.open_runtime(providers=providers, routes=[route]) as runtime:
            result = await runtime.instance().transcribe(wav(1), route="speech")
    assert (result.model, result.text, len(first.requests)) == ("b/m", "Hi.", 1)
    assert form(second.requests[0])["file"].get_payload(decode=True) == wav(1)
