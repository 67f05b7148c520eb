"""`spectre chat`."""

import contextlib
import os
import sys
from collections.abc import Iterable
from concurrent import futures
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING, NoReturn

import attrs
import click

from spectre import Message, Options, Runtime, SpectreError
from spectre._cli import exits, figures, keyboard, question, signals, terminal
from spectre._cli.answer import Answer
from spectre._cli.call import Call
from spectre._cli.exits import Exit
from spectre._cli.setup import Setup, finish_option, setup_options, tools_option, wait_for_tools

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

_MAX_BYTES = question.MAX_INPUT_BYTES
_KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D or /exit leaves."
_EPILOG = """\b
Examples:
  spectre chat
  spectre chat -m openai/gpt-4o --system "Answer in French."
  spectre chat --json < questions.txt

The exit codes are those of spectre ask.
"""


@click.command(epilog=_EPILOG)
@setup_options
@question.answer_options
@tools_option
@finish_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each answer.")
def chat(*, setup: Setup, prompt: str, options: Options, as_json: bool) -> Exit:
    """Hold a conversation with a model.

    Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves. PROMPT is
    the first message. Each line of piped input is a message, and the first failure ends it.
    """
    # Imported here, since the other commands should not wait for it.
    from anyio.from_thread import start_blocking_portal

    if sys.stdout is None:
        raise click.UsageError("stdout is closed: give the answers somewhere to go")
    options = setup.address | options
    # The Runtime gets a thread, since line editing needs the main one.
    with (
        start_blocking_portal("trio") as portal,
        portal.wrap_async_context_manager(setup.open_alone()) as runtime,
    ):
        portal.call(_check, runtime, options)
        conversation = _Conversation(portal, runtime, options, as_json)
        try:
            with signals.handled_by(_unwind):
                if question.is_typed():
                    code = conversation.typed(prompt)
                else:
                    code = conversation.piped(chain([prompt], question.piped_lines()))
        except _Terminated:
            code = Exit.TERMINATED
        except KeyboardInterrupt:
            code = Exit.INTERRUPTED
        if conversation.stuck:
            os._exit(code)
    return code


async def _check(runtime: Runtime, options: Options) -> None:
    """Report a wrong name, a missing key or a dead server before the user has typed anything."""
    await wait_for_tools(runtime, options)
    runtime.prepare("Hello", **options)
    if isinstance(model := options.get("model"), str):
        runtime.bind(model, profile=options.get("profile"))


class _Terminated(BaseException):
    """Raised for SIGTERM, so that readline can restore the terminal before the process ends."""


def _unwind(code: Exit) -> NoReturn:
    raise _Terminated if code is Exit.TERMINATED else KeyboardInterrupt


@attrs.define
class _Conversation:
    _portal: "BlockingPortal"
    _runtime: Runtime
    _options: Options
    _as_json: bool
    stuck: bool = False
    _over: bool = False
    _turns: list[Message] = attrs.Factory(list)
    _spent: Decimal = Decimal(0)
    _unpriced: bool = False

    def typed(self, first: str) -> Exit:
        keyboard.enable_editing()
        terminal.aside(f"{self._options.get('route') or self._options['model']}. {_KEYS}")
        code = self._take(first)
        while not self._over:
            with contextlib.suppress(KeyboardInterrupt):
                if (line := keyboard.read_line()) is None:
                    return Exit.OK
                code = self._take(line)
        return code

    def piped(self, lines: Iterable[str]) -> Exit:
        for line in lines:
            if (code := self._take(line)) is not Exit.OK or self._over:
                return code
        return Exit.OK

    def _take(self, line: str) -> Exit:
        match line.strip():
            case "":
                pass
            case "/exit":
                self._over = True
            case "/clear":
                self._turns.clear()
                terminal.aside("The conversation is forgotten.")
            case _:
                try:
                    return self._ask(Message("user", line.rstrip("\r\n")))
                except SpectreError as error:
                    terminal.say(exits.explain(error))
                    return exits.for_error(error)
        return Exit.OK

    def _ask(self, message: Message) -> Exit:
        turns = [*self._turns, message]
        if sum(len(turn.text.encode(errors="replace")) for turn in turns) > _MAX_BYTES:
            terminal.say(f"the conversation is over {_MAX_BYTES:,} bytes: start anew with /clear")
            return Exit.USAGE
        call = Call(as_json=self._as_json, on_stuck=self._note_stuck)
        with signals.handled_by(call.stop):
            opening = contextlib.nullcontext(self._runtime)
            running = self._portal.start_task_soon(call.run, opening, turns, self._options)
            # A signal that lands on another thread is handled only once this one wakes.
            while futures.wait([running], timeout=0.25).not_done:
                pass
            running.result()
        answer = call.answer
        if answer.turns:
            self._turns = [*turns, *answer.turns]
        code = answer.conclude(footnote=self._add_cost(answer))
        self._over = answer.unwritable or code is Exit.TERMINATED
        return code

    def _note_stuck(self, _answer: Answer) -> None:
        self.stuck = True

    def _add_cost(self, answer: Answer) -> str:
        if answer.usage is not None:
            self._spent += answer.usage.cost or 0
            self._unpriced |= answer.usage.cost is None
        least = "at least " if self._unpriced else ""
        return f"; {least}{figures.dollars(self._spent)} so far" if self._spent else ""
