"""One model at one provider, with one key, ready for one operation."""

from collections.abc import Set as AbstractSet

import attrs

from spectre._catalog.credential import KeySource
from spectre._catalog.published import PriceList
from spectre._catalog.source import Source
from spectre._errors.error import Dispatch, SpectreError
from spectre._values.model import Model, ModelKind
from spectre._values.money import Prices
from spectre._values.rate import Rate, WaitsFor, line_name
from spectre._values.request import Operation
from spectre.adapter import Adapter, Capability


@attrs.frozen(kw_only=True)
class Target:
    """`declared` is false if nobody declared `model`, so that only its name is known.

    `line` names the queue of this model and profile, alike in every worker.
    """

    source: Source
    model: Model
    declared: bool
    profile: str | None
    credential: KeySource
    adapter: Adapter
    capabilities: AbstractSet[Capability]
    rate: Rate | None
    line: str
    published: PriceList | None = None

    def prices(self) -> Prices | None:
        """The prices that apply now. Declared prices take precedence over published ones."""
        if self.model.prices is not None or self.published is None or self.self_hosted:
            return self.model.prices
        return self.published.prices_of(self.source, self.model)

    @property
    def address(self) -> str:
        return f"{self.source.name}/{self.model.name}"

    @property
    def outlives_connection(self) -> bool:
        """Whether the provider goes on after a hang-up, until it is told to stop."""
        return Capability.RESUME in self.capabilities or Capability.RECONCILE in self.capabilities

    @property
    def reasoning_scope(self) -> str:
        """Providers verify a trace against the model and the account that produced it."""
        own = f"{self.address}/{self.profile}" if self.profile else self.address
        return self.source.reasoning_scope or own

    @property
    def self_hosted(self) -> bool:
        stated = self.source.self_hosted
        return Capability.SELF_HOSTED in self.capabilities if stated is None else stated


def kind_for(operation: Operation) -> ModelKind:
    return ModelKind.TRANSCRIBE if operation is Operation.LISTEN else ModelKind(operation)


def resolve(source: Source, name: str, profile: str | None, operation: Operation) -> Target:
    address, declared = f"{source.name}/{name}", source.declaration(name)
    credential, kind = source.credential(profile), kind_for(operation)
    if declared is not None and declared.kind is not kind:
        raise _unsupported(f"{address} is declared to {declared.kind}", f'declare kind="{kind}"')
    if (adapter := source.adapter.for_operation(operation)) is None:
        raise _unsupported(f"the adapter of {address} cannot {operation}", "change its api")
    capabilities = frozenset(adapter.capabilities(name))
    if (fault := _transport_fault(capabilities, operation)) is not None:
        raise SpectreError(
            "streaming_unsupported",
            f"{address} cannot stream, because its adapter {fault}: choose another model, or fix "
            "the adapter",
        )
    rate = (declared and declared.rate) or source.rate
    # Two providers at one address may be two accounts, each a fallback for the other. So only a
    # declared rate joins them, and only if the address says which server they are.
    is_joined = rate is not None and source.is_interchangeable and source.base_url is not None
    account = None if is_joined else source.name
    return Target(
        source=source,
        model=declared or Model(name, kind=kind),
        declared=declared is not None,
        profile=profile,
        credential=credential,
        adapter=adapter,
        capabilities=capabilities,
        rate=rate,
        line=line_name(WaitsFor.RATE, repr((source.identity, account, name, profile))),
    )


def _unsupported(problem: str, cure: str) -> SpectreError:
    return SpectreError(
        "operation_unsupported",
        f"{problem}: choose another model, or {cure}",
        dispatch=Dispatch.NOT_SENT,
    )


def _transport_fault(capabilities: AbstractSet[Capability], operation: Operation) -> str | None:
    push = Capability.PUSH_TRANSPORT in capabilities
    streams = operation in (Operation.GENERATE, Operation.LISTEN)
    if streams and Capability.STREAM not in capabilities:
        return "does not declare `stream`"
    if push == (Capability.PULL_TRANSPORT in capabilities):
        return "must declare exactly one of `pull_transport` and `push_transport`"
    if push and Capability.BOUNDED_PUSH_TRANSPORT not in capabilities:
        return "pushes without declaring `bounded_push_transport`"
    return None
