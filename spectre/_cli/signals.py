"""How a command hears of Ctrl-C and SIGTERM."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from spectre._cli.exits import Exit

_EXITS: dict[int, Exit] = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.TERMINATED}


@contextlib.contextmanager
def handled_by(stop: Callable[[Exit], object]) -> Iterator[None]:
    """Within the block, each signal calls `stop` in the main thread, with its exit code."""
    before = {
        number: signal.signal(number, lambda number, _frame: stop(_EXITS[number]))
        for number in _EXITS
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
