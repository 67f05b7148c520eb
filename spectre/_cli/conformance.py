"""`spectre conformance`: run the conformance suite on an adapter or a sink."""

import importlib
import os
import pkgutil
import sys

import click

from spectre import SpectreError
from spectre._cli import tables
from spectre._cli.exits import Exit


@click.command()
@click.argument("name", metavar="MODULE:SUBJECT")
@click.argument("checks", metavar="[CHECK]...", nargs=-1)
def conformance(name: str, checks: tuple[str, ...]) -> Exit:
    """Check an adapter or a receipt sink.

    MODULE:SUBJECT names a Subject or a SinkSubject of spectre_conformance. The current folder is
    searched first. With no CHECK, every check is run.
    """
    # The suite imports the runtime, so an import statement here would make a circle.
    suite = importlib.import_module("spectre_conformance")
    subject = _load(name)
    if not isinstance(subject, suite.Subject | suite.SinkSubject):
        raise click.UsageError(
            f"{name} is a {type(subject).__name__}: name a Subject or a SinkSubject"
        )
    try:
        report = suite.run(subject, *checks)
    except SpectreError as error:
        raise click.UsageError(error.message) from error
    tables.show(str(report))
    return Exit.OK if report.ok else Exit.FAILED


def _load(name: str) -> object:
    if not all(name.partition(":")):
        raise click.UsageError("name the subject as MODULE:SUBJECT, such as test_acme:subject")
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise click.UsageError(
            f"{name} cannot be loaded ({type(error).__name__}: {error}): check the name, and run "
            "this where the module can be imported"
        ) from error
