"""Every check, by name, in the order in which faults are best mended.

A check comes after those that it needs.
"""

from types import ModuleType
from typing import Any

from spectre_conformance._bench import Bench
from spectre_conformance._check import Check
from spectre_conformance._checks import (
    conduct,
    credentials,
    declarations,
    encoder,
    events,
    failures,
    limits,
    recordings,
    recovery,
    request,
    sinks,
    tools,
    transport,
    usage,
)
from spectre_conformance._sink_bench import SinkBench


def _gather(*modules: ModuleType) -> dict[str, Check[Any]]:
    values = (value for module in modules for value in vars(module).values())
    return {value.name: value for value in values if isinstance(value, Check)}


CHECKS: dict[str, Check[Bench]] = _gather(
    *(declarations, encoder, events, tools, usage, limits, recordings),
    *(transport, request, credentials, failures, conduct, recovery),
)
SINK_CHECKS: dict[str, Check[SinkBench]] = _gather(sinks)
