"""Doing to a conversation what a `useChat` page has asked for."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

import spectre
from spectre import aio
from spectre._errors.error import SpectreError
from spectre._request.chat import hosted_tool, tools
from spectre._values.conversation import Turn
from spectre._values.messages import Message, Text
from spectre._values.request import Tool
from spectre._values.states import RunState
from spectre._values.status import has_outcome
from spectre._web import history, ui_request
from spectre._web.disclosure import BadRequest
from spectre._web.formats import said_by_user
from spectre._web.history import AnyChat
from spectre._web.response import AnyRun
from spectre._web.ui_request import Approval, Ask, Decide, Edit, Regenerate, ToolOutput

AnyUser: TypeAlias = spectre.Instance | aio.Instance


async def live_turn(chat: AnyChat) -> Turn | None:
    # A turn that has a Result has been live, so all those before it have ended.
    turns = await history.read(chat, lambda turn: turn.status.result is not None)
    return next((turn for turn in turns if not has_outcome(turn.status)), None)


async def start(
    user: AnyUser, chat: AnyChat, wanted: Ask | Edit | Regenerate, options: Mapping[str, Any]
) -> AnyRun:
    if isinstance(given := options.get("tools"), list | tuple):
        options = {**options, "tools": [_for_the_page(tool) for tool in given]}
    if isinstance(wanted, Ask):
        return await chat.start([wanted.message], run_id=wanted.id, **options)
    old = await _to_replace(user, chat, wanted)
    run_id = wanted.request_id and ui_request.version(wanted.id, wanted.request_id)
    if run_id and await _conversation_of(user, run_id) == chat.id:
        return user.run(run_id)  # This very request has come before.
    if old is None:
        raise SpectreError("turn_replaced", "the conversation has changed since the page loaded it")
    if len(old) == 1 and _is_answered_by(old[0], wanted):
        return user.run(old[0].run_id)
    if isinstance(wanted, Regenerate) and old and _is_shown(old[0], wanted.message):
        prompt = list(old[0].prompt)
    elif wanted.message is not None:
        prompt = [wanted.message]
    else:
        raise ui_request.empty_message()
    if not old:
        return await chat.start(prompt, run_id=wanted.id, **options)
    # With no id of their own, copies that find the turn in the same place still get one Run.
    run_id = run_id or ui_request.version(wanted.id, old[0].cursor)
    return await chat.start(prompt, run_id=run_id, replacing=old[0].run_id, **options)


async def _conversation_of(user: AnyUser, run_id: str) -> str | None:
    try:
        return (await user.run(run_id).status()).conversation
    except SpectreError as error:
        if error.code != "run_not_found":
            raise
        return None


def _is_shown(turn: Turn, question: Message | None) -> bool:
    """Whether the page has this turn's question, and not an edit of it that was never accepted.

    A loaded page has the text alone.
    """
    if question is None:
        return bool(turn.prompt)
    stored = said_by_user(turn.prompt)
    if all(isinstance(part, Text) for part in question.content):
        stored = [part for part in stored if isinstance(part, Text) and part.text.strip()]
    return stored == list(question.content)


def _is_answered_by(last: Turn, wanted: Edit | Regenerate) -> bool:
    """Whether the last turn already does what is wanted, so that another would only cost more."""
    if isinstance(wanted, Edit):
        return last.prompt == (wanted.message,) and last.status.error is None
    # With no id, a copy of a request looks like a second click while its answer is under way.
    is_under_way = not has_outcome(last.status) and last.state is not RunState.CANCELLED
    may_be_a_copy = wanted.request_id is None and last.run_id != wanted.id
    return may_be_a_copy and is_under_way and _is_shown(last, wanted.message)


def _for_the_page(tool: object) -> object:
    """A tool with no function is the page's to run, and its turn has to wait for the result."""
    if isinstance(tool, Mapping) and hosted_tool(tool) is None:
        [tool] = tools([tool])
    return attrs.evolve(tool, waits=True) if isinstance(tool, Tool) else tool


async def _to_replace(user: AnyUser, chat: AnyChat, wanted: Edit | Regenerate) -> list[Turn] | None:
    """The message's turn and all later ones, or `None` if the page is out of date.

    The list is empty if the message was refused or never arrived.
    """

    def is_it(turn: Turn) -> bool:
        return ui_request.question_id(turn.run_id) == wanted.id

    turns = await history.read(chat, is_it)
    if not (turns and is_it(turns[0])):
        if await _conversation_of(user, wanted.id) is None:
            return []
    elif isinstance(wanted, Edit) or _has_seen(wanted, turns[0], turns):
        return turns
    else:  # The page may show a try that failed, after which these turns were put back.
        for failed in await chat.turns(limit=1, before=turns[0].run_id):
            if is_it(failed) and _has_seen(wanted, failed, turns):
                return turns
    return None


def _has_seen(wanted: Regenerate, shown: Turn, turns: list[Turn]) -> bool:
    """Whether the page knew of all that it would replace, as far as its request tells."""
    if wanted.named is None:
        return all(turn.status.created_at < shown.status.created_at for turn in turns[1:])
    return wanted.named in (wanted.id, ui_request.answer_id(shown.run_id))


async def decide(user: AnyUser, chat: AnyChat, wanted: Decide) -> AnyRun:
    """Apply the page's decisions to the calls that still wait for them.

    One that comes too late is no error, since the Run's stream tells the page what happened.
    """
    run = user.run(wanted.run_id)
    if (status := await run.status()).conversation != chat.id:
        raise SpectreError("run_not_found", "that answer is no turn of this conversation")
    for call in (*status.calls_to_approve, *status.calls_to_answer):
        needs_approval = call in status.calls_to_approve
        try:
            match wanted.decisions.get(call.id):
                case Approval(True) if needs_approval:
                    await run.approve(call.id)
                case Approval(False, reason):
                    await run.deny(call.id, reason)
                case ToolOutput(value, is_error) if not needs_approval:
                    await run.answer(call.id, value, is_error=is_error)
                case None:
                    pass
                case _:
                    needs = "an approval" if needs_approval else "an output"
                    problem = f'a call of tool "{call.name}" needs {needs}'
                    raise BadRequest("invalid_request", problem)
        except SpectreError as error:
            if error.code not in ("already_decided", "run_finished"):
                raise
    return run
