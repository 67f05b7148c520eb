"""The values of a schema's `format` that are checked. Any other is only an annotation.

jsonschema checks most formats only if some other package happens to be installed, and those
packages match with no time limit. These checks are the same on every machine.
"""

import datetime
import functools
import ipaddress
from collections.abc import Callable, Mapping

import msgspec

from spectre._schemas.patterns import matches

_NUMBER = r"[0-9]++(?:[.,][0-9]++)?"
_DURATION = (
    rf"[-+]?P(?=.)(?:{_NUMBER}Y)?(?:{_NUMBER}M)?(?:{_NUMBER}W)?(?:{_NUMBER}D)?"
    rf"(?:T(?=.)(?:{_NUMBER}H)?(?:{_NUMBER}M)?(?:{_NUMBER}S)?)?"
)
_POINTER = r"(?:/(?:[^~/]|~[01])*+)*+"
_ASCII, _UNICODE = "A-Za-z0-9", r"\p{L}\p{M}\p{N}"
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*+:"


def _host(letters: str) -> str:
    label = rf"(?!-)[{letters}-]{{1,63}}+(?<!-)"
    return rf"(?=.{{1,253}}\Z){label}(?:\.{label})*+"


def _email(letters: str) -> str:
    word = rf"[{letters}!#$%&'*+/=?^_`{{|}}~-]++"
    quoted = r'"(?:[^"\\\r\n]|\\.)*+"'
    return rf"(?:{word}(?:\.{word})*+|{quoted})@(?:{_host(letters)}|\[[IPv0-9A-Fa-f:.]++\])"


def _address(letters: str, *, relative: bool) -> str:
    def run(more: str) -> str:
        return rf"(?:[{letters}._~!$&'()*+,;={more}-]|%[0-9A-Fa-f]{{2}})*+"

    authority = rf"//(?:{run(':')}@)?(?:\[[0-9A-Fa-f:.]++\]|{run('')})(?::[0-9]*+)?(?![^/?#])"
    start = rf"(?:{_SCHEME}|(?![^/?#:]*+:))" if relative else _SCHEME
    return rf"{start}(?:{authority}|(?!//)){run(':@/?')}(?:#{run(':@/?')})?"


def _whole(pattern: str) -> Callable[[str], bool]:
    return functools.partial(matches, rf"\A(?:{pattern})\Z")


def _read_by(read: Callable[[str], object]) -> Callable[[str], bool]:
    def fits(text: str) -> bool:
        try:
            read(text)
        except (ValueError, msgspec.ValidationError):
            return False
        return True

    return fits


def _rfc_3339(kind: type) -> Callable[[str], bool]:
    """The offset may be left out, since Python's own `datetime` and `time` have these formats."""
    return _read_by(functools.partial(msgspec.convert, type=kind))


FORMATS: Mapping[str, Callable[[str], bool]] = {
    "date": _rfc_3339(datetime.date),
    "date-time": _rfc_3339(datetime.datetime),
    "time": _rfc_3339(datetime.time),
    "duration": _whole(_DURATION),
    "email": _whole(_email(_ASCII)),
    "idn-email": _whole(_email(_UNICODE)),
    "hostname": _whole(_host(_ASCII) + r"\.?"),
    "idn-hostname": _whole(_host(_UNICODE) + r"\.?"),
    "ipv4": _read_by(ipaddress.IPv4Address),
    "ipv6": _read_by(ipaddress.IPv6Address),
    "uri": _whole(_address(_ASCII, relative=False)),
    "uri-reference": _whole(_address(_ASCII, relative=True)),
    "iri": _whole(_address(_ASCII + r"\xa0-\U0010ffff", relative=False)),
    "iri-reference": _whole(_address(_ASCII + r"\xa0-\U0010ffff", relative=True)),
    "uuid": _whole(r"[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}"),
    "json-pointer": _whole(_POINTER),
    "relative-json-pointer": _whole(rf"(?:0|[1-9][0-9]*+)(?:#|{_POINTER})"),
    # This is how the schema of a class describes a `Decimal`.
    "decimal": _whole(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"),
}
