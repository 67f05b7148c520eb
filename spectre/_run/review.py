"""Reviewing a stored answer before it is committed: it is sanitized, validated and guarded."""

import contextlib
import copy
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import trio

from spectre import _threads
from spectre._budget.reservation import Reservation
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._request import structured
from spectre._request.spec import Named, Spec
from spectre._request.toolbox import Toolbox
from spectre._sanitize import Extension, Sanitizer
from spectre._values.layout import refitted, texts_of
from spectre._values.result import Finish, Result
from spectre._values.text import valid
from spectre._values.turn import TurnState

Guard: TypeAlias = Callable[..., bool | str | Awaitable[bool | str | None] | None]
"""Takes a Result and its options. Accepts with `None` or `True`; rejects with `False` or why."""

_CUT_SHORT = frozenset({Finish.LENGTH, Finish.CONTENT_FILTER})

_LONGEST_FEEDBACK = 4_000

_T = TypeVar("_T")
_log = logging.getLogger("spectre")


class NotApproved(SpectreError):
    """The answer did not get through its review. If it is `withheld`, nobody may see its text."""

    withheld = True


class Rejection(NotApproved):
    """The answer broke the schema or failed a guard. A repair sends it back with `feedback`."""

    feedback: str
    answer: str

    @classmethod
    def of(cls, code: str, message: str, why: str, answer: str = "") -> "Rejection":
        rejection = cls(code, message)
        why = valid(why)[:_LONGEST_FEEDBACK]
        rejection.feedback = (
            f"Your answer was rejected. {why}\nGive the whole answer again, corrected."
        )
        rejection.answer = answer
        rejection.withheld = code == "guard_rejected"
        return rejection


@attrs.frozen
class Review:
    """What one Run's answer must pass. The schema and the guards each have `timeout` seconds."""

    sanitizer: Sanitizer
    schema: dict[str, Any] | None
    guards: Sequence[tuple[str, Guard, Mapping[str, Any]]]
    timeout: float

    async def sanitized(self, answer: Result) -> Result:
        """Raises `sanitizer_failed` if an extension fails on the answer's text."""
        text, reasoning, pieces = await _threads.by_size(answer.text, self._without_markup, answer)
        text, layout = self.sanitizer.extend(text), answer._layout
        if (text, reasoning) == (answer.text, answer.reasoning):
            return answer
        if pieces and text != answer.text:
            # The pieces only say where the text divides, so a failure on one leaks nothing.
            with contextlib.suppress(SpectreError):
                pieces = list(map(self.sanitizer.extend, pieces))
            layout = refitted(layout, text, pieces)
        return attrs.evolve(answer, text=text, reasoning=reasoning, _layout=layout)

    async def completed(self, answer: Result, turn: TurnState) -> Result:
        """The Result of a raw answer that needs no approval."""
        return await self._whole(answer, await self.sanitized(answer), turn)

    async def _whole(self, answer: Result, last_step: Result, turn: TurnState) -> Result:
        result = turn.before(last_step)
        if start := turn.paused_text:
            whole = await self.sanitized(attrs.evolve(answer, text=start + answer.text, _layout=()))
            result = attrs.evolve(result, text=whole.text)
        return result

    async def approve(
        self, answer: Result, turn: TurnState, reservation: Reservation, key: str
    ) -> Result:
        """From the provider's raw answer to the Result, or raise."""
        last_step = await self.sanitized(answer)
        result = await self._whole(answer, last_step, turn)
        incomplete = _incomplete(result, reservation)
        try:
            if self.schema is not None and result.finish is not Finish.TOOL_CALLS:
                await _hold_to_schema(result, self.schema, key, self.timeout)
        except Rejection as rejection:
            if incomplete is None:
                rejection.answer = last_step.text  # Any paused steps stay in the history.
                raise
            if self.guards:  # They expect an answer that fits the schema, so they cannot judge it.
                raise incomplete from None
        if self.guards:
            await self._consult_guards(result)
        if incomplete is None:
            return result
        incomplete.withheld, incomplete.partial_text = False, result.text
        if last_step.text.strip():
            incomplete.messages = (attrs.evolve(last_step, tool_calls=()).message,)
        raise incomplete

    async def _consult_guards(self, result: Result) -> None:
        with trio.move_on_after(self.timeout):
            for name, guard, options in self.guards:
                await _consult(name, guard, options, result)
                # A plain function cannot be cut short, but its late approval does not count.
                await trio.lowlevel.checkpoint()
            return
        raise NotApproved(
            "commit_timeout",
            f"a guard took over {self.timeout:g} s, so the answer was not approved: speed it up, "
            "or raise commit_timeout",
        )

    def _without_markup(self, answer: Result) -> tuple[str, str, list[str]]:
        """The text, the reasoning, and all but the last of the pieces that the text came in."""
        raw, cut_short = answer.text, answer.finish in _CUT_SHORT
        thoughts = (answer.reasoning, self.sanitizer.reasoning(raw, cut_short=cut_short))
        text = self.sanitizer.built_in(raw, cut_short=cut_short)
        pieces = [
            self.sanitizer.built_in(piece, cut_short=False)
            for piece in texts_of(answer._layout, raw)[:-1]
        ]
        return text, "\n\n".join(filter(None, thoughts)), pieces


def _incomplete(result: Result, reservation: Reservation) -> NotApproved | None:
    """An answer that was cut short is a success only at a cap that the caller asked for."""
    field = None
    if result.finish is Finish.CONTENT_FILTER:
        problem = "by the provider's content filter: change the request"
    elif result.finish is not Finish.LENGTH or reservation.cap_is_callers:
        return None
    elif (cap := reservation.sent_cap) is None:
        problem = "at the provider's own limit: set max_output_tokens, or shorten the prompt"
    else:
        field = "max_output_tokens"
        cure = "raise the limit on spending" if reservation.limited else "ask for less"
        problem = f"at Spectre's cap of {cap:,} tokens: set max_output_tokens, or {cure}"
    message = f"the answer was cut {problem}"
    return NotApproved("incomplete_output", message, reason=result.finish.value, field=field)


async def _hold_to_schema(result: Result, schema: dict[str, Any], key: str, seconds: float) -> None:
    if (fault := await structured.fault_in(result.text, schema, key, seconds)) is None:
        return
    why = fault.details
    if fault.rule is not None:
        problem = f"the reply breaks output_schema at #/{fault.rule}: ask again"
    elif result.finish is Finish.LENGTH:
        problem = "the reply is not JSON (it ended with `length`): raise max_output_tokens"
        why = "It was cut off at the limit on its length, so it has to be shorter."
    else:
        problem = f"the reply is not JSON (it ended with `{result.finish}`): ask again"
    raise Rejection.of("invalid_output", problem, why)


@trio.lowlevel.disable_ki_protection
async def _consult(name: str, guard: Guard, options: Mapping[str, Any], result: Result) -> None:
    try:
        # Tool arguments are dicts, and a guard may not rewrite.
        verdict = guard(
            copy.deepcopy(result) if result.tool_calls or result._turns else result, **options
        )
        if inspect.isawaitable(verdict):
            verdict = await verdict
    except Exception as error:  # noqa: BLE001 - users' code
        if isinstance(error, SpectreError) and error.code == "invalid_output":  # from `parse`
            problem = f'guard "{name}" rejected the answer: {error.message}'
            raise Rejection.of("guard_rejected", problem, error.message, result.text) from None
        # Its message may quote the answer that was not approved.
        _log.error('guard "%s" raised %s', name, type(error).__name__)
        raise NotApproved(
            "guard_failed",
            f'guard "{name}" raised {type(error).__name__}, so the answer was not approved: '
            "fix the guard",
        ) from None
    if verdict is not None and verdict is not True:
        why = verdict if isinstance(verdict, str) else ""
        problem = f'guard "{name}" rejected the answer' + (why and f": {why}")
        raise Rejection.of(
            "guard_rejected", problem, why or "It did not pass a check.", result.text
        )


@attrs.frozen
class Registry:
    """What a Run can ask for by name, and this Runtime has: extensions, guards, tools, a sink."""

    extensions: Mapping[str, Extension]
    guards: Mapping[str, Guard]
    tools: Toolbox
    has_sink: bool

    def review(self, spec: Spec) -> Review:
        schema = spec.request.output_schema
        extensions = [
            _find("unknown_extension", "extensions", self.extensions, one)
            for one in spec.extensions
        ]
        guards = [_find("unknown_guard", "guards", self.guards, one) for one in spec.guards]
        sanitizer = Sanitizer(spec.markup, extensions, structured=schema is not None)
        return Review(sanitizer, schema, guards, spec.limits.commit_timeout)


def _find(
    code: str, argument: str, known: Mapping[str, _T], wanted: Named
) -> tuple[str, _T, Mapping[str, Any]]:
    if wanted.name not in known:
        hint = f", or {checks.suggest(wanted.name, known)}" if known else ""
        raise SpectreError(
            code,
            f'"{wanted.name}" is not among this Runtime\'s {argument}: register it with '
            f"open_runtime({argument}=...){hint}",
        )
    return wanted.name, known[wanted.name], wanted.options
