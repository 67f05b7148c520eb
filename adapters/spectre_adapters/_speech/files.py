"""A whole recording, posted as a form to `/audio/transcriptions`."""

import base64
import re
from typing import Annotated, Any

import httpx
import msgspec

from spectre import Decision, Disposition, File, Finish, Segment, Speech
from spectre.adapter import (
    Bounds,
    Descriptor,
    ProviderCompleted,
    ProviderEvent,
    ProviderUsage,
    Request,
    Transport,
)
from spectre_adapters._json import seconds_of, valid_text
from spectre_adapters._lowering import base64_of
from spectre_adapters._speech.transcript import (
    Bill,
    Language,
    bare_name,
    deltas,
    options,
    shaped,
)
from spectre_adapters._usage import started
from spectre_adapters.http import SingleReplyAdapter, Upload

# It becomes a header of the form, where httpx escapes the file's name but not its type.
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[ -~]+", re.ASCII)
# A word-aligned segment can begin just before the recording does.
_Offset = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class _Segment(msgspec.Struct):
    text: str
    start: _Offset | None = None
    end: _Offset | None = None


class _Transcription(msgspec.Struct):
    text: str
    language: str | None = None
    languages: list[Language] | None = None
    duration: Any = None
    segments: list[_Segment] | None = None
    usage: Any = None


class FileAdapter(SingleReplyAdapter):
    fields = frozenset({"messages", "system", "language"})

    def compile(self, request: Request) -> Descriptor:
        [recording] = request.messages[0].content
        assert isinstance(recording, File)
        decisions = []
        if not _MEDIA_TYPE.fullmatch(recording.media_type or ""):
            reason = 'its media_type is not one such as "audio/wav"'
            decisions.append(Decision("messages[0].content[0]", Disposition.REJECTED, reason))
        # Only Whisper gives segments, and other models refuse to be asked for them.
        timed = "whisper" in bare_name(request.model)
        body = {
            **options(request),
            "response_format": "verbose_json" if timed else "json",
            "file": {
                "name": recording.name,
                "media_type": recording.media_type,
                "data": base64_of(recording),
            },
        }
        return Descriptor(body=body, path="/audio/transcriptions", decisions=decisions)

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> Transport:
        return await self.parent.stream("POST", descriptor.path, _form(descriptor.body), bounds)

    def read(self, document: Any, descriptor: Descriptor, bounds: Bounds) -> list[ProviderEvent]:
        reply = shaped(document, _Transcription)
        bill, duration = Bill.read(reply.usage), seconds_of(reply.duration)
        # No recording is empty, so a length of zero is a placeholder, and not a free call.
        bill.seconds = bill.seconds or duration or None
        language = reply.languages[0].code if reply.languages else reply.language
        speech = Speech(
            language=valid_text(language) if language else None,
            duration=duration or bill.seconds,
            segments=tuple(map(_segment, reply.segments or ())),
        )
        return [
            started(document),
            *deltas(valid_text(reply.text).strip(), bounds),
            ProviderUsage(bill.usage()),
            ProviderCompleted(Finish.STOP, speech=speech),
        ]


def _segment(segment: _Segment) -> Segment:
    start, end = (time and max(time, 0.0) for time in (segment.start, segment.end))
    return Segment(text=valid_text(segment.text).strip(), start=start, end=end)


def _form(body: dict[str, Any]) -> Upload:
    fields = {f"{name}[]" if isinstance(v, list) else name: v for name, v in body.items()}
    file = fields.pop("file")
    part = file["name"], base64.b64decode(file["data"]), file["media_type"]
    form = httpx.Request("POST", "/", data=fields, files={"file": part})
    return Upload(form.headers["content-type"], form.read())
