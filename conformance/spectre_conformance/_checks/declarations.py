"""What an adapter says before any call."""

import json

import attrs

from spectre.adapter import Adapter, Capability, Descriptor, Request
from spectre_conformance._bench import HEADER, KEY, Bench
from spectre_conformance._check import Breach, check, show


@check(
    "An adapter declares stream, exactly one transport mode, and only what it implements.",
    "Correct capabilities() or fields. push_transport needs bounded_push_transport.",
)
async def capabilities(bench: Bench) -> None:
    declared = set(bench.capabilities)
    pushes = Capability.PUSH_TRANSPORT in declared
    if (
        not declared <= set(Capability)
        or Capability.STREAM not in declared
        or pushes == (Capability.PULL_TRANSPORT in declared)
        or pushes != (Capability.BOUNDED_PUSH_TRANSPORT in declared)
    ):
        raise Breach(f"the capabilities {sorted(map(str, declared))}")
    for name in declared & {Capability.RESUME, Capability.RECONCILE}:
        if getattr(type(bench.adapter), name) is getattr(Adapter, name):
            raise Breach(f"the capability {name} without the method {name}()")
    fields = set(bench.adapter.fields)
    if "messages" not in fields or not fields <= set(attrs.fields_dict(Request)):
        raise Breach(f"the fields {sorted(fields)}, which must be messages and others of Request")


@check(
    "The same request compiles to the same descriptor, whose body is plain JSON data.",
    "Leave clocks, random ids and objects out of compile(), and add them in open().",
)
async def descriptor(bench: Bench) -> None:
    first, second = bench.descriptor, bench.adapter.compile(bench.request)
    if not isinstance(first, Descriptor):
        raise Breach(f"{show(first)} in place of a Descriptor")
    try:
        json.dumps(first.body, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Breach(f"the body {show(first.body)}: {error}") from None
    if first != second:
        raise Breach(f"{first.path} {show(first.body)}, and then {second.path} {show(second.body)}")


@check(
    "A descriptor holds no secret.",
    "Read endpoint.api_key() and endpoint.headers in open() or headers(), not in compile().",
)
async def secrets(bench: Bench) -> None:
    for part in attrs.fields_dict(Descriptor):
        for name, secret in ("API key", KEY), ("header", HEADER):
            if secret in repr(getattr(bench.descriptor, part)):
                raise Breach(f"the endpoint's {name} in the descriptor's {part}")
