"""Reading a job, or a batch of them, from a file."""

import io
import json
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click

from spectre import Job, SpectreError
from spectre._cli import exits, terminal
from spectre._config.text import read_text
from spectre._errors import checks
from spectre._jobs.batch import Line

_BATCH_REUSE = 7 * 86_400
_MOST_BYTES = 64_000_000
_MOST_MISTAKES = 20


@attrs.define
class JobFile:
    name: str
    is_batch: bool
    lines: list[Line] = attrs.Factory(list)
    _mistakes: list[SpectreError] = attrs.Factory(list)

    def at(self, number: int, remark: str) -> str:
        return (
            f"{self.name}, line {number}: {remark}" if self.is_batch else f"{self.name}: {remark}"
        )

    def blame(self, number: int, error: SpectreError) -> None:
        """Note a mistake, for `raise_mistakes`."""
        self._mistakes.append(SpectreError(error.code, self.at(number, exits.explain(error))))
        if len(self._mistakes) == _MOST_MISTAKES:
            self.raise_mistakes()

    def raise_mistakes(self) -> None:
        if self._mistakes:
            for mistake in self._mistakes[:-1]:
                terminal.say(mistake.message)
            raise self._mistakes[-1]


def read(name: str) -> JobFile:
    """Raises unless every job in the file is valid and can be planned."""
    text = read_text(name, _MOST_BYTES, lambda why: click.UsageError(f"{name} {why}"))
    suffix = Path(name).suffix.lower()
    file = JobFile(name, is_batch=suffix in (".jsonl", ".ndjson"))
    parse = tomllib.loads if suffix == ".toml" else _json_line if file.is_batch else _json
    sources = io.StringIO(text, newline=None) if file.is_batch else [text]
    for number, source in enumerate(sources, 1):
        # Files that were joined have a byte-order mark at the start of each.
        if (source := source.lstrip("\ufeff")).strip():
            try:
                job = _job(_parsed(parse, source))
                job.plan()
            except SpectreError as error:
                file.blame(number, error)
                continue
            if file.is_batch and job.reuse_for is None:
                job = attrs.evolve(job, reuse_for=_BATCH_REUSE)
            file.lines.append(Line(number, job))
    file.raise_mistakes()
    if not file.lines:
        raise click.UsageError(f"{name} has no job in it: write one with task, model and input")
    return file


def _mistake(problem: str) -> SpectreError:
    return SpectreError("invalid_request", problem)


def _parsed(parse: Callable[[str], object], source: str) -> object:
    try:
        return parse(source)
    except RecursionError:
        raise _mistake("it is nested too deeply: flatten it") from None
    except json.JSONDecodeError as error:
        cure = ": name a batch *.jsonl" if error.msg == "Extra data" else ""
        raise _mistake(f"not valid JSON ({error}){cure}") from None
    except ValueError as error:
        kind = "TOML" if parse is tomllib.loads else "JSON"
        raise _mistake(f"not valid {kind} ({error})") from None


def _json(source: str) -> object:
    return json.loads(source, object_pairs_hook=_object)


def _json_line(source: str) -> object:
    try:
        return _json(source.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise _mistake(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}): "
            "write each job as one object on one line"
        ) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, times in Counter(name for name, _ in pairs).items():
        if times > 1:
            raise _mistake(f'"{name}" is given twice: remove one')
    return {name: value for name, value in pairs if value is not None}


def _with_whole_numbers(written: Any) -> Any:
    if not isinstance(written, dict):
        return written
    return {name: checks.whole(value) for name, value in written.items()}


def _job(written: object) -> Job:
    if not isinstance(written, dict):
        raise _mistake("a job is an object with task, model and input: put several in *.jsonl")
    fields = attrs.fields_dict(Job)
    for name in written:
        if name not in fields:
            raise _mistake(f'a job has no key "{name}": {checks.suggest(name.lower(), fields)}')
    for name, field in fields.items():
        if field.default is attrs.NOTHING and name not in written:
            raise _mistake(f'"{name}" is missing: add it')
    # A schema is left as it is written, since it is part of the fingerprint.
    given = _with_whole_numbers(written)
    if isinstance(chunks := given.get("context"), list):
        given["context"] = [_with_whole_numbers(chunk) for chunk in chunks]
    job = Job(**given)
    if not all(job.model.partition("/")):
        raise checks.invalid("model", '"provider/name", such as "openai/gpt-4o"', job.model)
    return job
