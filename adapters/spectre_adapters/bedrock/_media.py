"""Images, documents, videos and recordings as content blocks."""

import base64
import re
from typing import Any

from spectre import File, Image

_OFFICE = "application/vnd.openxmlformats-officedocument"
_FORMATS = {
    "image": {f"image/{name}": name for name in ("png", "jpeg", "gif", "webp")},
    "document": {
        "application/pdf": "pdf",
        "application/msword": "doc",
        "application/vnd.ms-excel": "xls",
        f"{_OFFICE}.wordprocessingml.document": "docx",
        f"{_OFFICE}.spreadsheetml.sheet": "xlsx",
        "text/csv": "csv",
        "text/html": "html",
        "text/markdown": "md",
    },
    "video": {
        **{f"video/{name}": name for name in ("mp4", "mpeg", "webm")},
        "video/3gpp": "three_gp",
        "video/quicktime": "mov",
        "video/x-flv": "flv",
        "video/x-matroska": "mkv",
        "video/x-ms-wmv": "wmv",
    },
    "audio": {
        **{f"audio/{name}": name for name in ("aac", "flac", "mp3", "mp4", "ogg", "opus", "webm")},
        **dict.fromkeys(("audio/wav", "audio/x-wav"), "wav"),
        "audio/mpeg": "mp3",
    },
}
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9()\[\]-]+")
_LONGEST_NAME = 180  # The limit is 200, and a number may be added.


def form_of(media: Image | File) -> tuple[str, str] | None:
    """The kind of block and its `format`, if Converse has one for this media type."""
    media_type = (media.media_type or "").partition(";")[0].strip().lower()
    for kind, formats in _FORMATS.items():
        if media_type in formats:
            return kind, formats[media_type]
    is_text = media_type.startswith("text/") or media_type.endswith(("json", "xml"))
    return ("document", "txt") if is_text and isinstance(media, File) else None


def source_of(media: Image | File) -> dict[str, Any] | None:
    """`None` for a URL that Bedrock would have to fetch from the web."""
    if not media.url:
        return {"bytes": base64.b64encode(media.data or b"").decode()}
    return {"s3Location": {"uri": media.url}} if media.url.startswith("s3://") else None


class DocumentNames:
    """Each document of a request needs a name of its own, in a few kinds of character."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._number = 1

    def take(self, wanted: str | None) -> str:
        name = stem = _NOT_IN_A_NAME.sub(" ", (wanted or "")[:_LONGEST_NAME]).strip() or "document"
        while name in self._taken:
            self._number += 1
            name = f"{stem} ({self._number})"
        self._taken.add(name)
        return name
