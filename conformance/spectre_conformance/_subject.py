"""What the author of an adapter or a sink tells the suite."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import attrs
import httpx

from spectre import Finish, SpectreError
from spectre.adapter import Adapter, Endpoint
from spectre.receipts import Sink


def _seconds(subject: object, _: object, value: object) -> None:
    if not (isinstance(value, int | float) and 0 < value <= 3600):
        raise SpectreError(
            "invalid_request",
            f"the {type(subject).__name__} has the timeout {value!r}: use up to 3600 seconds",
        )


@attrs.frozen(kw_only=True)
class Script:
    """A reply for the provider to give. Encode what your wire can carry, and ignore the rest."""

    deltas: tuple[str, ...] = ("Say ", '"naïve"\n', "日本語", " 🙂", " twice.")
    finish: Finish = Finish.STOP
    """`stop` or `length`."""
    request_id: str = "call_7"
    input_tokens: int = 11
    output_tokens: int = 23
    cost: Decimal = Decimal("0.25")

    @property
    def text(self) -> str:
        return "".join(self.deltas)


@attrs.frozen
class Subject:
    """An adapter, and how its provider would put a reply on the wire.

    `adapter` is the class, or any function of an `Endpoint`. `encode` gives one transport item
    for each wire event, and the same items for the same script. `bytes` are taken to be a stream
    that may be cut anywhere, unless they are `framed`; lists, a `PushTransport`'s items.

    `provider` says what `Adapter.open` reaches. With `http`, it is the suite's server, which
    streams what `encode` gives and passes any later request, such as a resume, to `follow_up`.
    With `own`, it is a stand-in of yours that `model`, `base_url` and `wire` lead to, which gives
    one reply of several deltas to every call. With `none`, nothing is opened.

    `timeout` is the seconds that each check may take.
    """

    adapter: Callable[[Endpoint], Adapter]
    encode: Callable[[Script], Iterable[Any]]
    provider: Literal["http", "own", "none"] = attrs.field(default="http", kw_only=True)
    follow_up: Callable[[httpx.Request, Script], Iterable[bytes]] | None = attrs.field(
        default=None, kw_only=True
    )
    framed: bool = attrs.field(default=False, kw_only=True)
    model: str = attrs.field(default="model", kw_only=True)
    base_url: str | None = attrs.field(default=None, kw_only=True, repr=False)
    wire: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)
    background: bool = attrs.field(default=False, kw_only=True)
    timeout: float = attrs.field(default=10.0, validator=_seconds, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not (callable(self.adapter) and callable(self.encode)):
            fault = "needs an adapter class and a function: pass neither an instance nor a list"
        elif self.provider not in ("http", "own", "none"):
            fault = f"has the provider {self.provider!r}: use http, own or none"
        elif self.provider == "http" and self.base_url is not None:
            fault = 'has a base_url, but the suite serves it: add provider="own"'
        else:
            return
        raise SpectreError("invalid_request", f"the Subject {fault}")


@attrs.frozen
class SinkSubject:
    """A receipt sink. `sink` makes one, or an async context manager that gives one.

    It is passed a folder, new for each check, which a sink that keeps no files ignores. Unless
    `durable` is false, a second sink for the same folder must hold what the first acknowledged.
    The storage need not be empty, and is not cleaned: use one that is meant for tests.

    `timeout` is the seconds that each check may take.
    """

    sink: Callable[[Path], Sink | AbstractAsyncContextManager[Sink]]
    durable: bool = attrs.field(default=True, kw_only=True)
    timeout: float = attrs.field(default=10.0, validator=_seconds, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not callable(self.sink):
            raise SpectreError(
                "invalid_request",
                "the SinkSubject needs a function that makes a sink: pass lambda folder: ...",
            )
