"""A call that is checked and compiled, but is not yet a Run. Nothing here does I/O."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

from spectre._catalog.catalog import Binding
from spectre._instance.node import Node
from spectre._request.compile import Compiled, examine
from spectre._request.options import Options, binding_of, checked, specify
from spectre._request.spec import Spec
from spectre._request.targets import Itinerary
from spectre._store import format
from spectre._values import chat
from spectre._values.chat import Prompt
from spectre._values.errors import SpectreError
from spectre._values.messages import Message
from spectre._values.report import Decision, Explanation

_V = TypeVar("_V")
_T = TypeVar("_T")


@attrs.frozen(eq=False)
class Call:
    spec: Spec
    stored: bytes
    digest: str
    enumerable: bool
    itinerary: Itinerary
    """Never travelled itself: each Run takes a copy."""

    def first(self) -> Compiled:
        """The best target that can take the request, whatever its health or its key."""
        itinerary = attrs.evolve(self.itinerary)
        if (compiled := itinerary.advance(only_compile=True)) is None:
            raise itinerary.refusal()
        return compiled


def make_call(node: Node, messages: tuple[Message, ...], given: Mapping[str, Any]) -> Call:
    node.check_open()
    catalog = node.catalog
    route = catalog.route(given["route"]) if "route" in given else None
    spec = specify(messages, given, node.limits, (route and route.retry) or node.retry)
    if route is None:
        choices = [binding_of(given)]
        catalog.target(choices[0], spec.request.operation)
    else:
        choices = catalog.choices(route, spec.request.operation)
    review = node.services.registry.review(spec)
    stored, digest = storable(spec, format.encode), storable(spec, format.request_digest)
    itinerary = Itinerary(catalog, spec.request, route, choices, spec.input_tokens)
    return Call(spec, stored, digest, review.sanitizer.streamable, itinerary)


def storable(value: _V, encode: Callable[[_V], _T]) -> _T:
    try:
        return encode(value)
    except UnicodeEncodeError:
        problem = "holds a lone surrogate, which is not text: decode its source as UTF-8"
    except (TypeError, OverflowError, RecursionError) as error:
        problem = f"holds something that is not JSON ({error}): convert it"
    raise SpectreError("invalid_request", f"the request {problem}")


@attrs.frozen(eq=False)
class Prepared:
    """A request that is compiled once. Pass it in place of a prompt, as often as you like.

    `model` and `report` are those of the best target that can take it.
    """

    model: str
    report: tuple[Decision, ...] = attrs.field(repr=False)
    _call: Call = attrs.field(repr=False)


def prepare(node: Node, prompt: Prompt, options: Options) -> Prepared:
    if options.get("run_id") is not None:
        raise SpectreError("invalid_request", "a run_id is for one call: pass it with that call")
    call = generation(node, prompt, options)
    # What is sent must stay what was stored, whatever the caller later does to its own dicts.
    spec = attrs.evolve(call.spec, request=copy.deepcopy(call.spec.request))
    call = attrs.evolve(
        call, spec=spec, itinerary=attrs.evolve(call.itinerary, request=spec.request)
    )
    first = call.first()
    return Prepared(first.target.address, first.report, call)


def generation(node: Node, prompt: Prompt | Prepared, options: Options) -> Call:
    given = checked(options, Options)
    if not isinstance(prompt, Prepared):
        return make_call(node, chat.messages(prompt), given)
    node.check_open()
    if prompt._call.itinerary.catalog is not node.catalog:
        raise SpectreError("invalid_request", "that was prepared by another Runtime: prepare again")
    if late := given.keys() - {"run_id"}:
        raise SpectreError(
            "invalid_request", f"a prepared request takes only run_id: give {min(late)} to prepare"
        )
    return prompt._call


def explain(node: Node, prompt: Prompt, options: Options) -> Explanation:
    itinerary = generation(node, prompt, options).itinerary
    each = [_explain_one(itinerary, choice) for choice in itinerary.choices]
    best = next((one for one in each if one.error is None), each[0])
    return attrs.evolve(best, alternatives=tuple(one for one in each if one is not best))


def _explain_one(itinerary: Itinerary, choice: Binding) -> Explanation:
    request = itinerary.request
    try:
        compiled = examine(request, itinerary.catalog.target(choice, request.operation))
    except SpectreError as error:
        return Explanation(model=choice.model, profile=choice.profile, error=error)
    rejection = compiled.rejection()
    return Explanation(
        model=choice.model,
        profile=choice.profile,
        report=compiled.report,
        path=compiled.descriptor.path,
        body=None if rejection else compiled.descriptor.body,
        error=rejection,
    )
