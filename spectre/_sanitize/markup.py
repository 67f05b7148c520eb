"""The value that says which markup a model writes."""

import re
from collections.abc import Iterable

import attrs

from spectre._errors import checks
from spectre._errors.error import SpectreError

_MAX_ENTRIES = 32
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_:.-]{0,63}")
_PREFIX = re.compile(r"(?=\S)[^\r\n\ud800-\udfff]{1,64}")


def _tuple(entries: Iterable[str]) -> tuple[str, ...]:
    # Anything else is left for the validator: a lone string must not become its letters.
    return tuple(entries) if isinstance(entries, list) else entries  # type: ignore[return-value]


def _entries(default: tuple[str, ...], shape: re.Pattern[str], kind: str) -> tuple[str, ...]:
    def holds(entries: object) -> bool:
        return (
            isinstance(entries, tuple)
            and len(entries) <= _MAX_ENTRIES
            and all(isinstance(entry, str) and shape.fullmatch(entry) for entry in entries)
        )

    expected = f"a list of at most {_MAX_ENTRIES} {kind}"
    return attrs.field(default=default, converter=_tuple, validator=checks.rule(expected, holds))


_NAMES = 'tag names without brackets, such as "think"'
_PREFIXES = "prefixes, each 1 to 64 characters on one line with no leading space"


@attrs.frozen(kw_only=True)
class Markup:
    """What to remove from a reply, for a call that wants more than its reasoning taken out.

    Blocks named in `hidden` go with their content, and tags named in `unwrap` go without it.
    `comments` hides HTML comments, and a line that starts with one of `control_prefixes` goes
    whole. `starts_hidden` is for prompt templates that open a block themselves: the reply then
    begins inside a block of the first name in `hidden`. Tags count anywhere outside code, and
    the text is trimmed. docs/sanitizer.md has the rules.

    While `think` is in `hidden`, so is the reasoning markup of other open models, such as
    gpt-oss's channels. What such blocks hold becomes the Result's `reasoning`.
    """

    hidden: tuple[str, ...] = _entries(("think", "thinking", "intent", "al"), _NAME, _NAMES)
    unwrap: tuple[str, ...] = _entries(("reply",), _NAME, _NAMES)
    comments: bool = attrs.field(default=False, validator=checks.flag)
    control_prefixes: tuple[str, ...] = _entries((), _PREFIX, _PREFIXES)
    starts_hidden: bool = attrs.field(default=False, validator=checks.flag)
    _reasoning_only: bool = attrs.field(default=False, repr=False, alias="_reasoning_only")
    """Set only for a call that names no sanitizer. It is stored, and is no part of a digest."""

    def __attrs_post_init__(self) -> None:
        if both := set(map(str.lower, self.hidden)) & set(map(str.lower, self.unwrap)):
            raise SpectreError(
                "invalid_request", f'"{min(both)}" is in both hidden and unwrap: keep it in one'
            )
        if self.starts_hidden and not self.hidden:
            raise SpectreError(
                "invalid_request", "starts_hidden has no block to start in: name one in hidden"
            )
