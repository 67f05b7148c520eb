import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre_adapters.bedrock._errors import refusal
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
        (498, "provider_unavailable", "refused", True),
        (500, "provider_error", "refused", True),
        (501, "provider_error", "refused", False),
        (502, "provider_unavailable", "unknown", True),
        (503, "provider_unavailable", "refused", True),
        (504, "provider_unavailable", "unknown", True),
        *[(status, "provider_unavailable", "unknown", True) for status in (520, 522, 524, 527)],
        *[(status, "provider_unavailable", "refused", True) for status in (521, 523, 525, 530)],
        (526, "provider_unavailable", "refused", False),
        (529, "provider_unavailable", "refused", True),
    ],
)
def test_status_follows_the_dispatch_table(status, code, dispatch, retryable):
    error = status_error(status, {}, b"")
    assert (error.code, error.dispatch, error.retryable) == (code, dispatch, retryable)
    assert error.status == status


def quotas(*ids):
    violations = [{"quotaId": f"GenerateRequests{id}PerProjectPerModel"} for id in ids]
    return {"details": [{"violations": violations}, {"retryDelay": "1s"}]}


CREDIT = "provider_quota_exhausted", "credit_exhausted", False
DAILY = "provider_quota_exhausted", "daily_quota_exhausted", False
KEY = "provider_auth_failed", "invalid_api_key", False
CONTEXT = "provider_rejected", "context_length_exceeded", False
RATE = "provider_rate_limited", None, True
CAUSES = [
    (402, "Pay up.", CREDIT),
    (429, {"code": "insufficient_quota"}, CREDIT),
    (429, {"code": "project_spend_limit_exceeded"}, CREDIT),
    (400, {"code": "Arrearage"}, CREDIT),
    (400, "Your credit balance is too low for this.", CREDIT),
    (400, "You have reached your specified workspace API usage limits.", CREDIT),
    (403, "Your team has either used all available credits or more.", CREDIT),
    (429, {"code": "1113", "message": "Insufficient balance or no resource package."}, CREDIT),
    (429, quotas("PerDay"), DAILY),
    (429, quotas("PerMinute", "PerDay"), DAILY),
    (429, json.dumps({"error": quotas("PerDay")}), DAILY),
    (429, "Rate limit reached on tokens per day (TPD): Limit 100000", DAILY),
    (429, "Rate limit exceeded: free-models-per-day.", DAILY),
    (429, quotas("PerMinute") | {"message": "You exceeded your current quota"}, RATE),
    (429, "Limit of 20 requests per minute. Pay to get 1000 per day.", RATE),
    (429, "Too many tokens: reduce the length of the messages, or wait.", RATE),
    (401, "Who are you?", KEY),
    (400, {"details": [{"reason": "API_KEY_INVALID"}]}, KEY),
    (400, "API key expired. Renew it.", KEY),
    (400, "Incorrect API key provided: xa***yz.", KEY),
    (403, "This model is not open to you.", ("provider_auth_failed", None, False)),
    (400, {"code": "context_length_exceeded"}, CONTEXT),
    (500, {"type": "exceed_context_size_error"}, CONTEXT),
    (500, "the request exceeds the available context size", CONTEXT),
    (400, "prompt is too long: 213462 tokens > 200000 maximum", CONTEXT),
    (400, "input length and `max_tokens` exceed context limit: 9 + 9 > 10", CONTEXT),
    (400, "The input token count (1196265) exceeds the maximum number of tokens", CONTEXT),
    (400, "This model's maximum prompt length is 131072", CONTEXT),
    (400, "The input (9 tokens) is longer than the model's context length (8 tokens).", CONTEXT),
    (400, "the input length exceeds the context length", CONTEXT),
    (502, "Upstream: this model's maximum context length is 8 tokens", CONTEXT),
    (400, "max_tokens is too large", ("provider_rejected", None, False)),
    (400, 'No tool is named "overloaded".', ("provider_rejected", None, False)),
    (498, {"code": "capacity_exceeded"}, ("provider_unavailable", "overloaded", True)),
    (503, "The model is overloaded.", ("provider_unavailable", "overloaded", True)),
    (429, "Service tier capacity exceeded.", ("provider_rate_limited", "overloaded", True)),
    (521, "Web server is down", ("provider_unavailable", "gateway_failed", True)),
]


@pytest.mark.parametrize(("status", "report", "expected"), CAUSES)
def test_cause_is_recognized_under_any_status_and_inside_a_stream(status, report, expected):
    report = {"message": report} if isinstance(report, str) else report
    error = status_error(status, {}, body({"error": report}))
    assert (error.code, error.reason, error.retryable, error.dispatch) == (*expected, "refused")
    assert error.retryable or error.retry_after is None
    error = frame_error(body({"error": report | {"status_code": status}}))
    assert (error.code, error.reason, error.retryable, error.dispatch) == (*expected, None)


WINDOW = "This model's maximum context length is 8192 tokens. However, you requested"
# In each of these, the place of the prompt's size is left open.
WITH_A_PROMPT = [
    "input length and `max_tokens` exceed context limit: {} + 4096 > 8192, decrease input length",
    WINDOW + " 9999 tokens ({} in the messages, 4096 in the completion). Please reduce the length "
    "of the messages or completion.",
    WINDOW + " 9999 tokens ({} in your prompt; 4096 for the completion).",
    WINDOW + " about 9999 tokens ({} of text input, 90 of tool input, 4096 in the output).",
    WINDOW + " 4096 output tokens and your prompt contains at least {} input tokens, for a total",
    "'max_tokens' or 'max_completion_tokens' is too large: 4096. This model's maximum context "
    "length is 8192 tokens and your request has {} input tokens",
    "Requested token count exceeds the model's maximum context length of 8192 tokens. You "
    "requested a total of 9999 tokens: {} tokens from the input messages and 4096 tokens for the "
    "completion.",
    "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: {} `inputs` tokens and 4096",
]
CAP_IS_TOO_HIGH = [
    "max_tokens is too large: 32768. This model supports at most 16384 completion tokens",
    "Invalid 'max_output_tokens': integer above maximum value. Expected a value <= 100000",
    "max_tokens: 128000 > 64000, which is the maximum allowed number of output tokens for claude",
    "This request requires more credits, or fewer max_tokens. You requested up to 65536 tokens",
    "`max_completion_tokens` must be less than or equal to `8192`",
    "max_tokens for `llama-3.1-8b-instant` must be less than or equal to 8000",
    "Please reduce the length of the messages or completion.",
    "Request too large for model `m` on tokens per minute (TPM): Limit 6000, Requested 22307",
    "The maximum tokens you requested exceeds the model limit of 2048. Try again",
    "Unable to submit request because it has a maxOutputTokens value of 100000 but the supported "
    "range is from 1 (inclusive) to 8193 (exclusive).",
    "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
    "Range of max_tokens should be [1, 8192]",
    "max_tokens (384000) exceeds model's maximum output tokens (65536)",
    "max_tokens=32768 cannot be greater than max_model_len=8192.",
    "this model does not support max tokens > 524288",
    WINDOW + " 8192 output tokens and your prompt contains 92 characters (more than 0 characters, "
    "which is the upper bound for 0 input tokens).",
    *(words.format(8000) for words in WITH_A_PROMPT),
]
CAP_IS_NOT_THE_CAUSE = [
    "prompt is too long: 213462 tokens > 200000 maximum",
    "The input token count (1196265) exceeds the maximum number of tokens allowed (1048576).",
    "This model's maximum context length is 8192 tokens. However, your messages resulted in 8545 "
    "tokens. Please reduce the length of the messages.",
    WINDOW + " about 9999 tokens (5000 of text input, 4000 of image input, 999 in the output).",
    WINDOW + " 0 output tokens and your prompt contains 900000 characters",
    "`max_tokens` must be greater than `thinking.budget_tokens`.",
    "max_tokens must be at least 1, got -186.",
    "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16",
    "Unsupported parameter: 'max_tokens' is not supported with this model.",
    "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000.",
    *(words.format(8192) for words in WITH_A_PROMPT),
]


@pytest.mark.parametrize("words", CAP_IS_TOO_HIGH + CAP_IS_NOT_THE_CAUSE)
def test_the_cap_is_named_only_where_a_lower_one_could_pass(words):
    field = "max_output_tokens" if words in CAP_IS_TOO_HIGH else None
    report = body({"error": {"message": words}})
    assert status_error(400, {}, report).field == frame_error(report).field == field
    amazons = {"x-amzn-errortype": "ValidationException"}
    assert refusal(status_error(400, {}, b""), amazons, body({"message": words})).field == field


@pytest.mark.parametrize("status", [504, 524])
def test_gateway_that_stopped_waiting_inside_a_stream_may_have_been_billed(status):
    error = frame_error(body({"error": {"code": status}}))
    assert (error.reason, error.dispatch) == ("gateway_failed", "unknown")


@pytest.mark.parametrize(
    ("status", "advice", "retryable"),
    [
        (500, "false", False),
        (429, "false", False),
        (409, "true", True),
        (402, "true", False),
        (500, "?", True),
    ],
)
def test_providers_advice_on_retrying_is_obeyed(status, advice, retryable):
    assert status_error(status, {"X-Should-Retry": advice}, b"").retryable is retryable


def test_reason_survives_pickling():
    assert pickle.loads(pickle.dumps(status_error(402, {}, b""))).reason == "credit_exhausted"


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


@pytest.mark.parametrize("header", ["X-Request-Id", "mistral-correlation-id"])
def test_request_id_comes_from_the_headers_first(header):
    assert status_error(500, {header: "a"}, body({"request_id": "b"})).request_id == "a"


@pytest.mark.parametrize(
    ("report", "code", "retryable"),
    [
        ({"type": "overloaded_error"}, "provider_unavailable", True),
        ({"code": "capacity_exceeded"}, "provider_unavailable", True),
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


@pytest.mark.parametrize(
    ("advice", "headers", "more", "expected"),
    [
        ("Please try again in 8.64s.", {"retry-after": "9"}, {}, RATE),
        ("Please try again in 864ms.", {}, {}, RATE),
        ("", {"retry-after-ms": "864"}, {}, RATE),
        ("Please try again in 7m12.5s.", {}, {}, DAILY),
        ("Please try again in 2h0m1s.", {}, {}, DAILY),
        ("", {"retry-after": "7200"}, {}, DAILY),
        ("", {"retry-after": "1"}, quotas("PerDay"), DAILY),
    ],
)
def test_daily_limit_is_spent_only_if_no_short_wait_is_stated(advice, headers, more, expected):
    report = {"message": f"Rate limit reached on requests per day (RPD). {advice}"} | more
    error = status_error(429, headers, body({"error": report}))
    assert (error.code, error.reason, error.retryable) == expected
