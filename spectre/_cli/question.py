"""The prompt, and the options that shape its answer."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import click

from spectre import Options
from spectre._cli.exits import Command, Exit
from spectre._cli.labels import marking_options
from spectre._config.text import read_text

MAX_INPUT_BYTES = 8_000_000


def answer_options(command: Command) -> Command:
    """Add PROMPT and the answer's options to a command. It gets `prompt` and `options`."""

    @click.argument("words", metavar="[PROMPT]...", nargs=-1)
    @click.option("-s", "--system", metavar="TEXT", help="Instructions for the model.")
    @click.option("--max-output-tokens", type=int, metavar="N", help="Cut the answer at N tokens.")
    @click.option("--temperature", type=float, metavar="T", help="0 is the most predictable.")
    @marking_options
    @functools.wraps(command)
    def with_options(
        *,
        words: tuple[str, ...],
        system: str | None,
        max_output_tokens: int | None,
        temperature: float | None,
        labels: dict[str, str],
        priority: str | None,
        **others: Any,
    ) -> Exit | None:
        options = Options(
            system=system,
            max_output_tokens=max_output_tokens,
            temperature=temperature,
            labels=labels or None,
            priority=priority,
        )
        return command(prompt=" ".join(words), options=options, **others)

    return with_options


def question_options(command: Command) -> Command:
    """Like `answer_options`, with all the piped input before the prompt."""

    @answer_options
    @functools.wraps(command)
    def with_question(*, prompt: str, **others: Any) -> Exit | None:
        piped = "" if is_typed() else _read(whole=True).rstrip("\r\n")
        prompt = "\n\n".join(part for part in (piped, prompt) if part.strip())
        if not prompt:
            name = click.get_current_context().command_path
            raise click.UsageError(f'there is no prompt: run {name} "your question", or pipe it in')
        return command(prompt=prompt, **others)

    return with_question


def is_typed() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def piped_lines() -> Iterator[str]:
    """Yield each line as soon as it arrives, so that another program can hold a conversation."""
    while line := _read(whole=False):
        yield line


def _read(*, whole: bool) -> str:
    def take(size: int) -> bytes:
        try:
            return (sys.stdin.buffer.read if whole else sys.stdin.buffer.readline)(size)
        except OSError:
            return b""  # nohup leaves stdin open for writing only.

    if sys.stdin is None:
        return ""
    return read_text(take, MAX_INPUT_BYTES, lambda why: click.UsageError(f"the piped input {why}"))
