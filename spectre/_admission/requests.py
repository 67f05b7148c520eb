"""Checking and compiling a request that is not yet a Run. No provider or store hears of it."""

import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import attrs
import msgspec

from spectre import _threads
from spectre._admission import gathering
from spectre._catalog.catalog import Binding, Catalog
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._ownership.lifecycle import Lifecycle
from spectre._request import chat, structured
from spectre._request.chat import Prompt
from spectre._request.compile import Compiled, examine
from spectre._request.options import Options, binding_of, checked, specify
from spectre._request.spec import Spec
from spectre._request.targets import Targets
from spectre._run.capacity import Gatherer
from spectre._run.review import Registry
from spectre._store import format
from spectre._store.format import EncodedSpec
from spectre._store.records import NewTurn
from spectre._values.conversation import IfBusy, title_of
from spectre._values.labels import Labels, added, checked_labels
from spectre._values.limits import Limits, Retry
from spectre._values.messages import Message
from spectre._values.rate import Priority
from spectre._values.report import Decision, Explanation
from spectre._values.request import Operation

_V = TypeVar("_V")
_T = TypeVar("_T")


@attrs.frozen(eq=False)
class CheckedRequest:
    """`targets` is never advanced: each Run takes a copy.

    One that has `gather` only stands in for a prompt with pipes. That gives the real one, which is
    then admitted in the place of its `gatherer`.
    """

    spec: Spec
    stored: EncodedSpec = attrs.field(repr=False)
    enumerable: bool
    needs_approval: bool
    targets: Targets
    labels: Labels = ()
    priority: Priority = Priority.NORMAL
    turn: NewTurn | None = None
    gather: "Callable[[], Awaitable[CheckedRequest]] | None" = None
    gatherer: Gatherer | None = None

    def marked(self, given: Mapping[str, Any]) -> "CheckedRequest":
        """With the labels and the priority among these options. They are no part of its digest."""
        if not ("labels" in given or "priority" in given):
            return self
        return attrs.evolve(
            self,
            labels=added(self.labels, checked_labels(given.get("labels"))),
            priority=checks.member(Priority, "priority", given.get("priority", self.priority)),
        )

    def as_turn(
        self, conversation: str, if_busy: IfBusy, replacing: str | None
    ) -> "CheckedRequest":
        """Its digest has the conversation's id, but nothing of the history."""
        turn = NewTurn(conversation, if_busy, replacing, title_of(self.spec.request.messages))
        digest = format.digest(self.stored.digest, "conversation", conversation)
        return attrs.evolve(
            self, stored=msgspec.structs.replace(self.stored, digest=digest), turn=turn
        )

    def first(self) -> Compiled:
        """The best target that can take the request, whatever its health or its key."""
        targets = attrs.evolve(self.targets)
        if (compiled := targets.advance(only_compile=True)) is None:
            raise targets.refusal()
        return compiled


@attrs.frozen(eq=False)
class Prepared:
    """A request that is compiled once. Pass it in place of a prompt, as often as you like.

    `model` and `report` are those of the best target that can take it.
    """

    model: str
    report: tuple[Decision, ...] = attrs.field(repr=False)
    _request: CheckedRequest = attrs.field(repr=False)


def storable(value: _V, encode: Callable[[_V], _T]) -> _T:
    try:
        return encode(value)
    except UnicodeEncodeError:
        problem = "holds a lone surrogate, which is not text: decode its source as UTF-8"
    except RecursionError:
        problem = "refers to itself, or is nested too deeply: in a schema, use $ref"
    except (TypeError, OverflowError) as error:
        problem = f"holds something that is not JSON ({error}): convert it"
    raise SpectreError("invalid_request", f"the request {problem}")


@attrs.frozen
class Requests:
    """Owns the Runtime's defaults, which it puts under each call's options."""

    limits: Limits
    retry: Retry
    _catalog: Catalog
    _registry: Registry
    _lifecycle: Lifecycle

    async def generation(self, prompt: Prompt | Prepared, options: Options) -> CheckedRequest:
        given = checked(options, Options)
        if isinstance(prompt, Prepared):
            return self._reuse(prompt, given)
        await self._registry.tools.wait_for_listings(given.get("tools"))
        try:
            return await self.check(prompt, given)
        except gathering.HasPipes as found:
            messages = found.messages
        # A mistake in the rest of the request is refused now, and not after a long recording.
        if "run_id" in given:
            checks.name("run_id", given["run_id"])
        empty = await self.check(gathering.without_media(messages), given)

        async def gather() -> CheckedRequest:
            try:
                whole = await gathering.gathered(messages, empty.spec, empty.stored.size)
            except SpectreError:
                self._lifecycle.check_open()  # Closing interrupts every pipe.
                raise
            return await self.check(whole, given)

        return attrs.evolve(empty, gather=gather)

    async def check(self, prompt: Prompt, given: Mapping[str, Any]) -> CheckedRequest:
        """A large request is read, hashed and compiled in a thread, and so is a new schema."""
        self._lifecycle.check_open()
        is_large = not _threads.is_small((prompt, given))
        if is_large or not structured.is_known(given.get("output_schema")):
            spec, stored = await _threads.for_large(self._read, prompt, given, is_large)
        else:
            spec, stored = self._read(prompt, given, is_large)
        request = self._aim(spec, stored, given, is_large)
        await request.targets.compile_ahead()
        return request

    def _read(
        self, prompt: Prompt, given: Mapping[str, Any], is_large: bool
    ) -> tuple[Spec, EncodedSpec]:
        """The part that changes nothing, and so may run in any thread."""
        silent = given.get("operation") is Operation.LISTEN
        messages = () if silent else chat.messages(prompt)
        if not isinstance(prompt, str):
            gathering.refuse_pipes(messages)
        route = self._catalog.route(given["route"]) if "route" in given else None
        retry = (route and route.retry) or self.retry
        spec = specify(messages, given, self.limits, retry, self._registry.tools)
        # Check a lower bound of the size first, so that a huge request is never encoded.
        # An SDK's object showed nothing of its size until it was read.
        has_objects = not (isinstance(prompt, str) or {*map(type, prompt)} <= {dict, Message})
        if is_large or (has_objects and not _threads.is_small(spec.request)):
            spec.check_size(storable(spec.request, _threads.size_of))
        spec.check_size((stored := storable(spec, format.encode_spec)).size)
        return spec, stored

    def _aim(
        self, spec: Spec, stored: EncodedSpec, given: Mapping[str, Any], is_large: bool
    ) -> CheckedRequest:
        catalog, operation = self._catalog, spec.request.operation
        if (route := None if spec.route is None else catalog.route(spec.route)) is None:
            choices = [binding_of(given)]
            catalog.target(choices[0], operation)
        else:
            choices = catalog.choices(route, operation)
        if spec.window is not None and spec.window.summarize_with is not None:
            catalog.target(Binding(spec.window.summarize_with, None), operation)
        enumerable = self._registry.review(spec).sanitizer.streamable
        targets = Targets(
            catalog, spec, route, choices, is_large=is_large or stored.size > _threads.SMALL
        )
        asks = spec.runs_tools and self._registry.tools.may_wait_for_a_person(spec)
        return CheckedRequest(spec, stored, enumerable, asks, targets).marked(given)

    def _reuse(self, prepared: Prepared, given: Mapping[str, Any]) -> CheckedRequest:
        self._lifecycle.check_open()
        if prepared._request.targets.catalog is not self._catalog:
            problem = "that was prepared by another Runtime: prepare again"
        elif late := given.keys() - {"run_id", "labels", "priority"}:
            problem = (
                "a prepared request takes only run_id, labels and priority: "
                f"give {min(late)} to prepare"
            )
        else:
            return prepared._request.marked(given)
        raise SpectreError("invalid_request", problem)

    def _check_now(self, prompt: Prompt | Prepared, options: Options) -> CheckedRequest:
        given = checked(options, Options)
        if isinstance(prompt, Prepared):
            return self._reuse(prompt, given)
        self._lifecycle.check_open()
        is_large = not _threads.is_small((prompt, given))
        try:
            return self._aim(*self._read(prompt, given, is_large), given, is_large)
        except gathering.HasPipes:
            raise SpectreError(
                "invalid_request",
                "prepare and explain cannot wait for a pipe: give the File its data=, or pass the "
                "prompt straight to a call",
            ) from None

    def prepare(self, prompt: Prompt, options: Options) -> Prepared:
        if options.get("run_id") is not None:
            problem = "a run_id is for one call: pass it with that call"
            raise SpectreError("invalid_request", problem)
        checked = self._check_now(prompt, options)
        # What is sent must stay what was stored, whatever the caller later does to its own dicts.
        request = copy.deepcopy(checked.spec.request)
        spec = attrs.evolve(checked.spec, request=request)
        own = attrs.evolve(checked, spec=spec, targets=attrs.evolve(checked.targets, spec=spec))
        first = own.first()
        return Prepared(first.target.address, first.report, own)

    def explain(self, prompt: Prompt, options: Options) -> Explanation:
        targets = self._check_now(prompt, options).targets
        each = [_explain_one(targets, choice) for choice in targets.choices]
        best = next((one for one in each if one.error is None), each[0])
        return attrs.evolve(best, alternatives=tuple(one for one in each if one is not best))


def _explain_one(targets: Targets, choice: Binding) -> Explanation:
    request = targets.request
    try:
        fitted = targets.fitted
        compiled = examine(fitted.request, targets.catalog.target(choice, request.operation))
    except SpectreError as error:
        return Explanation(model=choice.model, profile=choice.profile, error=error)
    rejection = compiled.rejection()
    return Explanation(
        model=choice.model,
        profile=choice.profile,
        report=(*compiled.report, fitted.note) if fitted.note else compiled.report,
        path=compiled.descriptor.path,
        body=None if rejection else compiled.descriptor.body,
        error=rejection,
    )
