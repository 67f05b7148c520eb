import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre_adapters.http._errors import frame_error, status_error
from tests.support.recordings import JSON_VALUES, error_replies


def body(value):
    return json.dumps(value).encode()


@pytest.mark.parametrize(
    ("status", "code", "dispatch", "retryable"),
    [
        (307, "provider_rejected", "refused", False),
        (400, "provider_rejected", "refused", False),
        (401, "provider_auth_failed", "refused", False),
        (402, "provider_quota_exhausted", "refused", False),
        (403, "provider_auth_failed", "refused", False),
        (404, "provider_rejected", "refused", False),
        (408, "provider_unavailable", "refused", True),
        (429, "provider_rate_limited", "refused", True),
        (500, "provider_error", "refused", True),
        (501, "provider_error", "refused", False),
        (502, "provider_unavailable", "unknown", True),
        (503, "provider_unavailable", "refused", True),
        (504, "provider_unavailable", "unknown", True),
        (529, "provider_unavailable", "refused", True),
    ],
)
def test_status_follows_the_dispatch_table(status, code, dispatch, retryable):
    error = status_error(status, {}, b"")
    assert (error.code, error.dispatch, error.retryable) == (code, dispatch, retryable)
    assert error.status == status


def test_spent_quota_is_not_retried():
    error = status_error(429, {}, body({"error": {"code": "insufficient_quota"}}))
    assert (error.code, error.retryable) == ("provider_quota_exhausted", False)


def test_rate_limit_worded_as_a_quota_is_retried_after_the_delay_in_its_body():
    report = {"message": "You exceeded your current quota", "details": [{"retryDelay": "7s"}]}
    error = status_error(429, {}, body({"error": report}))
    assert (error.retryable, error.retry_after) == (True, 7)


@pytest.mark.parametrize("reply", error_replies())
def test_recorded_error_keeps_its_words_and_request_id(reply):
    error = status_error(reply["status"], {}, body(reply["body"]))
    assert error.message.endswith(reply["body"]["error"]["message"])
    assert error.request_id == reply["body"].get("request_id")
    assert (error.code, error.dispatch, error.retryable) == ("provider_rejected", "refused", False)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (body({"error": "no"}), "no"),
        (body([{"error": {"message": "no"}}]), "no"),
        (body({"object": "error", "message": "no"}), "no"),
        (body({"error": "Bad Request", "message": "no"}), "Bad Request: no"),
        (body({"detail": [{"loc": ["body", "n"], "msg": "missing"}]}), "missing at body.n"),
        (body({"error": {"message": "failed", "metadata": {"raw": "why"}}}), "failed: why"),
        (body({"odd": 1}), '{"odd": 1}'),
        (body({"error": "half \ud83d"}), "half \ufffd"),
        (b"a\r\n\x1b[2Jb \xff", "a [2Jb \ufffd"),
        (b"<html><style>p {}</style><p>Bad &amp; gone</p>", "Bad & gone"),
        (b"<p>odd&#" + b"9" * 5000, "odd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_words_are_found_in_any_shape_of_body(data, said):
    assert status_error(400, {}, data).message.endswith(f"it said: {said}")


def test_long_words_stay_whole_so_that_keys_can_be_scrubbed():
    assert status_error(400, {}, b"x" * 30_000 + b" sk-key").message.endswith("sk-key")


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"Retry-After": "3"}, 3),
        ({"retry-after": "3", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "0.5", "retry-after-ms": "soon"}, 0.5),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:09 GMT", "date": "1 Jan 2001 00:00:00 GMT"}, 9),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:09 GMT"}, 0),
        *[({"retry-after": junk}, None) for junk in ("", "-1", "nan", "inf", "9" * 400, "soon")],
    ],
)
def test_retry_after_is_read_in_every_form(headers, delay):
    assert status_error(429, headers, b"").retry_after == delay


def test_request_id_comes_from_the_headers_first():
    assert status_error(500, {"X-Request-Id": "a"}, body({"request_id": "b"})).request_id == "a"


@pytest.mark.parametrize(
    ("report", "code", "retryable"),
    [
        ({"type": "overloaded_error"}, "provider_unavailable", True),
        ({"code": "503"}, "provider_unavailable", True),
        ({"code": "rate_limit_exceeded"}, "provider_rate_limited", True),
        ({"type": "server_error"}, "provider_error", True),
        ({"type": "server_error", "status_code": 400}, "provider_rejected", False),
        ({"code": 429, "type": "insufficient_quota"}, "provider_quota_exhausted", False),
        ("it broke", "provider_error", False),
    ],
)
def test_error_frame_is_read_like_a_status_but_leaves_dispatch_open(report, code, retryable):
    error = frame_error(body({"error": report}))
    assert (error.code, error.retryable, error.dispatch) == (code, retryable, None)


KEYS = st.sampled_from(["message", "code", "details", "request_id", "metadata", "loc", "error"])


@given(
    st.binary() | st.dictionaries(KEYS, JSON_VALUES).map(body) | st.just(b"[" * 50_000), st.text()
)
def test_any_reply_gives_one_line_of_valid_text(data, retry_after):
    message = status_error(500, {"retry-after": retry_after}, data).message
    assert len(message.encode().decode().splitlines()) == 1
