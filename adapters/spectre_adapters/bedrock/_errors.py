"""Amazon's exceptions. Their type is in a header, and their status often misleads."""

import json
import re
from collections.abc import Mapping
from typing import Any

from spectre import Dispatch, SpectreError
from spectre_adapters.http import provider_error

# Inside a stream, an exception has no status of its own.
_STATUSES = {
    "validationException": 400,
    "accessDeniedException": 403,
    "modelTimeoutException": 408,
    "throttlingException": 429,
    "serviceQuotaExceededException": 429,
    "internalServerException": 500,
    "modelStreamErrorException": 500,
    "serviceUnavailableException": 503,
}
# Credentials that are wrong or have expired get a 403, as do those that merely lack a permission.
_BAD_CREDENTIALS = frozenset(
    {"ExpiredTokenException", "InvalidSignatureException", "UnrecognizedClientException"}
)
_BAD_API_KEY = re.compile("api key|bearer token", re.IGNORECASE)


def stream_report(headers: Mapping[str, str], payload: bytes) -> bytes:
    """An exception inside a stream, as the JSON of an error that the kit can read."""
    kind = headers.get(":exception-type") or headers.get(":error-code", "")
    words = headers.get(":error-message") or _words(payload) or kind
    return _report(words, status_code=_STATUSES.get(kind[:1].lower() + kind[1:]))


def refusal(error: SpectreError, headers: Mapping[str, str], body: bytes) -> SpectreError:
    """Corrects the kit's reading of a reply whose status is not 2xx."""
    # As in "com.amazon.coral.service#ExpiredTokenException:http://internal.amazon.com/".
    kind = headers.get("x-amzn-errortype", "").partition(":")[0].rpartition("#")[2]
    if not kind:
        return error
    words, status = _words(body) or kind, error.status
    if kind in _BAD_CREDENTIALS or (status == 403 and _BAD_API_KEY.search(words)):
        return provider_error(_report(words, code="invalid_api_key"), status, headers)
    like = status
    if kind == "ModelErrorException":
        # The status is 424, whatever the model's own server said.
        original = _fields(body).get("originalStatusCode")
        like = original if isinstance(original, int) and 400 <= original < 600 else 500
    elif kind == "ModelNotReadyException":
        like = 503  # The status is 429, but no rate was too high: the model is being loaded.
    elif kind == "ServiceQuotaExceededException":
        like = 429  # The status is 400, but a retry or another target may succeed.
    error = provider_error(_report(words), like, headers)
    error.status = status
    error.message = error.message.replace(f"(HTTP {like})", f"(HTTP {status})", 1)
    if kind == "ModelTimeoutException":
        error.dispatch = Dispatch.UNKNOWN
    return error


def _report(words: str, **marks: object) -> bytes:
    return json.dumps({"error": {"message": words, **marks}}).encode()


def _words(body: bytes) -> str:
    fields = _fields(body)
    said = (fields.get(name) for name in ("message", "Message", "originalMessage"))
    return ": ".join(dict.fromkeys(text for text in said if text and isinstance(text, str)))


def _fields(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {"message": body.decode("utf-8", "replace")}
    return fields if isinstance(fields, dict) else {}
