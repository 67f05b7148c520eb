"""`spectre ask`."""

import sys

import click

from spectre import Options
from spectre._cli.call import call
from spectre._cli.exits import Exit
from spectre._cli.setup import Setup, setup_options

_MAX_INPUT_BYTES = 8_000_000

_EPILOG = """\b
Examples:
  spectre ask "Why is the sky blue?"
  git diff | spectre ask -m openai/gpt-4o "Review this."
  spectre ask -m ollama/llama3.2 --base-url http://127.0.0.1:11434/v1 "Hi"

\b
Exit codes:
  0 answered   1 failed   2 bad usage   3 key, model or store needs fixing
  4 provider unavailable   5 provider refused
  130 Ctrl-C   141 pipe closed   143 terminated
"""


@click.command(epilog=_EPILOG)
@click.argument("words", metavar="[PROMPT]...", nargs=-1)
@setup_options
@click.option("-s", "--system", metavar="TEXT", help="Instructions for the model.")
@click.option("--max-output-tokens", type=int, metavar="N", help="Cut the answer at N tokens.")
@click.option("--temperature", type=float, metavar="T", help="0 is the most predictable.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object when the call ends.")
def ask(
    *,
    words: tuple[str, ...],
    setup: Setup,
    system: str | None,
    max_output_tokens: int | None,
    temperature: float | None,
    as_json: bool,
) -> Exit:
    """Stream a model's answer to PROMPT.

    Piped input goes before PROMPT, or stands in for it. The answer goes to stdout; errors, tokens,
    cost and time go to stderr. The default model runs on this machine with no key, and is
    downloaded on first use.
    """
    prompt = "\n\n".join(part for part in (_piped(), " ".join(words)) if part.strip())
    if not prompt:
        raise click.UsageError('there is no prompt: run spectre ask "your question", or pipe it in')
    options = Options(
        model=setup.model,
        system=system,
        max_output_tokens=max_output_tokens,
        temperature=temperature,
    )
    return call(setup, prompt, options, as_json=as_json)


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
