"""The tool calls that a decoder puts together."""

import json

import attrs

from spectre import Finish
from spectre.adapter import ProviderArguments
from spectre_conformance._bench import Bench
from spectre_conformance._check import Breach, SubjectFault, check, not_checked, show
from spectre_conformance._reading import Decoded, describe_calls
from spectre_conformance._scripts import CALL, FRAGMENTED, PARALLEL, calling_tools
from spectre_conformance._subject import ScriptedCall


@check(
    "A tool call is in ProviderCompleted with its id, name and arguments, and ends as tool_calls.",
    "Collect each call, and keep it out of the text. On the kit, use reply.tool_call().",
    needs="finish-reason",
)
async def tool_call(bench: Bench) -> None:
    _expect_calls(bench, CALL)


@check(
    "Arguments that come in fragments are joined before they are parsed.",
    "Append each fragment, as it is, to its call. Parse once the call is over.",
    needs="tool-call",
)
async def tool_fragments(bench: Bench) -> None:
    _need_fragments(bench)
    _expect_calls(bench, FRAGMENTED)


@check(
    "Parallel calls stay apart and in order, each under an id of its own.",
    "Keep a call for each of the provider's indexes or ids, even if two have one name.",
    needs="tool-fragments",
)
async def parallel_tool_calls(bench: Bench) -> None:
    bench.need_carried(tool_calls=(CALL,))
    if not bench.carries(calling_tools(*PARALLEL), tool_calls=PARALLEL[:1]):
        raise not_checked("have encode send all of script.tool_calls, if the provider can")
    _expect_calls(bench, *PARALLEL)


@check(
    "A call with no arguments has an empty dict of them.",
    "Take both no text and {} for no arguments.",
    needs="tool-call",
)
async def empty_tool_call(bench: Bench) -> None:
    for fragments in (), ("{}",):
        _expect_calls(bench, attrs.evolve(CALL, fragments=fragments))


@check(
    "Fragments of arguments are reported as they come, so the runtime can time and bound them.",
    "Emit ProviderArguments for each fragment.",
    needs="tool-fragments",
)
async def tool_progress(bench: Bench) -> None:
    _need_fragments(bench)
    *first, last = FRAGMENTED.fragments
    other = attrs.evolve(FRAGMENTED, fragments=(*first, last.replace("2", "3")))
    reading = Decoded()
    reading.feed(
        bench.decoder(), bench.until_change(calling_tools(FRAGMENTED), tool_calls=(other,))
    )
    if not (found := reading.output(ProviderArguments)).startswith(wanted := "".join(first)):
        raise Breach(f"the fragments {show(found)} by the time that {show(wanted)} had come")


@check(
    "A call whose arguments are not JSON fails the reply. It is neither mended nor left out.",
    "Fail with invalid_tool_call.",
    needs="tool-fragments malformed",
)
async def broken_tool_call(bench: Bench) -> None:
    bench.need_carried(tool_calls=(CALL,))
    try:
        wire = bench.wire(calling_tools(attrs.evolve(CALL, fragments=('{"city": "Os',))))
    except SubjectFault as fault:
        if isinstance(fault.__cause__, json.JSONDecodeError):
            raise not_checked("have encode send a call's fragments, if the provider can") from None
        raise
    if (reading := bench.decode(wire)).error is None:
        raise Breach(f"no error, but the calls {describe_calls(reading.tool_calls)}")
    reading.expect_billable()


def _need_fragments(bench: Bench) -> None:
    bench.need_carried(tool_calls=(CALL,))
    whole = attrs.evolve(FRAGMENTED, fragments=("".join(FRAGMENTED.fragments),))
    if not bench.carries(calling_tools(FRAGMENTED), tool_calls=(whole,)):
        raise not_checked("have encode send each of a call's fragments, if the provider can")


def _expect_calls(bench: Bench, *calls: ScriptedCall) -> None:
    bench.need_carried(tool_calls=(CALL,))
    script = calling_tools(*calls)
    reading = bench.decode(bench.wire(script))
    reading.expect(script.text)
    found = reading.tool_calls
    shown = f"the calls {describe_calls(found)}"
    wanted = [(call.name, call.arguments) for call in calls]
    if [(call.name, call.arguments) for call in found] != wanted:
        raise Breach(f"{shown} in place of {show(wanted)}")
    ids = [call.id for call in found]
    if len(set(ids)) < len(ids):
        raise Breach(f"{shown}, which share an id")
    has_ids = bench.carries(calling_tools(CALL), tool_calls=(attrs.evolve(CALL, id="other"),))
    if has_ids and ids != [call.id for call in calls]:
        raise Breach(f"{shown}, whose ids are not the provider's")
    if reading.finish is not Finish.TOOL_CALLS:
        raise Breach(f"the finish {reading.finish} for a reply that calls a tool")
