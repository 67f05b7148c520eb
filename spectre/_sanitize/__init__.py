"""Removes reasoning, and on request other markup, from a reply. docs/sanitizer.md has the rules.

There are two implementations, called lanes. They share the grammar's patterns and none of their
logic. `terminal` sees the whole reply at once. `incremental` sees it piece by piece, and never
releases a character that the terminal lane removes.
"""

from spectre._sanitize.extensions import Extension
from spectre._sanitize.incremental import Incremental
from spectre._sanitize.markup import Markup
from spectre._sanitize.policy import Sanitizer

__all__ = ["Extension", "Incremental", "Markup", "Sanitizer"]
