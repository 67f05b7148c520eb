"""The targets that one Run may try, and how far it has got. A plain `model=` is a list of one."""

from collections.abc import Sequence

import attrs

from spectre._catalog.catalog import Binding, Catalog
from spectre._request.compile import Compiled, compile_request
from spectre._values.attempt import Attempt
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.request import Request
from spectre._values.route import Route
from spectre._values.usage import NOTHING


@attrs.define(eq=False)
class Itinerary:
    """Copies share what is compiled, so a prepared request is compiled once for each target."""

    catalog: Catalog
    request: Request
    route: Route | None
    choices: Sequence[Binding]
    input_tokens: int | None = None
    position: int = -1
    tries: int = 0
    tries_here: int = 0
    _compiled: dict[int, Compiled] = attrs.Factory(dict)
    _passed: tuple[tuple[Binding, SpectreError], ...] = ()

    def compiled(self, position: int) -> Compiled:
        if position not in self._compiled:
            target = self.catalog.target(self.choices[position], self.request.operation)
            compiled = compile_request(self.request, target)
            self._compiled[position] = attrs.evolve(compiled, input_tokens=self.input_tokens)
        return self._compiled[position]

    def asking(self, request: Request) -> "Itinerary":
        """For a steer, which starts from the target that was answering."""
        return Itinerary(self.catalog, request, self.route, self.choices, position=self.position)

    @property
    def has_more(self) -> bool:
        return self.position + 1 < len(self.choices)

    def advance(self, *, only_compile: bool = False) -> Compiled | None:
        """Move to the next target that can take the request now."""
        while self.has_more:
            self.position += 1
            self.tries_here = 0
            try:
                compiled = self.compiled(self.position)
                if only_compile:
                    return compiled
                compiled.target.credential()
                if not self.admits():
                    raise SpectreError(
                        "circuit_open",
                        f"{compiled.target.address} keeps failing, and is being rested: try later",
                        retryable=True,
                    )
                return compiled
            except SpectreError as refusal:
                self._passed += ((self.choices[self.position], refusal),)
        return None

    def pass_over(self, refusal: SpectreError) -> None:
        """The current target was admitted here, but not by the ledger."""
        self._passed += ((self.choices[self.position], refusal),)
        self.abstain()

    @property
    def passed(self) -> tuple[Attempt, ...]:
        """The targets passed over since `set_out`. The ledger renumbers them."""
        return tuple(
            Attempt(
                number=number,
                epoch=1,
                model=choice.model,
                profile=choice.profile,
                dispatch=Dispatch.NOT_SENT,
                usage=NOTHING,
                error=refusal.code,
            )
            for number, (choice, refusal) in enumerate(self._passed, 1)
        )

    def set_out(self) -> None:
        self._passed = ()
        self.tries += 1
        self.tries_here += 1

    def refusal(self) -> SpectreError:
        """Why no target could be tried."""
        refusals = [refusal for _, refusal in self._passed]
        if self.route is None:
            return refusals[-1]
        codes = {refusal.code for refusal in refusals}
        error = SpectreError(
            codes.pop() if len(codes) == 1 else "route_exhausted",
            f'no target of route "{self.route.name}" can take the call. '
            + " ".join(f"({n}) {refusal}." for n, refusal in enumerate(refusals[:5], 1)),
            dispatch=Dispatch.NOT_SENT,
            retryable=any(refusal.retryable for refusal in refusals),
        )
        error.attempts = self.passed
        return error

    @property
    def _circuit(self) -> tuple[str, str, str | None]:
        choice = self.choices[self.position]
        return self.request.operation, choice.model, choice.profile

    def admits(self) -> bool:
        route = self.route
        return route is None or self.catalog.circuits.admits(self._circuit, route.circuit_breaker)

    def report(self, error: SpectreError | None) -> None:
        """Tell the breaker how a try went. Only transient failures count against a target."""
        if self.route is None:
            return
        if error is None:
            self.catalog.circuits.succeeded(self._circuit)
        elif error.retryable:
            self.catalog.circuits.failed(self._circuit)
        else:
            self.abstain()

    def abstain(self) -> None:
        if self.route is not None:
            self.catalog.circuits.abstained(self._circuit)
