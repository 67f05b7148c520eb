import pytest
import trio

import spectre
from spectre import Dispatch, Retry
from spectre.adapter import ProviderFailed
from tests.support.fake import DONE, STARTED, open_lab, raised, refusal, reset, settle, usage

pytestmark = pytest.mark.mock_clock

OK = ["ok", usage(3, 1), DONE]
OVERLOADED = [STARTED, usage(9, 0), ProviderFailed(refusal(529, dispatch=None))]


@pytest.mark.parametrize("first", [refusal(429), refusal(dispatch=Dispatch.NOT_SENT), OVERLOADED])
async def test_a_transient_failure_that_cost_nothing_is_retried_in_the_same_epoch(first):
    async with open_lab(first, OK) as lab:
        last = (await lab.events())[-1]
    assert (last.epoch, last.result.text) == (1, "ok")
    assert last.result.usage == spectre.Usage(input_tokens=3, output_tokens=1)
    assert [attempt.error for attempt in last.result.attempts] == ["provider_error", None]


async def test_there_are_two_retries_with_growing_waits():
    async with open_lab(refusal(503)) as lab:
        error = await lab.failure()
    assert (len(lab.fake.calls), error.status, error.dispatch) == (3, 503, "refused")
    assert 0.75 <= trio.current_time() <= 1.5
    assert error.usage.cost == 0


@pytest.mark.parametrize(
    ("script", "dispatch", "held"),
    [
        (refusal(400, retryable=False), "refused", False),
        (refusal(502, dispatch=Dispatch.UNKNOWN), "unknown", True),
        ([reset()], "unknown", True),
        ([], "unknown", True),
        (["a", reset()], "answered", False),
        (["a", ProviderFailed(refusal(529))], "answered", False),
    ],
)
async def test_nothing_else_is_retried_by_default(script, dispatch, held):
    async with open_lab(script, OK) as lab:
        error = await lab.failure()
    [attempt] = error.attempts
    assert (error.dispatch, attempt.held, len(lab.fake.calls)) == (dispatch, held, 1)
    assert (error.usage.quality == "unavailable") == held


async def test_an_unknown_attempt_is_retried_on_opt_in_but_never_an_answered_one():
    async with open_lab([reset()], ["a", reset()], OK, retry=Retry(unknown=True)) as lab:
        error = await lab.failure()
    assert [attempt.dispatch for attempt in error.attempts] == ["unknown", "answered"]


async def test_retry_after_is_honoured_within_the_deadline():
    async with open_lab(refusal(retry_after=42), OK, refusal(retry_after=4000)) as lab:
        await lab.generate()
        assert trio.current_time() == 42
        error = await lab.failure()
    assert (error.retry_after, trio.current_time()) == (4000, 42)


async def test_a_cancel_during_the_backoff_prevents_the_retry():
    async with open_lab(refusal(retry_after=42), OK) as lab:
        run = await lab.start()
        await settle()
        await run.cancel()
        error = await raised(run.result())
        await trio.sleep(50)
    assert (error.kind, len(lab.fake.calls)) == ("cancelled", 1)
