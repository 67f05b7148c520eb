"""What the argument fragments of one tool call mean, decided once they have all come.

Nearly always they join into one JSON object. Otherwise the text holds several versions of the
arguments, and each is compared with the one before it:

    The later version                                   Means
    names the tool again in the same form, with no ids  another call, unless just one is `{}`
    is equal, or follows `{}`                           the same call
    names the tool again, but not the call's id         another call, if in pieces and with no ids
    is `{}`                                             a placeholder
    has the id and is in one piece, after pieces        the final value, which wins
    has the id, and is not the earlier one grown        another call, from a server with one id
    is anything else                                    nothing certain, so the call fails

A broken version is passed over only if a whole one clearly replaces it, or if it came after the
provider had closed the call.
"""

import bisect
import itertools
import json
import re
from typing import Any

import attrs

from spectre_adapters._json import parse, storable, text_of

_MAX_VERSIONS = 1024
_SCAN = json.JSONDecoder().raw_decode
_BLANKS = re.compile(r"[ \t\r\n]*")


class Unsettled(Exception):
    """The arguments are not a usable JSON object, or their versions contradict each other."""


@attrs.define
class _Start:
    """A fragment with which the arguments may begin anew."""

    offset: int
    end: int
    has_name: bool
    has_id: bool


@attrs.define
class Version:
    """One complete version of a call's arguments, and the form in which it arrived."""

    value: dict[str, Any]
    has_name: bool = False
    has_id: bool = False
    in_one_piece: bool = False
    signature: str | None = None
    broken: str | None = None  # the text, if it is not one usable object
    _canonical: str = ""

    @property
    def canonical(self) -> str:
        """The value as JSON, which is what is compared, because to Python 1 equals true."""
        self._canonical = self._canonical or json.dumps(self.value, sort_keys=True)
        return self._canonical

    def equals(self, other: "Version") -> bool:
        return self.canonical == other.canonical

    def may_continue(self, earlier: "Version") -> bool:
        """Whether `earlier` could be this one cut short, with its quotes and brackets closed."""
        return json.dumps(self.value).startswith(json.dumps(earlier.value).rstrip('"]}'))


@attrs.define
class Arguments:
    """The fragments of one call. `closed` is set once the provider has said that it is over."""

    data: bytearray = attrs.Factory(bytearray)
    closed: bool = False
    signature: str | None = None  # the latest
    _starts: list[_Start] = attrs.Factory(list)
    _signatures: dict[int, str] = attrs.Factory(dict)  # by the offset of the last naming fragment
    _named_at: int = 0
    _late_from: int = 0
    _has_bare_pieces: bool = False

    @property
    def notes(self) -> int:
        """How many records are kept besides the text. They count towards the size limit."""
        return len(self._starts) + len(self._signatures)

    def add(self, piece: bytes, *, has_name: bool, has_id: bool, signature: str | None) -> None:
        offset, opening = len(self.data), piece.lstrip()[:1]
        self.data += piece
        if opening == b"{" or (has_name and not opening):
            if self._starts and self._starts[-1].offset == offset:
                heading = self._starts.pop()
                start = _Start(offset, offset, heading.has_name, heading.has_id)
            else:
                start = _Start(offset, offset, has_name=False, has_id=False)
            if has_name:
                start.end, start.has_name, start.has_id = len(self.data), True, has_id
                self._named_at = offset
            self._starts.append(start)
        if signature:
            self.signature = self._signatures[self._named_at] = signature
        if piece:
            self._has_bare_pieces |= not has_name
            if self.closed and not self._late_from:
                self._late_from = offset

    def replace(self, whole: bytes) -> None:
        self.data, self._starts, self._late_from = bytearray(whole), [], 0

    def settle(self, *, call_has_id: bool, cut_short: bool) -> list[Version]:
        """One version for each call. With `cut_short`, the arguments may not have begun."""
        data = bytes(self.data)
        try:
            calls = self._settle(data, call_has_id)
        except Unsettled:
            early, late = data[: self._late_from], data[self._late_from :].lstrip()
            if not early or (late[:1] == b"{" and not early.startswith(late)):
                raise
            if not (calls := self._settle(early, call_has_id))[-1].value:
                raise
        may_be_placeholder = calls[-1].in_one_piece and not self.closed
        if cut_short and not calls[-1].value and (may_be_placeholder or b"{" not in data):
            raise Unsettled
        return calls

    def _settle(self, data: bytes, call_has_id: bool) -> list[Version]:
        calls: list[Version] = []
        for version in self._versions(data, self._spans(data)):
            if not calls or _is_another_call(calls[-1], version, call_has_id):
                calls.append(version)
                continue
            signature = version.signature or calls[-1].signature
            if version.value and not calls[-1].equals(version):
                calls[-1] = version
            calls[-1].signature = signature
        return calls

    def _spans(self, data: bytes) -> list[tuple[int, int]]:
        """Where each version lies."""
        text = data.decode("latin-1")  # Positions stay those of the bytes.
        spans: list[tuple[int, int]] = []
        start = _after_blanks(text, 0)
        while start < len(text):
            try:
                end = _SCAN(text, start)[1]
            except json.JSONDecodeError as fault:
                unfinished = fault.pos >= len(text) or fault.msg.startswith("Unterminated")
                return [self._replacement(data, unfinished=unfinished)]
            except (ValueError, RecursionError):
                raise Unsettled from None
            if len(spans) == _MAX_VERSIONS:
                raise Unsettled
            spans.append((start, end))
            start = _after_blanks(text, end)
        return spans or [(0, 0)]

    def _replacement(self, data: bytes, *, unfinished: bool) -> tuple[int, int]:
        """Where the version lies that replaces the broken text before it."""
        starts = [start for start in self._starts if start.offset < len(data)]
        if not starts:
            raise Unsettled
        last = starts[-1]
        whole = data[last.offset :].strip()
        is_final = last.has_id and last.end >= len(data) and self._has_bare_pieces
        # Some servers send all the arguments so far in each fragment. But if the text is merely
        # unfinished, the last fragment could also be an inner object.
        offsets = [0, *(start.offset for start in starts)]
        earlier = (data[a:b].strip() for a, b in itertools.pairwise(offsets))
        has_grown = not unfinished and (
            whole.startswith(data[: last.offset].strip())
            or all(whole.startswith(piece) or piece == b"{}" for piece in earlier)
        )
        if not ((is_final or has_grown) and _value(whole)):
            raise Unsettled
        return last.offset, len(data)

    def _versions(self, data: bytes, spans: list[tuple[int, int]]) -> list[Version]:
        versions = [Version(_value(data[start:end])) for start, end in spans]
        ends = [end for _, end in spans[:-1]]
        for start in self._starts:
            number = bisect.bisect_right(ends, start.offset)
            if start.has_name and start.offset <= spans[number][0]:
                version = versions[number]
                version.has_name, version.has_id = True, start.has_id
                version.in_one_piece = start.end >= spans[number][1] > 0
        for offset, signature in self._signatures.items():
            versions[bisect.bisect_right(ends, offset)].signature = signature
        return versions


def _is_another_call(earlier: Version, later: Version, call_has_id: bool) -> bool:
    """Apply the table at the top of this file."""
    same_form = earlier.in_one_piece == later.in_one_piece
    if later.has_name and same_form and not call_has_id:
        # `{}` beside real arguments may be a placeholder, or a call that takes none.
        if bool(earlier.value) != bool(later.value):
            raise Unsettled
        return True
    if not earlier.value or earlier.equals(later):
        return False
    if later.has_name and not later.has_id:
        # This could also be the earlier call, corrected, so nothing is certain.
        if call_has_id or later.in_one_piece or not later.value:
            raise Unsettled
        return True
    if not later.value:
        return False
    if later.has_id and later.in_one_piece and not earlier.in_one_piece:
        return False
    if later.has_id and not later.may_continue(earlier):
        return True
    raise Unsettled


def _value(data: bytes) -> dict[str, Any]:
    value = parse(text_of(data).encode()) if data else None
    # Some servers encode the object twice.
    if isinstance(value, str):
        value = parse(storable(value).encode()) if value else None
    if value is None:
        return {}
    try:
        if isinstance(value, dict):
            return dict(storable(value))
    except ValueError:
        pass
    raise Unsettled


def _after_blanks(text: str, start: int) -> int:
    blanks = _BLANKS.match(text, start)
    return blanks.end() if blanks else start
