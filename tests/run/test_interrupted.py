"""Finishing an answer that a provider, a deploy or a crash cut off."""

import gc

import pytest
import trio

import spectre
from spectre.adapter import ProviderReasoning
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    RESUMABLE,
    STARTED,
    Fake,
    asks,
    collect,
    kinds,
    open_lab,
    raised,
    refusal,
    reset,
    settle,
    text_of,
    usage,
)

pytestmark = pytest.mark.mock_clock

AGAIN = spectre.Retry(interrupted=True)
CUT, WHOLE = ["The sky is bl"], ["The sky is blue.", usage(7, 5), DONE]
PREFILL = [spectre.Model("m", prefill=True)]


def story(attempts):
    return [(one.epoch, one.cause, one.error) for one in attempts]


@pytest.mark.parametrize(
    ("cut", "code"),
    [
        (CUT, "provider_truncated"),
        ([*CUT, HANG], "provider_stall_timeout"),
        ([reset()], "provider_truncated"),
    ],
)
async def test_a_providers_cut_is_followed_by_a_new_epoch_with_its_own_bill(cut, code):
    async with open_lab(cut, WHOLE, retry=AGAIN) as lab:
        result = await lab.generate()
    assert result.text == "The sky is blue."
    assert story(result.attempts) == [(1, None, code), (2, "provider_cut", None)]


async def test_without_the_option_or_for_a_job_a_cut_is_final():
    async with open_lab(CUT, CUT, WHOLE, retry=AGAIN) as lab:
        assert (await lab.failure(retry=spectre.Retry())).code == "provider_truncated"
        job = spectre.Job(task="t", input="hi", model="lab/m")
        assert (await raised(lab.runtime.run_job(job))).code == "provider_truncated"


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, 3),
        ({"budget": spectre.Budget(attempts=2)}, 2),
        ({"budget": spectre.Budget(duration=0.2)}, 1),
    ],
)
async def test_tries_end_with_their_count_their_budget_or_their_deadline(options, calls):
    async with open_lab(CUT, retry=AGAIN) as lab:
        error = await lab.failure(**options)
    assert (error.code, error.partial_text) == ("provider_truncated", CUT[0])
    assert len(lab.fake.calls) == calls


async def test_a_stream_ends_as_superseded_and_its_sequel_is_not_sent_until_it_is_read():
    async with open_lab(CUT, WHOLE, retry=AGAIN) as lab:
        async with await lab.stream() as old:
            last = (await collect(old))[-1]
        new = await lab.user.resume(old)
        await trio.sleep(10)
        assert (last.kind, last.error.reason, len(lab.fake.calls)) == (
            "superseded",
            "provider_cut",
            1,
        )
        assert (new.epoch, text_of(await collect(new))) == (2, "The sky is blue.")


async def test_a_sequel_that_nobody_can_resume_is_cancelled_at_once():
    async with open_lab(CUT, WHOLE, retry=AGAIN) as lab:
        await collect(await lab.stream(run_id="r"))
        gc.collect()
        await settle()
        assert ((await lab.user.run("r").status()).state, lab.slots) == ("cancelled", 0)


@pytest.mark.parametrize(("leave", "cause"), [("crash", "owner_lost"), ("close", "runtime_closed")])
@pytest.mark.parametrize("said", [CUT, []])
async def test_another_owner_finishes_the_answer_and_followers_are_told_to_clear(
    leave, cause, said
):
    async with open_cluster(Fake([*said, HANG], WHOLE), retry=AGAIN) as cluster:
        await (owner := await cluster.worker()).start(run_id="r")
        await trio.sleep(1)
        follower = (await cluster.worker()).user.run("r").follow()
        async with follower:
            seen = [await anext(follower)] if said else []
            await getattr(owner, leave)()
            events = [*seen, *await collect(follower)]
        assert (trio.current_time() < 3) == (leave == "close")
    first, second = events[-1].result.attempts
    assert (first.error, first.held, second.cause) == ("interrupted", not said, cause)
    assert not said or kinds(events)[:3] == ["delta", "superseded", "delta"]
    assert text_of(event for event in events if event.epoch == 2) == "The sky is blue."


@pytest.mark.parametrize("case", ["unnamed", "cancelled", "overdue"])
async def test_a_run_that_nobody_wants_any_more_is_not_revived(case):
    async with open_cluster(fake := Fake([*CUT, HANG], WHOLE), retry=AGAIN) as cluster:
        named = {} if case == "unnamed" else {"run_id": "r"}
        budget = spectre.Budget(duration=5 if case == "overdue" else 100)
        stream = await (owner := await cluster.worker()).stream(budget=budget, **named)
        await anext(reader := aiter(stream))
        await trio.sleep(1)
        await owner.crash()
        run = (await cluster.worker()).user.run(stream.run_id)
        if case == "cancelled":
            await run.cancel()
        error = await raised(run.result())
        del reader
    assert (error.kind, len(fake.calls)) == (
        "cancelled" if case == "cancelled" else "interrupted",
        1,
    )


async def test_a_run_that_keeps_killing_its_owners_stops():
    async with open_cluster(fake := Fake([*CUT, HANG]), retry=AGAIN) as cluster:
        await (worker := await cluster.worker()).start(run_id="r")
        for _ in range(5):
            await trio.sleep(15)
            await worker.crash()
            worker = await cluster.worker()
        assert ((await worker.user.run("r").status()).state, len(fake.calls)) == ("interrupted", 3)


async def test_a_call_that_can_be_resumed_is_not_paid_for_again():
    script = [STARTED, "a", 5, "b", DONE]
    async with open_cluster(fake := Fake(script, capabilities=RESUMABLE), retry=AGAIN) as cluster:
        await (owner := await cluster.worker()).start(run_id="r")
        await trio.sleep(1)
        await owner.crash()
        assert (await (await cluster.worker()).user.run("r").result()).text == "ab"
    assert len(fake.calls) == 1


async def test_finished_steps_and_tools_are_never_repeated():
    ran = []

    def pay() -> None:
        ran.append(1)

    fake = Fake(["Paying.", asks("pay")], [*CUT, HANG], WHOLE)
    async with open_cluster(fake, retry=AGAIN, tools=[pay]) as cluster:
        await (owner := await cluster.worker()).start(run_id="r", tools=[pay])
        await trio.sleep(1)
        await owner.crash()
        result = await (run := (await cluster.worker()).user.run("r")).result()
        assert text_of(await collect(run.follow())) == "Paying.The sky is blue."
    assert (ran, [one.step for one in result.attempts]) == ([1], [1, 2, 2])
    assert fake.calls[2].request == fake.calls[1].request


async def test_a_step_starts_again_on_the_routes_next_target():
    route = spectre.Route("r", [spectre.Tier("all", ["lab/a", "lab/b"])], retry=AGAIN)
    async with open_lab(CUT, CUT, WHOLE, routes=[route]) as lab:
        result = await lab.user.generate("hi", route="r")
    assert [one.model for one in result.attempts] == ["lab/a", "lab/b", "lab/b"]


@pytest.mark.sqlite_only
async def test_a_dead_workers_runs_call_again_a_few_at_a_time():
    times = []

    class Timed(Fake):
        def script_for(self, request):
            times.append(trio.current_time())
            return WHOLE if trio.current_time() else [*CUT, HANG]

    async with open_cluster(Timed(), retry=AGAIN) as cluster:
        owner = await cluster.worker()
        for _ in range(250):
            await owner.start()
        await trio.sleep(1)
        await owner.crash()
        adopter = await cluster.worker()
        await trio.sleep(30)
        assert len(await adopter.user.runs(state="completed", limit=300)) == 250
    assert max(times) - min(times[250:]) > 1.5


@pytest.mark.parametrize("rest", [[" blue."], ["The sky", " is blue."], ["The sky is", " blue."]])
async def test_a_model_with_prefill_goes_on_from_the_end_of_a_word(rest):
    async with open_lab(CUT, [*rest, DONE], retry=AGAIN, models=PREFILL) as lab:
        run = await lab.start(max_output_tokens=100)
        events = await collect(run.follow())
    asked = lab.fake.calls[1].request
    assert (asked.messages[-1].text, asked.prefill, asked.max_output_tokens) == (
        "The sky is",
        True,
        97,
    )
    assert (
        text_of(e for e in events if e.epoch == 2) == events[-1].result.text == "The sky is blue."
    )
    assert len(events[-1].result.messages) == 1


async def test_a_crash_is_continued_from_the_last_checkpoint():
    fake = Fake([*CUT, HANG], [" blue.", DONE], models=PREFILL)
    async with open_cluster(fake, retry=AGAIN) as cluster:
        await (owner := await cluster.worker()).start(run_id="r")
        await trio.sleep(1)
        await owner.crash()
        assert (await (await cluster.worker()).user.run("r").result()).text == "The sky is blue."


async def test_a_refused_prefill_gets_a_fresh_start_within_the_same_limits():
    refused = refusal(400, retryable=False)
    async with open_lab(CUT, refused, WHOLE, CUT, refused, retry=AGAIN, models=PREFILL) as lab:
        assert (await lab.generate()).text == "The sky is blue."
        two = spectre.Retry(interrupted=True, max_attempts=2)
        assert (await lab.failure(retry=two)).status == 400
    assert [call.request.prefill for call in lab.fake.calls] == [False, True, False, False, True]


@pytest.mark.parametrize(
    "cut", [[ProviderReasoning("Hm"), *CUT], ["<think>Hm</think>", *CUT], ["The"]]
)
async def test_a_step_that_is_not_plain_words_starts_again(cut):
    async with open_lab(cut, WHOLE, retry=AGAIN, models=PREFILL) as lab:
        assert (await lab.generate()).text == "The sky is blue."
    assert lab.fake.calls[1].request == lab.fake.calls[0].request


TEXTS = [
    "Héllo  wörld,\nthe 🐢 sky is blue.",
    "<reply>One <intent>hid den</intent> two `<al>` three</reply>",
    "So then <think>a b</think> it is <al>x y</al>done <b> now",
    "ha ha ha ha",
]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("echoes", [False, True])
@pytest.mark.parametrize("text", TEXTS)
async def test_no_cut_leaves_a_doubled_a_missing_or_a_hidden_piece_at_the_seam(text, echoes):
    class Model(Fake):
        """Writes `text`, or what follows a prefill in the part of it that readers are shown."""

        def script_for(self, request):
            if request.prefill:
                prefix = request.messages[-1].text
                assert whole.startswith(prefix)
                return [*(whole if echoes else whole[len(prefix) :]), DONE]
            cut = request.messages[0].text
            first = not any(call.request.messages[0].text == cut for call in self.calls)
            return [*text[: int(cut)]] if first and cut != "whole" else [*text, DONE]

    async with open_lab(fake=Model(models=PREFILL), retry=AGAIN) as lab:
        whole = (await lab.generate("whole")).text
        for cut in range(1, len(text)):
            events = await collect((await lab.start(str(cut))).follow())
            assert text_of(e for e in events if e.epoch == 2) == events[-1].result.text == whole
    assert any(call.request.prefill for call in lab.fake.calls)


async def test_a_continuation_that_changes_owner_before_it_is_sent_is_still_one():
    fake = Fake(CUT, [" blue.", DONE], models=PREFILL)
    async with open_cluster(fake, retry=AGAIN) as cluster:
        await (owner := await cluster.worker()).start(run_id="r", max_output_tokens=100)
        await trio.sleep(0.1)
        await owner.close()
        assert (await (await cluster.worker()).user.run("r").result()).text == "The sky is blue."
    assert (fake.calls[1].request.prefill, fake.calls[1].request.max_output_tokens) == (True, 97)


async def test_a_generate_with_no_run_id_is_not_revived_from_its_wait():
    async with open_cluster(fake := Fake(CUT, WHOLE), retry=AGAIN) as cluster:
        owner = await cluster.worker()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(owner.failure)
            await trio.sleep(0.1)
            await owner.close()
        adopter = await cluster.worker()
        await trio.sleep(5)
        assert ([run.state for run in await adopter.user.runs()], len(fake.calls)) == (
            ["interrupted"],
            1,
        )


async def test_text_that_an_extension_has_changed_is_not_continued():
    class Keep:
        sanitize = staticmethod(lambda text: text)
        init_stream = staticmethod(lambda: None)
        sanitize_chunk = staticmethod(lambda state, text: text)
        finish_stream = staticmethod(lambda state: "")

    async with open_lab(CUT, WHOLE, retry=AGAIN, models=PREFILL, extensions={"e": Keep()}) as lab:
        assert (await lab.generate(extensions="e")).text == "The sky is blue."
    assert not lab.fake.calls[1].request.prefill
