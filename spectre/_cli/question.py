"""The prompt, and the options that shape its answer."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from spectre import Options
from spectre._cli.exits import Exit

_MAX_INPUT_BYTES = 8_000_000


def question_options(command: Callable[..., Exit]) -> Callable[..., Exit]:
    """Add them to a command, which receives them as `prompt` and `options`."""

    @click.argument("words", metavar="[PROMPT]...", nargs=-1)
    @click.option("-s", "--system", metavar="TEXT", help="Instructions for the model.")
    @click.option("--max-output-tokens", type=int, metavar="N", help="Cut the answer at N tokens.")
    @click.option("--temperature", type=float, metavar="T", help="0 is the most predictable.")
    @functools.wraps(command)
    def with_question(
        *,
        words: tuple[str, ...],
        system: str | None,
        max_output_tokens: int | None,
        temperature: float | None,
        **others: Any,
    ) -> Exit:
        prompt = "\n\n".join(part for part in (_piped(), " ".join(words)) if part.strip())
        if not prompt:
            name = click.get_current_context().command_path
            raise click.UsageError(f'there is no prompt: run {name} "your question", or pipe it in')
        options = Options(
            system=system, max_output_tokens=max_output_tokens, temperature=temperature
        )
        return command(prompt=prompt, options=options, **others)

    return with_question


def _piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    except OSError:
        return ""  # nohup leaves stdin open for writing only.
    if len(data) > _MAX_INPUT_BYTES:
        raise click.UsageError(f"the piped input is over {_MAX_INPUT_BYTES:,} bytes: send less")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise click.UsageError("the piped input is not UTF-8 text: convert it first") from None
