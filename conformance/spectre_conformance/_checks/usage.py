"""What a decoder reports of tokens and cost."""

from decimal import Decimal
from typing import Any

import attrs

from spectre.adapter import Capability, ProviderDelta, ProviderUsage
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import Breach, check, show
from spectre_conformance._reading import Decoded, figures

_TOTALS = ("input_tokens", "output_tokens")


@check(
    "Usage is running totals, which never fall and end at the provider's, after the last output.",
    "Report totals rather than increments, None for what is unknown, and usage after text.",
    needs="text",
)
async def usage(bench: Bench) -> None:
    names = [name for name in _TOTALS if bench.carries(SCRIPT, **{name: 99})]
    reading = bench.decode(bench.wire())
    totals: dict[str, int | Decimal] = {}
    for event in reading.events:
        if isinstance(event, ProviderUsage):
            for name, value in figures(event.usage).items():
                if value < totals.get(name, 0):
                    raise Breach(f"{name} falling from {totals[name]} to {value}")
                totals[name] = value
    for name in names:
        if totals.get(name) != (wanted := getattr(SCRIPT, name)):
            raise Breach(f"{name} of {totals.get(name)} in place of {wanted}")
    if names and _places(reading, ProviderUsage)[-1] < (last := _last_delta(reading)):
        raise Breach(f"{show(reading.events[last])} after the last usage")
    for name in _TOTALS:
        bench.need_carried(**{name: 99})


@check(
    "Tokens read from the cache are reported, and are a part of input_tokens.",
    "Report cache_read_tokens, and add them to the input if the provider counts them apart.",
    needs="usage",
)
async def cache_read_usage(bench: Bench) -> None:
    _expect_part(bench, "cache_read_tokens", "input_tokens")


@check(
    "Tokens written to the cache are reported, and are a part of input_tokens.",
    "Report cache_write_tokens, and add them to the input if the provider counts them apart.",
    needs="cache-read-usage",
)
async def cache_write_usage(bench: Bench) -> None:
    _expect_part(bench, "cache_write_tokens", "input_tokens")


@check(
    "Reasoning tokens are reported, and are a part of output_tokens.",
    "Report reasoning_tokens, and add them to the output if the provider counts them apart.",
    needs="usage",
)
async def reasoning_usage(bench: Bench) -> None:
    _expect_part(bench, "reasoning_tokens", "output_tokens")


def _expect_part(bench: Bench, part: str, total: str) -> None:
    change: dict[str, Any] = {part: 7}
    bench.need_carried(**change)
    script = attrs.evolve(SCRIPT, **change)
    found = bench.decode(bench.wire(script)).usage
    for name in part, total:
        if found.get(name) != (wanted := getattr(script, name)):
            raise Breach(f"{name} of {found.get(name)} in place of {wanted}, with {part} of 7")


@check(
    "With incremental_usage, usage is reported before the reply is over.",
    "Emit ProviderUsage as the provider reports it, or drop the capability.",
    needs="usage",
)
async def incremental_usage(bench: Bench) -> None:
    bench.need(Capability.INCREMENTAL_USAGE)
    reading = bench.decode(bench.wire())
    last = _last_delta(reading)
    if not any(at < last for at in _places(reading, ProviderUsage)):
        raise Breach(f"no usage before the last delta, {show(reading.events[last])}")


@check(
    "With cost_usage, the reported cost is the provider's, in dollars.",
    "Encode the script's cost and report it as Usage.cost, or drop the capability.",
    needs="usage",
)
async def cost_usage(bench: Bench) -> None:
    bench.need(Capability.COST_USAGE)
    if (cost := bench.decode(bench.wire()).usage.get("cost")) != SCRIPT.cost:
        raise Breach(f"a cost of {cost} in place of {SCRIPT.cost}")


def _places(reading: Decoded, kind: type) -> list[int]:
    return [at for at, event in enumerate(reading.events) if isinstance(event, kind)]


def _last_delta(reading: Decoded) -> int:
    reading.expect()
    return _places(reading, ProviderDelta)[-1]
