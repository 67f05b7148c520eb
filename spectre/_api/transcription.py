"""Transcription, of a whole recording or of live audio."""

import os
import re
from pathlib import Path
from typing import Any

from spectre._admission.requests import Requests
from spectre._api.calls import KeyCalls
from spectre._api.stream import Stream
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._session.audio import AudioPipe
from spectre._threads import Threads
from spectre._values.messages import File, Message, Role
from spectre._values.request import Operation
from spectre._values.result import Result

_FILE_READS = Threads(8)
_MOST_BYTES = 100_000_000
# Servers choose their decoder by the file's name, so bare bytes need one that fits.
_SIGNATURES = (
    (rb"RIFF....WAVE", "wav", "audio/wav"),
    (rb"fLaC", "flac", "audio/flac"),
    (rb"OggS", "ogg", "audio/ogg"),
    (rb"\x1aE\xdf\xa3", "webm", "audio/webm"),
    (rb"....ftyp", "m4a", "audio/mp4"),
    (rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", "mp3", "audio/mpeg"),
)


async def transcribe(
    requests: Requests,
    calls: KeyCalls,
    audio: File | bytes | str | os.PathLike[str],
    given: dict[str, Any],
) -> Result:
    if isinstance(audio, str | os.PathLike):
        audio = await _FILE_READS.run(_read, Path(audio))
    messages = (Message(Role.USER, _recording(audio)),)
    request = await requests.check(messages, {**given, "operation": Operation.TRANSCRIBE})
    return await calls.result(request, given.get("run_id"))


async def listen(
    requests: Requests, calls: KeyCalls, pipe: AudioPipe, given: dict[str, Any]
) -> Stream:
    if not isinstance(pipe, AudioPipe):
        raise checks.invalid("the audio to listen to", "from runtime.audio_pipe()", pipe)
    live = {"operation": Operation.LISTEN, "sample_rate": pipe.sample_rate}
    request = await requests.check((), {**given, **live})
    with pipe._reserving():
        stream = await calls.stream(request, given.get("run_id"), pipe)
    commands, ticket = stream._commands, stream._ticket
    pipe._attach(lambda: commands.cancel_soon(ticket, "its audio was interrupted"))
    return stream


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise SpectreError(
            "invalid_request", f'the recording "{path}" cannot be read ({cause}): check the path'
        ) from None


def _recording(audio: object) -> File:
    data = audio.data if isinstance(audio, File) else audio
    if isinstance(data, bytearray | memoryview):
        data = bytes(data)
    if isinstance(audio, AudioPipe):
        raise SpectreError("invalid_request", "transcribe takes a whole recording: use listen")
    if not isinstance(data, bytes):
        raise checks.invalid("audio", "a path, bytes, or a File with data=", audio)
    if not 0 < len(data) <= _MOST_BYTES:
        problem = "is over 100 MB: split it" if data else "is empty: check its source"
        raise SpectreError("invalid_request", f"the recording {problem}")
    if isinstance(audio, File) and audio.name:
        return audio
    for signature, suffix, media_type in _SIGNATURES:
        if re.match(signature, data, re.DOTALL):
            return File(data=data, media_type=media_type, name=f"audio.{suffix}")
    raise SpectreError(
        "invalid_request",
        "the recording is not WAV, FLAC, Ogg, WebM, MP4 or MP3: convert it, or pass a File with "
        "its name and media_type",
    )
