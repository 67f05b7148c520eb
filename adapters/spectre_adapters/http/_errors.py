"""Reading a provider's errors, whether they come with a status or inside a stream."""

import html
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from spectre import Dispatch, SpectreError
from spectre_adapters.http._json import parse, valid_text

# Far more than is shown: the runtime must see a key whole to scrub it, and clips afterwards.
MAX_WORDS = 65_536

_TRANSIENT = frozenset({408, 429, 500, 502, 503, 504, 529})
# A gateway gave up on the model server, which may have done the work.
_MAY_HAVE_RUN = frozenset({502, 504})
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
_WORD_KEYS = ("error", "message", "detail", "msg", "errors", "error_description", "title")

# Gemini words its per-minute limits as a spent quota, so only these labels are believed.
_SPENT = frozenset(
    {
        "billing_error",
        "billing_hard_limit_reached",
        "billing_not_active",
        "exceeded_current_quota_error",
        "insufficient_quota",
    }
)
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
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]{1,12})?")


def status_error(status: int, headers: Mapping[str, str], body: bytes) -> SpectreError:
    """The error that a reply with this status stands for."""
    headers = {name.lower(): value for name, value in headers.items()}
    error = _read(body, status)
    error.dispatch = Dispatch.UNKNOWN if status in _MAY_HAVE_RUN else Dispatch.REFUSED
    request_id = next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), "")
    error.request_id = one_line(request_id) or error.request_id
    if (delay := _retry_after(headers)) is not None:
        error.retry_after = delay
    return error


def frame_error(frame: bytes) -> SpectreError:
    """The error that a provider reported under status 200. Its dispatch is the runtime's to say."""
    return _read(frame, None)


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


def one_line(text: str) -> str:
    """Valid text with nothing in it that a terminal or a log would act on."""
    return _BLANKS.sub(" ", valid_text(text[:MAX_WORDS])).strip()


def _read(body: bytes, status: int | None) -> SpectreError:
    layers = _layers(parse(body))
    marks = [
        layer.get(key) for layer in layers for key in ("status_code", "code", "status", "type")
    ]
    labels = [mark.lower() for mark in marks if isinstance(mark, str)]
    said = words(body)
    status = status or _stated_status(marks)
    meaning = status or _implied_status(labels, said)
    error = _classify(
        402 if _SPENT.intersection(labels) else meaning, f" (HTTP {status})" if status else ""
    )
    request_id = next((layer["request_id"] for layer in layers if "request_id" in layer), None)
    return SpectreError(
        error.code,
        f"{error.message}; it said: {said}" if said else error.message,
        retryable=error.code != "provider_quota_exhausted" and meaning in _TRANSIENT,
        status=status,
        request_id=one_line(request_id) if isinstance(request_id, str) else None,
        retry_after=_retry_delay(layers),
    )


def _classify(meaning: int | None, http: str) -> SpectreError:
    match meaning:
        case 401 | 403:
            return SpectreError(
                "provider_auth_failed",
                f"the provider denied access{http}: check the API key and what it may use",
            )
        case 402:
            return SpectreError(
                "provider_quota_exhausted",
                f"the account's quota or credit is spent{http}: check its plan and billing",
            )
        case 404:
            return SpectreError(
                "provider_rejected",
                f"the provider found no such model or path{http}: check the model and base_url",
            )
        case 429:
            return SpectreError(
                "provider_rate_limited",
                f"the provider's rate limit was reached{http}: slow down or try again later",
            )
        case 408 | 502 | 503 | 504 | 529:
            return SpectreError(
                "provider_unavailable", f"the provider is unavailable{http}: try again later"
            )
        case int() if 300 <= meaning < 400:
            return SpectreError(
                "provider_rejected",
                f"the provider sent a redirect{http}, which is never followed: correct base_url",
            )
        case int() if 400 <= meaning < 500:
            return SpectreError(
                "provider_rejected", f"the provider rejected the request{http}: correct it"
            )
    return SpectreError(
        "provider_error", f"the provider failed{http}: try again, or check the server's log"
    )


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


def _retry_delay(layers: list[dict[str, Any]]) -> float | None:
    """Google names the wait in the body."""
    details = layers[0].get("details") if layers else None
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and isinstance(delay := detail.get("retryDelay"), str):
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
