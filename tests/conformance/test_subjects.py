"""What the suite makes of a Subject: one from the release, one with a fault, and recordings."""

import itertools
import json

import attrs
import pytest

from spectre import ToolCall, Usage
from spectre_adapters.ollama import OllamaAdapter
from spectre_conformance import Recording, Script, ScriptedCall, Subject, run
from tests.conformance import toy
from tests.conformance.dialects import ollamas_card
from tests.conformance.planted import on_httpx, on_kit, zenith
from tests.conformance.planted.bugs import BUGS, edited

SOUND = zenith.subject(on_kit.Zenith)


def failures(report):
    return {o.check: o.detail for o in report.outcomes if o.status == "failed"}


def test_what_a_released_encoder_cannot_say_is_not_checked_and_the_report_says_how_to():
    def encode(script):
        frames = [{"message": {"content": text}, "done": False} for text in script.deltas]
        reason = {"stop": "stop", "length": "length"}[script.finish]
        frames.append({"done": True, "done_reason": reason, "eval_count": script.output_tokens})
        return [json.dumps(frame).encode() + b"\n" for frame in frames]

    report = run(Subject(OllamaAdapter, encode, intercept=ollamas_card))
    assert report.ok, str(report)
    outcomes = {outcome.check: outcome for outcome in report.outcomes}
    for check, how in {
        "reasoning": "script.reasoning",
        "other-finishes": "in finishes",
        "stream-error": "script.error",
        "tool-call": "script.tool_calls",
        "tool-fragments": "script.tool_calls",
        "parallel-tool-calls": "script.tool_calls",
        "empty-tool-call": "script.tool_calls",
        "tool-progress": "script.tool_calls",
        "broken-tool-call": "script.tool_calls",
        "usage": "script.input_tokens",
        "cache-read-usage": "script.cache_read_tokens",
        "cache-write-usage": "script.cache_write_tokens",
        "reasoning-usage": "script.reasoning_tokens",
        "recordings": "recordings",
    }.items():
        assert str(outcomes[check]).startswith(f"skipped  {check}: not checked: ")
        assert how in outcomes[check].detail


COUNTER = itertools.count()


def unescaped(script):
    yield from (f'data: {{"text": "{text}"}}\n\n'.encode() for text in script.deltas)
    yield from zenith.encode(script)[-3:]


@pytest.mark.parametrize(
    ("encode", "finding"),
    [
        (lambda script: script.words, "encode raised AttributeError("),
        (lambda script: ["text"], "must give bytes for each wire event"),
        (lambda script: b"".join(zenith.encode(script)), "must give bytes for each wire event"),
        (lambda script: [b"".join(zenith.encode(script))], "joins wire events"),
        (lambda script: zenith.encode(Script()), "leaves out some of script.deltas"),
        (lambda script: [b": %d\n\n" % next(COUNTER)], "other items each time"),
        (lambda script: [item[:-1] for item in zenith.encode(script)], "no blank line"),
        (lambda script: zenith.encode(script)[:-3], "no ending after the last delta"),
        (unescaped, "the broken JSON"),
    ],
)
def test_a_fault_in_the_encoder_is_one_failure_and_is_named_as_that(encode, finding):
    (detail,) = failures(run(attrs.evolve(SOUND, encode=encode))).values()
    assert finding in detail
    assert detail.endswith("Correct the Subject. This says nothing about the adapter.")


def test_so_is_one_that_only_some_scripts_meet():
    def encode(script):
        return zenith.encode(script) + [call.args for call in script.tool_calls]

    (detail,) = failures(run(attrs.evolve(SOUND, encode=encode))).values()
    assert "the Subject's encode raised AttributeError(" in detail


@pytest.mark.parametrize(
    ("subject", "check", "finding"),
    [
        (attrs.evolve(SOUND, intercept=lambda r: r.json), "round-trip", "intercept raised"),
        (attrs.evolve(SOUND, intercept=lambda r: 200), "round-trip", "not a response"),
        (attrs.evolve(toy.subject(), follow_up=lambda r: []), "cancel", "follow_up raised"),
        (attrs.evolve(toy.subject(), follow_up=lambda *_: "{}"), "cancel", "not pieces of bytes"),
    ],
)
def test_so_is_one_in_its_other_functions(subject, check, finding):
    detail = failures(run(subject, check))[check]
    assert finding in detail
    assert "This says nothing about the adapter" in detail


def test_an_encoder_is_blamed_if_the_adapter_reads_the_real_provider_and_not_it():
    def encode(script):
        return [item.replace(b'"end"', b'"over"') for item in zenith.encode(script)]

    recording = Recording("real", b"".join(zenith.encode(Script())), finish="stop")
    subject = attrs.evolve(zenith.subject(on_httpx.Zenith, recordings=[recording]), encode=encode)
    assert "cannot read as it can 'real'" in failures(run(subject))["encoder"]


def test_an_event_may_be_given_a_line_at_a_time():
    def encode(script):
        return b"".join(zenith.encode(script)).splitlines(keepends=True)

    assert run(attrs.evolve(SOUND, encode=encode), "event-at-limit", "event-past-limit").ok


CALL = ScriptedCall("c1", "f", ('{"a"', ": 1}"))
SCRIPT = Script(reasoning=("Hm",), deltas=("Hi",), tool_calls=(CALL,), finish="tool_calls")
TOOLS = Recording(
    "tools",
    b": ping\n\n".join(zenith.encode(SCRIPT)),
    finish="tool_calls",
    text="Hi",
    reasoning="Hm",
    tool_calls=[ToolCall("c1", "f", {"a": 1})],
    usage=Usage(input_tokens=11),
)


def replayed(recording, adapter=on_kit.Zenith):
    return run(zenith.subject(adapter, recordings=[recording]), "recordings").outcomes[0]


@pytest.mark.parametrize(
    "recording",
    [
        TOOLS,
        Recording("items", zenith.encode(Script(deltas=("Hi",))), finish="stop", text="Hi"),
        Recording("error", zenith.encode(Script(deltas=(), error="No")), error="provider_error"),
        Recording("cut", b'data: {"text": "Hi"}\n\n', error="provider_truncated", text="Hi"),
    ],
    ids=lambda recording: recording.name,
)
def test_a_recording_with_its_true_outcome_passes(recording):
    assert str(replayed(recording)) == "passed   recordings"


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"finish": "stop"}, "in place of stop"),
        ({"finish": None, "error": "provider_error"}, "in place of provider_error"),
        ({"text": "Ho"}, "the text 'Hi' in place of 'Ho'"),
        ({"reasoning": ""}, "the reasoning 'Hm' in place of ''"),
        ({"tool_calls": [ToolCall("c1", "f", {"a": 2})]}, "f({'a': 2})"),
        ({"usage": Usage(output_tokens=5)}, "output_tokens of 23 in place of 5"),
    ],
)
def test_a_recording_with_another_outcome_fails_by_name(change, finding):
    detail = replayed(attrs.evolve(TOOLS, **change)).detail
    assert finding in detail
    assert "in the recording 'tools'" in detail


def test_a_recording_shows_a_bug_that_no_script_does():
    (bug,) = [bug for bug in BUGS if bug.name == "httpx: takes a comment for data"]
    assert "Zenith sent broken JSON" in replayed(TOOLS, bug.adapter()).detail


def test_a_recording_is_replayed_under_every_split():
    adapter = edited(
        on_httpx, "(self.rest + item)", '(self.rest + item.replace(b"\\r\\n", b"\\n"))'
    )
    body = b"".join(zenith.encode(Script())).replace(b"\n", b"\r\n")
    assert (
        "with the body in items" in replayed(Recording("crlf", body, finish="stop"), adapter).detail
    )


def test_a_recording_is_cut_at_every_point():
    stop = 'reply.stop(frame.id == "early" and Finish.STOP, final=False)'
    adapter = edited(on_kit, "reply.text(frame.text)", f"reply.text(frame.text); {stop}")
    body = b'data: {"id": "early"}\n\n' + b"".join(zenith.encode(Script())[1:])
    assert "with the body cut at" in replayed(Recording("it", body, finish="stop"), adapter).detail
