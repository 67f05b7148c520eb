"""HTTP/1.1 as bytes: writing a request's head and parsing a response. Does no I/O."""

import re

import httptools
import httpx

# The most bytes that may arrive with no body among them: heads, chunk extensions and trailers.
_MAX_FRAMING_BYTES = 100_000

_is_token = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+").fullmatch
_is_target = re.compile(rb"[\x21-\x7e]+").fullmatch
_find_end_of_head = re.compile(rb"\n\r?\n").search
_FOLD = re.compile(rb"\n[ \t]+")
_LENGTH = re.compile(rb"\ncontent-length:([^\n]*)", re.IGNORECASE)
_is_value = re.compile(rb"[\t\x20-\x7e\x80-\xff]*").fullmatch


def request_head(request: httpx.Request, length: int) -> bytes:
    """The head for a body of `length` bytes. No header can add a line or change the framing."""
    method, target = request.method.encode(), request.url.raw_path
    if not (_is_token(method) and _is_target(target)):
        raise httpx.LocalProtocolError("the method or the path has a forbidden character")
    lines = [b"%b %b HTTP/1.1" % (method, target)]
    for name, value in request.headers.raw:
        if not (_is_token(name) and _is_value(value)):
            raise httpx.LocalProtocolError("a header has a forbidden character")
        if name.lower() not in (b"content-length", b"transfer-encoding"):
            lines.append(b"%b: %b" % (name, value))
    if length or "content-length" in request.headers:
        lines.append(b"Content-Length: %d" % length)
    return b"\r\n".join(lines) + b"\r\n\r\n"


def _regular(head: bytes) -> bytes:
    """A head without the forms that a client is to accept (RFC 9112) and httptools refuses.

    Those are a bare line feed, a folded header, and one length that is given several times.
    """
    head = head.replace(b"\r\n", b"\n")
    head = _FOLD.sub(b" ", head)
    lengths = [one.strip() for listed in _LENGTH.findall(head) for one in listed.split(b",")]
    if len(lengths) > 1 and len(set(lengths)) == 1:
        head = _LENGTH.sub(b"", head)[:-1] + b"content-length: %b\n\n" % lengths[0]
    return head.replace(b"\n", b"\r\n")


class _Stop(Exception):
    """Raised in a callback, which is the only way to halt httptools."""


class ResponseParser:
    """One response. `status` is 0 until the final head is whole, and `body` collects its pieces.

    A fault is left in `error` rather than raised, so that the bytes before it can be delivered.
    The `on_` names are httptools' callbacks.
    """

    def __init__(self, method: str) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.body: list[bytes] = []
        self.complete = False
        self.keep_alive = False
        self.error: str | None = None
        self.on_body = self.body.append  # No Python frame for each HTTP chunk.
        self._bodiless = method == "HEAD"
        self._until_close = True
        self._framing_bytes = 0
        self._head = bytearray()
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)

    def feed(self, data: bytes) -> None:
        """Parse `data`, where `b""` is the end of the connection. `body` must be empty."""
        if not data:
            if self.status and self._until_close:
                self.complete, self.keep_alive = True, False
            else:
                part = "the end of the body" if self.status else "a response"
                self.error = f"the server closed the connection before {part}"
            return
        try:
            if self.status:
                self._parser.feed_data(data)
            else:
                self._feed_head(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.keep_alive = False
            if not self.complete:
                self.error = self.error or f"the response is not valid HTTP: {error}"
        self._framing_bytes = 0 if self.body else self._framing_bytes + len(data)
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            self.error = "the response's headers or trailers are too long"

    def _feed_head(self, data: bytes) -> None:
        """Parse each head once it is whole, and then whatever follows the final one."""
        head, searched = self._head, max(len(self._head) - 2, 0)
        head += data
        while not self.status and (end := _find_end_of_head(head, searched)):
            whole, searched = bytes(head[: end.end()]), 0
            del head[: end.end()]
            self._parser.feed_data(_regular(whole))
        # What cannot be the start of a head is parsed too, so that it fails without a wait.
        if self.status or not b"HTTP/".startswith(head[:16].lstrip()[:5]):
            self._head = bytearray()
            self._parser.feed_data(head)

    def close(self) -> None:
        """Break the cycle through the callbacks, so that no garbage collection is needed."""
        del self._parser

    def on_message_begin(self) -> None:
        if self.complete:
            raise _Stop

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.headers.clear()
            return
        for name, value in self.headers:
            name = name.lower()
            if name == b"transfer-encoding" and value.lower() != b"chunked":
                self.error = "the response has a transfer encoding other than chunked"
                raise _Stop
            if name in (b"content-length", b"transfer-encoding"):
                self._until_close = False
        self.status = status
        self.keep_alive = self._parser.should_keep_alive()
        if self._bodiless:
            self.complete = True
            raise _Stop

    def on_message_complete(self) -> None:
        self.complete = self.status != 0
