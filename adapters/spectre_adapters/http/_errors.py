"""Reading a provider's errors, whether they come with a status or inside a stream."""

import html
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from spectre import Dispatch, SpectreError
from spectre_adapters._json import MAX_WORDS, one_line, parse
from spectre_adapters.http._caps import blames_cap
from spectre_adapters.http._causes import GATEWAY_STATUSES, Reason, reason_of

# 498 is Groq's "no capacity". Cloudflare's 526 is a bad certificate, which is not transient.
_TRANSIENT = frozenset({408, 429, 498, 500, 503, 529}) | GATEWAY_STATUSES - {526}
# A gateway stopped waiting for the model server, which may still be doing the work.
_TIMED_OUT = frozenset({504, 522, 524})
# With the gateways' other statuses, the request never reached the model server.
_MAY_HAVE_RUN = _TIMED_OUT | {502, 520, 527}
_REQUEST_ID_HEADERS = (
    "x-request-id",
    "request-id",
    "apim-request-id",
    "x-amzn-requestid",
    "mistral-correlation-id",
)
_WORD_KEYS = ("error", "message", "detail", "msg", "errors", "error_description", "title")

# Whatever the status says, the provider turned the request down and would do so again.
_LASTING: dict[str | None, tuple[str, str, str]] = {
    Reason.CONTEXT: (
        "provider_rejected",
        "the request does not fit the model's context window",
        "shorten the prompt, lower max_output_tokens or use a larger model",
    ),
    Reason.CREDIT: (
        "provider_quota_exhausted",
        "the account's quota or credit is spent",
        "check its plan and billing",
    ),
    Reason.DAILY_QUOTA: (
        "provider_quota_exhausted",
        "the account's daily quota is spent",
        "wait until it is renewed, or raise it",
    ),
    Reason.KEY: (
        "provider_auth_failed",
        "the provider denied access",
        "check the API key and what it may use",
    ),
}
# Inside a stream, a label often stands in for the status.
_STATUS_OF_LABEL = {
    "invalid_request_error": 400,
    "invalid_argument": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "unauthenticated": 401,
    "permission_error": 403,
    "permission_denied": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "resource_exhausted": 429,
    "too_many_requests": 429,
    "api_error": 500,
    "internal": 500,
    "internal_server_error": 500,
    "server_error": 500,
    "service_unavailable": 503,
    "unavailable": 503,
}

_MARKUP = re.compile(r"<(script|style)\b.*?(?:</\1|\Z)>?|<[^<>]*>", re.DOTALL | re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]{1,12})?")


def provider_error(
    body: bytes, status: int | None = None, headers: Mapping[str, str] | None = None
) -> SpectreError:
    """The error that a provider's JSON, HTML or text stands for, with its code and retry rule.

    With `status` and `headers` it is a refused request. Without `headers` it came inside a stream,
    and a `status` says which refusal it is like.
    """
    if status is None or headers is None:
        return frame_error(body, status)
    return status_error(status, headers, body)


def status_error(status: int, headers: Mapping[str, str], body: bytes) -> SpectreError:
    """The error that a reply with this status stands for."""
    headers = {name.lower(): value for name, value in headers.items()}
    delay = _retry_after(headers)
    error = _read(body, status, delay)
    lasting = error.reason in _LASTING
    may_have_run = status in _MAY_HAVE_RUN and not lasting
    error.dispatch = Dispatch.UNKNOWN if may_have_run else Dispatch.REFUSED
    if (advice := headers.get("x-should-retry", "").strip().lower()) in ("true", "false"):
        error.retryable = advice == "true" and not lasting
    request_id = next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), "")
    error.request_id = one_line(request_id) or error.request_id
    if delay is not None:
        error.retry_after = delay
    return error


def frame_error(frame: bytes, status: int | None = None) -> SpectreError:
    """The error that a provider reported under status 200.

    The runtime decides its `dispatch`, unless a gateway reports that it stopped waiting.
    """
    error = _read(frame, status)
    if error.status in _TIMED_OUT and error.reason not in _LASTING:
        error.dispatch = Dispatch.UNKNOWN
    return error


def is_error(document: Any) -> bool:
    """Whether parsed JSON has one of the shapes that errors come in."""
    if isinstance(document, list) and document:
        document = document[0]
    return isinstance(document, dict) and bool(
        document.get("error") or "error" in (document.get("type"), document.get("object"))
    )


def words(body: bytes) -> str:
    """What a body says, be it JSON, HTML or text, as one line."""
    if said := _message(parse(body)):
        return one_line(said)
    text = body[:MAX_WORDS].decode("utf-8-sig", "replace")
    if text.lstrip().startswith("<"):
        # Python refuses to convert a character reference of thousands of digits.
        text = html.unescape(re.sub(r"&#[0-9]{9,}", " ", _MARKUP.sub(" ", text)))
    return one_line(text)


def _read(body: bytes, status: int | None, wait: float | None = None) -> SpectreError:
    layers = _layers(parse(body))
    marks = [
        layer.get(key) for layer in layers for key in ("status_code", "code", "status", "type")
    ]
    details = _objects(layers[0].get("details")) if layers else []
    labels = [mark.lower() for mark in (*marks, *_google_marks(details)) if isinstance(mark, str)]
    said = words(body)
    status = status or _stated_status(marks)
    meaning = status or _implied_status(labels, said)
    reason = reason_of(meaning, labels, said, wait)
    if meaning is None and reason is Reason.OVERLOADED:
        meaning = 529
    code, problem, cure = _LASTING.get(reason) or _classify(meaning)
    message = f"{problem} (HTTP {status}): {cure}" if status else f"{problem}: {cure}"
    request_id = next((layer["request_id"] for layer in layers if "request_id" in layer), None)
    return SpectreError(
        code,
        f"{message}; it said: {said}" if said else message,
        retryable=meaning in _TRANSIENT and reason not in _LASTING,
        status=status,
        request_id=one_line(request_id) if isinstance(request_id, str) else None,
        # Google names a wait of seconds even for a quota that is spent for the day.
        retry_after=None if reason in _LASTING else _retry_delay(details),
        reason=reason.value if reason else None,
        field="max_output_tokens" if blames_cap(said) else None,
    )


def _classify(status: int | None) -> tuple[str, str, str]:
    """The code, the problem and the cure, where only the status tells them."""
    match status:
        case 403:
            return _LASTING[Reason.KEY]
        case 404:
            problem = "the provider found no such model or path"
            return "provider_rejected", problem, "check the model and base_url"
        case 429:
            problem = "the provider's rate limit was reached"
            return "provider_rate_limited", problem, "slow down or try again later"
        case 408 | 498 | 503 | 529:
            return "provider_unavailable", "the provider is unavailable", "try again later"
        case int() if status in GATEWAY_STATUSES:
            problem = "the provider's gateway got no answer from the model server"
            return "provider_unavailable", problem, "try again later"
        case int() if 300 <= status < 400:
            problem = "the provider sent a redirect, which is never followed"
            return "provider_rejected", problem, "correct base_url"
        case int() if 400 <= status < 500:
            return "provider_rejected", "the provider rejected the request", "correct it"
    return "provider_error", "the provider failed", "try again, or check the server's log"


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _google_marks(details: list[dict[str, Any]]) -> Iterator[Any]:
    for detail in details:
        yield detail.get("reason")
        yield from (quota.get("quotaId") for quota in _objects(detail.get("violations")))


def _layers(document: Any) -> list[dict[str, Any]]:
    """The error object and those that wrap it, innermost first."""
    layers: list[dict[str, Any]] = []
    if isinstance(document, list) and document:
        document = document[0]
    while isinstance(document, dict):
        layers.append(document)
        document = document.get("error")
    return layers[::-1]


def _message(value: Any, depth: int = 6) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and depth:
        return "; ".join(filter(None, (_message(item, depth - 1) for item in value[:8])))
    if not isinstance(value, dict) or not depth:
        return ""
    found = [_message(value.get(key), depth - 1) for key in _WORD_KEYS]
    # OpenRouter's own message is generic, and the upstream provider's is beside it.
    if isinstance(metadata := value.get("metadata"), dict):
        found.append(_message(metadata.get("raw"), depth - 1))
    said = ": ".join(dict.fromkeys(filter(None, found)))
    # A validation error says "field required", and only its location says which.
    if said and isinstance(place := value.get("loc"), list):
        return f"{said} at {'.'.join(str(step) for step in place if isinstance(step, str | int))}"
    return said


def _stated_status(marks: list[Any]) -> int | None:
    for mark in marks:
        if isinstance(mark, int | str) and re.fullmatch(r"[45][0-9][0-9]", str(mark)):
            return int(mark)
    return None


def _implied_status(labels: list[str], said: str) -> int | None:
    if any("overloaded" in text for text in (*labels, said.lower())):
        return 529
    return next(filter(None, map(_STATUS_OF_LABEL.get, labels)), None)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (moment := _timestamp(value)) is None:
        return _number(value)
    # The server's own clock, where it gives it, is immune to skew.
    return max(0.0, moment - (_timestamp(headers.get("date", "")) or time.time()))


def _retry_delay(details: list[dict[str, Any]]) -> float | None:
    """Google names the wait in the body."""
    for detail in details:
        if isinstance(delay := detail.get("retryDelay"), str):
            return _number(delay.removesuffix("s"))
    return None


def _number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text.strip()) else None


def _timestamp(text: str) -> float | None:
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def protocol_error(what: str) -> SpectreError:
    """The error for a reply that breaks the dialect. `what` names it, as in "a bad checksum"."""
    return SpectreError(
        "provider_protocol_error",
        f"check that base_url and the adapter suit this server, which sent {one_line(what)}",
        dispatch=Dispatch.UNKNOWN,
    )


def whole_reply() -> SpectreError:
    return SpectreError(
        "streaming_unsupported",
        "the provider sent a whole JSON reply instead of a stream: "
        "enable streaming on the server and on any proxy before it",
        dispatch=Dispatch.UNKNOWN,
    )


def not_a_stream(body: bytes) -> SpectreError:
    document = parse(body)
    # A completion is not quoted, since errors get logged. A bare message is an error's.
    if is_error(document) or (
        isinstance(document, dict)
        and any(isinstance(document.get(key), str) for key in ("message", "detail", "msg"))
    ):
        return frame_error(body)
    if body.lstrip().startswith((b"{", b"[")):
        return whole_reply()
    return protocol_error(f"a page or text instead of a stream: {words(body)}")


def overflow(what: str, limit: str, most: int) -> SpectreError:
    return SpectreError(
        "provider_stream_overflow",
        f"the provider sent {what} of more than {most:,} bytes: raise {limit} if that is expected",
        dispatch=Dispatch.UNKNOWN,
    )
