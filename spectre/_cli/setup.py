"""The options that choose a model and a store, and the Runtime that they open."""

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs
import click

from spectre import Limits, Provider, Runtime, SpectreError, open_runtime
from spectre._cli.exits import Exit

DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"

_DEFAULT_API = "openai-chat"
_DAY = 24 * 3600.0
# Opening includes the download, which shows its progress and can be stopped with Ctrl-C.
_LOCAL_LIMITS = Limits(open_timeout=_DAY, max_duration=_DAY)


@attrs.frozen(kw_only=True)
class Setup:
    model: str
    base_url: str | None = attrs.field(repr=False)
    api: str | None
    api_key_env: str | None
    allow_http: bool
    store: str | None

    def __attrs_post_init__(self) -> None:
        if not all(self.model.partition("/")):
            raise click.UsageError('--model must be "provider/name", such as "openai/gpt-4o"')
        if self.base_url is not None and self._is_local:
            raise click.UsageError("a local model has no --base-url: add --model openai/NAME")
        if self.api_key_env is not None and not re.fullmatch(r"\w+", self.api_key_env):
            raise click.UsageError("--api-key-env takes the name of a variable, not the key itself")

    @property
    def _provider_name(self) -> str:
        return self.model.partition("/")[0]

    @property
    def _is_local(self) -> bool:
        return (self.api or self._provider_name) == "local"

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Runtime]:
        limits = _LOCAL_LIMITS if self._is_local else Limits()
        providers = await self._providers()
        async with open_runtime(providers=providers, store=self.store, limits=limits) as runtime:
            yield runtime

    async def _providers(self) -> list[Provider]:
        name, api = self._provider_name, self.api
        if api is None and not await _is_preset(name):
            if self.base_url is None:
                return []  # The call is then refused, with the names that would do.
            api = _DEFAULT_API
        key = self.api_key_env and f"${{env:{self.api_key_env}}}"
        return [
            Provider(name, api=api, base_url=self.base_url, api_key=key, allow_http=self.allow_http)
        ]


async def _is_preset(name: str) -> bool:
    """Only a preset is complete with its name alone. This reads no key and dials nothing."""
    try:
        async with open_runtime(providers=[Provider(name)]):
            return True
    except SpectreError:
        return False


_OPTIONS = (
    click.option(
        "-m",
        "--model",
        metavar="PROVIDER/NAME",
        default=DEFAULT_MODEL,
        envvar="SPECTRE_MODEL",
        help=f"By default $SPECTRE_MODEL, or else {DEFAULT_MODEL}.",
    ),
    click.option("--base-url", metavar="URL", help="The server, such as http://127.0.0.1:8080/v1."),
    click.option(
        "--api",
        metavar="NAME",
        help=f"The adapter to use. By default the preset's, or else {_DEFAULT_API}.",
    ),
    click.option(
        "--api-key-env",
        metavar="NAME",
        help="The variable that holds the key. By default the preset's, such as OPENAI_API_KEY.",
    ),
    click.option(
        "--allow-http", is_flag=True, help="Let the key travel unencrypted to another machine."
    ),
    click.option("--store", metavar="FILE", help="Keep Runs and spending in this SQLite file."),
)


def setup_options(command: Callable[..., Exit]) -> Callable[..., Exit]:
    """Add the options to a command, which receives them as `setup`."""

    @functools.wraps(command)
    def with_setup(**given: Any) -> Exit:
        setup = Setup(**{name: given.pop(name) for name in attrs.fields_dict(Setup)})
        return command(setup=setup, **given)

    decorated: Callable[..., Exit] = with_setup
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
