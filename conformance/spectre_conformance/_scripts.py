"""Scripts that several checks use."""

from spectre import Finish
from spectre_conformance._subject import Script, ScriptedCall

REASONING = ("Let me ", "think: 天気\n")
CALL = ScriptedCall("call_a", "weather", ('{"city": "Oslo"}',))
# It is cut inside a name and an escape, and on both sides of a space that matters.
FRAGMENTED = ScriptedCall(
    "call_b", "weather", ('{"ci', 'ty": "Troms\\u00', "f8", " ", 'Ø", "days": ', "[1, 2]}")
)
# Neither the ids nor the names are in alphabetical order.
PARALLEL = (CALL, FRAGMENTED, ScriptedCall("call_0", "clock", ('{"zone"', ": 1}")))


def calling_tools(*calls: ScriptedCall) -> Script:
    return Script(deltas=("Looking.",), tool_calls=calls, finish=Finish.TOOL_CALLS)
