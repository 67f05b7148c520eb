"""Tools that a provider runs itself, within one call."""

import re
from collections.abc import Iterable

import attrs

from spectre._errors import checks

HOSTED = "hosted"
"""The `id` of a trace whose `encrypted` is a hosted tool's block, as JSON.

A block travels as a trace because a trace is opaque, keeps its place in its turn, and goes back
only to the scope that made it.
"""

_is_domain = re.compile(r"[^\s:/]+(/\S*)?").fullmatch


def _domains(given: Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    is_listed = isinstance(given, list | tuple) and given
    if not (is_listed and all(isinstance(one, str) and _is_domain(one) for one in given)):
        expected = 'a list of one or more domains with no scheme, such as ["example.com"]'
        raise checks.invalid("allowed_domains", expected, given)
    return tuple(given)


@attrs.frozen(kw_only=True)
class WebSearch:
    """The provider's own search of the web, for `tools=`. docs/search.md is the guide.

    `max_uses` bounds the searches of each step, and is what a limit on cost reserves fees for.
    `allowed_domains` keeps the search to those sites.
    """

    max_uses: int | None = attrs.field(default=None, validator=checks.positive_count)
    allowed_domains: tuple[str, ...] | None = attrs.field(default=None, converter=_domains)
