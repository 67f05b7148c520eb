"""Streams that the provider really sent."""

from spectre_conformance._bench import Bench
from spectre_conformance._check import Breach, SubjectFault, check, not_checked, noting, show
from spectre_conformance._reading import Decoded, describe_calls, figures
from spectre_conformance._replays import expect_any_split, expect_no_cut_completes, pieces
from spectre_conformance._subject import Recording


@check(
    "A recorded stream has its outcome however it is split, and no cut of it passes for whole.",
    "Decode what the provider really sends, or correct the outcome in the Recording.",
    needs=(
        "white-space other-finishes stream-error chunking truncation parallel-tool-calls "
        "empty-tool-call cache-read-usage cache-write-usage reasoning-usage"
    ),
)
async def recordings(bench: Bench) -> None:
    if not bench.subject.recordings:
        raise not_checked("give the Subject some recordings")
    for recording in bench.subject.recordings:
        if not isinstance(recording.body, bytes):
            items = list(recording.body)
        elif bench.is_byte_stream:
            items = pieces(recording.body)
        else:
            raise SubjectFault(f"the Recording {recording.name!r} needs a list of whole items")
        with noting(f"in the recording {recording.name!r}"):
            _expect_outcome(whole := bench.decode(items), recording)
            if (body := bench.joined(items)) is not None:
                expect_any_split(bench, body, whole)
            expect_no_cut_completes(bench, items, whole)


def _expect_outcome(reading: Decoded, recording: Recording) -> None:
    code = reading.error.code if reading.error else None if reading.finish else "provider_truncated"
    if (reading.finish, code) != (recording.finish, recording.error):
        wanted = recording.finish or recording.error
        raise Breach(f"the ending {show(reading.ending)} in place of {wanted}")
    for part, found, text in (
        ("text", reading.answer, recording.text),
        ("reasoning", reading.reasoning, recording.reasoning),
    ):
        if text not in (None, found):
            raise Breach(f"the {part} {show(found)} in place of {show(text)}")
    if (calls := recording.tool_calls) is not None:
        # Where the provider gives no ids, they are the adapter's to make up.
        has_ids = any(call.id in repr(recording.body) for call in calls)
        made, listed = (
            [(has_ids and call.id, call.name, call.arguments) for call in some]
            for some in (reading.tool_calls, calls)
        )
        if made != listed:
            raise Breach(
                f"the calls {describe_calls(reading.tool_calls)} "
                f"in place of {describe_calls(calls)}"
            )
    for name, figure in (figures(recording.usage) if recording.usage else {}).items():
        if reading.usage.get(name) != figure:
            raise Breach(f"{name} of {reading.usage.get(name)} in place of {figure}")
