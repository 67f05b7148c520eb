"""What an adapter says before any call."""

import attrs

from spectre.adapter import Adapter, Capability, Descriptor, Request
from spectre_conformance._bench import HEADER, Bench
from spectre_conformance._check import Breach, check, show
from spectre_conformance._sent import expect_plain, is_rejected, legible

_ATTRIBUTES = ("Image.detail", "Message.name", "Text.phase", "Tool.strict")


@check(
    "An adapter can be made from an Endpoint, and closed.",
    "Do no I/O in __init__. Give the Subject the wire settings and the form of keys that it needs.",
)
async def setup(bench: Bench) -> None:
    if not isinstance(bench.adapter, Adapter):
        raise Breach(f"{show(bench.adapter)} in place of an Adapter")


@check(
    "An adapter declares stream, exactly one transport mode, and only what it implements.",
    "Correct capabilities() or fields. push_transport needs bounded_push_transport.",
    needs="setup",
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
    if "messages" not in fields or not fields <= {*attrs.fields_dict(Request), *_ATTRIBUTES}:
        raise Breach(f"the fields {sorted(fields)}, which must be messages and others of Request")


@check(
    "The same request compiles to the same descriptor, whose body is plain JSON data.",
    "Leave clocks, random ids and objects out of compile(), and add them in open().",
    needs="setup",
)
async def descriptor(bench: Bench) -> None:
    first, second = bench.descriptor, bench.adapter.compile(bench.request)
    if not isinstance(first, Descriptor):
        raise Breach(f"{show(first)} in place of a Descriptor")
    expect_plain(first)
    if is_rejected(first):
        raise Breach(f"{show(first.decisions)} for one plain message to the Subject's model")
    if first != second:
        raise Breach(f"{first.path} {show(first.body)}, and then {second.path} {show(second.body)}")


@check(
    "A descriptor holds no secret.",
    "Read endpoint.api_key() and endpoint.headers in open() or headers(), not in compile().",
    needs="descriptor",
)
async def secrets(bench: Bench) -> None:
    known = {HEADER: "header"} | dict.fromkeys(bench.keys.secrets(), "API key")
    for part in attrs.fields_dict(Descriptor):
        text = legible([getattr(bench.descriptor, part)])
        for secret, name in known.items():
            if secret in text:
                raise Breach(f"the endpoint's {name} in the descriptor's {part}")
