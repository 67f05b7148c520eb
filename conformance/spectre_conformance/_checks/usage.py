"""What a decoder reports of tokens and cost."""

from decimal import Decimal

from spectre.adapter import Capability, ProviderDelta, ProviderUsage
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import Breach, Skip, check, show
from spectre_conformance._reading import Reading, figures


@check(
    "Usage is running totals, which never fall and end at the provider's, after the last output.",
    "Report totals rather than increments, None for what is unknown, and usage after text.",
)
async def usage(bench: Bench) -> None:
    names = [name for name in ("input_tokens", "output_tokens") if bench.carries(**{name: 99})]
    if not names:
        raise Skip("the Subject encodes no token counts")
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
    if _places(reading, ProviderUsage)[-1] < (last := _last_delta(reading)):
        raise Breach(f"{show(reading.events[last])} after the last usage")


@check(
    "With incremental_usage, usage is reported before the reply is over.",
    "Emit ProviderUsage as the provider reports it, or drop the capability.",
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
)
async def cost_usage(bench: Bench) -> None:
    bench.need(Capability.COST_USAGE)
    if (cost := bench.decode(bench.wire()).usage.get("cost")) != SCRIPT.cost:
        raise Breach(f"a cost of {cost} in place of {SCRIPT.cost}")


def _places(reading: Reading, kind: type) -> list[int]:
    return [at for at, event in enumerate(reading.events) if isinstance(event, kind)]


def _last_delta(reading: Reading) -> int:
    reading.expect()
    return _places(reading, ProviderDelta)[-1]
