"""A server's answer as the parts that a model reads. The tool runner bounds their size."""

import base64
import json

import mcp_types as types

from spectre._values.messages import File, Image, Part, Text

# Providers refuse a whole request for a picture in any other format, and many do for audio.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def parts_of(result: types.CallToolResult) -> list[Part]:
    parts = [_part(block) for block in result.content]
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(Text(json.dumps(result.structured_content, ensure_ascii=False)))
    return parts


def _part(block: types.ContentBlock) -> Part:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent() | types.AudioContent():
            return _media(block.data, block.mime_type)
        case types.ResourceLink():
            about = f": {block.description}" if block.description else ""
            return Text(f"[A link to {block.name}, at {block.uri}{about}]")
        case types.EmbeddedResource(resource=resource):
            if isinstance(resource, types.TextResourceContents):
                return Text(resource.text)
            return _media(resource.blob, resource.mime_type or "unknown")


def _media(encoded: str, media_type: str) -> Part:
    kind = media_type.partition(";")[0].strip().lower()
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        data = b""
    if data and kind in _IMAGES:
        return Image(data=data, media_type=kind)
    if data and kind == "application/pdf":
        return File(data=data, media_type=kind)
    return Text(f"[Data of the type {kind[:100]} was left out, since it cannot be passed on.]")
