"""Every check, by name, in the order in which faults are best mended."""

from types import ModuleType
from typing import Any

from spectre_conformance._bench import Bench
from spectre_conformance._check import Check
from spectre_conformance._checks import (
    declarations,
    events,
    limits,
    recovery,
    sinks,
    transport,
    usage,
)
from spectre_conformance._sink_bench import SinkBench


def _gather(*modules: ModuleType) -> dict[str, Check[Any]]:
    values = (value for module in modules for value in vars(module).values())
    return {value.name: value for value in values if isinstance(value, Check)}


CHECKS: dict[str, Check[Bench]] = _gather(declarations, events, usage, limits, transport, recovery)
SINK_CHECKS: dict[str, Check[SinkBench]] = _gather(sinks)
