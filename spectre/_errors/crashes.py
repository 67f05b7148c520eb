"""Turning what other people's code raises into an error that is safe to store and show."""

import logging
import traceback

import trio

from spectre._errors.error import SpectreError

_log = logging.getLogger("spectre")


def crash(error: BaseException) -> SpectreError:
    name = type(error).__name__
    _log.error("unexpected %s\n%s", name, frames(error))
    return SpectreError(
        "internal_error",
        f'an adapter or Spectre itself raised {name}: see the "spectre" log for where',
    )


def frames(error: BaseException) -> str:
    """An exception's own message may quote a prompt or a key, so only this is logged."""
    return "".join(traceback.format_tb(error.__traceback__))


def label(error: Exception) -> str:
    """A word for a log line, which cannot quote anything."""
    return error.code if isinstance(error, SpectreError) else type(error).__name__


def order_to_exit(error: BaseException) -> BaseException | None:
    """Ctrl-C lands in whichever task is running, but is meant for the whole program."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(order_to_exit, error.exceptions)), None)
    return error if isinstance(error, KeyboardInterrupt | SystemExit) else None


def is_passing_through(error: BaseException) -> bool:
    """Whether it is a cancellation or a Ctrl-C, and so no fault of the code that it came out of."""
    passing = (trio.Cancelled, KeyboardInterrupt)
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(passing) is not None
    return isinstance(error, passing)
