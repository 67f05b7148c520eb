"""`--label` and `--priority`: marking a command's calls, and choosing Runs by a label."""

import click

from spectre import Instance, Labelled, Priority, Runtime
from spectre._cli.exits import Command
from spectre._errors import checks
from spectre._values.labels import Label, Whose, checked_labels, label


def _parsed(written: str) -> Label:
    name, equals, value = written.partition("=")
    if not equals:
        raise click.UsageError("--label takes NAME=VALUE, such as tenant=acme")
    return label(name, value)


def _several(_context: object, _option: object, written: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in map(_parsed, written):
        if found.setdefault(name, value) != value:
            raise click.UsageError(f'--label gives "{name}" two values: keep one')
    return dict(checked_labels(found))


def _one(_context: object, _option: object, written: tuple[str, ...]) -> Label | None:
    if len(written) > 1:
        raise click.UsageError("this command takes one --label: leave out the others")
    return _parsed(written[0]) if written else None


def marking_options(command: Command) -> Command:
    """Add the options to a command that makes calls. It gets `labels` and `priority`."""
    labels = click.option(
        "--label",
        "labels",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_several,
        help="Count the spending under this label too. It may be repeated.",
    )
    priority = click.option(
        "--priority",
        type=click.Choice([priority.value for priority in Priority]),
        help="Background calls are queued behind all others. Only a batch is so by default.",
    )
    return labels(priority(command))


label_option = click.option(
    "--label",
    metavar="NAME=VALUE",
    multiple=True,  # Otherwise click would keep the last one and say nothing.
    callback=_one,
    help="This label's, in place of a key's.",
)


def whose(key: str | None, label: Label | None) -> Whose:
    if key is not None and label is not None:
        raise click.UsageError("choose one of --key and --label")
    return Whose(None if key is None else checks.name("--key", key), label)


def handle(runtime: Runtime, of: Whose) -> Runtime | Instance | Labelled:
    if of.label is not None:
        return runtime.labelled(**{of.label.name: of.label.value})
    return runtime if of.key is None else runtime.instance(of.key)


def title(of: Whose, everyone: str) -> str:
    if of.label is not None:
        return f"Label {of.label.name}={of.label.value}"
    return everyone if of.key is None else f'Key "{of.key}"'
