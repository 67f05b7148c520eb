"""The manual's table of examples, and the edges that are too long for a table."""

import ast
import json
from pathlib import Path

import pytest

from spectre._sanitize import Markup, Sanitizer
from spectre._sanitize.grammar import LOOKAHEAD, MAX_TAG
from spectre._values import codec
from spectre._values.errors import SpectreError

ROOT = Path(__file__).parents[2]


def examples():
    manual = (ROOT / "docs/sanitizer.md").read_text(encoding="utf-8")
    table = manual.split("| Options | Reply | Result | Deltas |\n")[1].split("\n\n")[0]
    for row in table.splitlines()[1:]:
        options, reply, result, deltas = (cell.strip(" `") for cell in row.split("|")[1:-1])
        result = reply if result == "unchanged" else result
        keywords = ast.parse(f"call({options})", mode="eval").body.keywords
        yield pytest.param(
            {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords},
            *map(ast.literal_eval, (reply, result, deltas or result)),
            id=f"{options} {reply}",
        )


def both_lanes(chunks, *, cut_short=False, structured=False, **fields):
    sanitizer = Sanitizer(Markup(**fields), [], structured=structured)
    lane = sanitizer.incremental()
    deltas = "".join(map(lane.feed, chunks)) + lane.finish()
    return sanitizer.terminal("".join(chunks), cut_short=cut_short), deltas


@pytest.mark.parametrize(("options", "reply", "result", "deltas"), list(examples()))
def test_the_manuals_examples_hold_however_the_reply_is_divided(options, reply, result, deltas):
    for chunks in [list(reply), *([reply[:at], reply[at:]] for at in range(len(reply)))]:
        assert both_lanes(chunks, **options) == (result, deltas)


@pytest.mark.parametrize("name", ["lookalike-at-end", "tags-split", "without-opening-tag"])
def test_reported_think_quirks_come_out_right(name):
    case = ROOT.parent / f"shared/streams/quirks/openai-chat/think-{name}.json"
    if not case.exists():
        pytest.skip("the quirk streams are not beside the checkout")
    about = json.loads(case.read_text())
    lines = case.with_suffix(".sse").read_text().splitlines()
    frames = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    chunks = [frame["choices"][0]["delta"].get("content", "") for frame in frames]
    assert both_lanes(chunks, starts_hidden="needs" in about) == (about["expected"]["text"],) * 2


@pytest.mark.parametrize("divide", [list, lambda reply: [reply]], ids=["letters", "whole"])
class TestBounds:
    def test_a_tag_may_be_as_long_as_the_limit_and_no_longer(self, divide):
        opener, closer = (head.ljust(MAX_TAG - 1) + ">" for head in ("<al", "</al"))
        assert both_lanes(divide(f"a{opener}b{closer}c")) == ("ac", "ac")
        too_long = opener.replace(">", " >")
        assert both_lanes(divide(too_long)) == (too_long, too_long)
        assert both_lanes(divide(f"<al>a{closer[:-1]} >b</al>c")) == ("c", "c")

    def test_deltas_end_at_more_partial_tags_than_can_be_held(self, divide):
        fits = f"a{'<' * LOOKAHEAD}b"
        assert both_lanes(divide(fits)) == (fits, fits)
        assert both_lanes(divide(f"a{'<' * (LOOKAHEAD + 1)}</al>b")) == ("ab", "a")

    def test_a_line_left_undecided_by_too_many_partial_tags_is_not_released(self, divide):
        reply = f"a\nACT{'<' * (LOOKAHEAD + 1)}</al>: b"
        assert both_lanes(divide(reply), control_prefixes=["ACT:"]) == ("a", "a")

    def test_excess_indentation_is_suppressed_and_hides_no_control_line(self, divide):
        indent = " " * 3 * LOOKAHEAD
        reply = f"a\n{indent}ACT: b\n{indent}c"
        expected = (f"a\n{indent}c", f"a\n{indent[:LOOKAHEAD]}c")
        assert both_lanes(divide(reply), control_prefixes=["ACT:"]) == expected

    def test_long_inner_whitespace_survives(self, divide):
        reply = f"a{' ' * 3 * LOOKAHEAD}b"
        assert both_lanes(divide(reply)) == (reply, reply)


def test_names_match_in_ascii_case_only():
    reply = "<thin\N{KELVIN SIGN}>a</th\N{LATIN SMALL LETTER DOTLESS I}nk>"
    assert both_lanes([reply]) == (reply, reply)


def test_text_is_released_as_soon_as_it_cannot_be_markup():
    lane = Sanitizer(Markup(), [], structured=False).incremental()
    chunks = [" If", " a ", "<", " b", ", <th", "e", "<al>x", "</al>!"]
    assert list(map(lane.feed, chunks)) == ["If", " a", "", " < b", ",", " <the", "", "!"]


def test_markup_survives_the_store():
    markup = Markup(hidden=["plan"], comments=True, control_prefixes=["A:"], starts_hidden=True)
    assert {codec.decode(Markup, codec.encode(markup))} == {markup}


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden": "think"},
        {"hidden": None},
        {"hidden": ["<think>"]},
        {"hidden": ["a"] * 33},
        {"hidden": [], "starts_hidden": True},
        {"unwrap": ["THINK"]},
        {"comments": 1},
        {"control_prefixes": [""]},
        {"control_prefixes": [" A"]},
        {"control_prefixes": ["A\nB"]},
    ],
)
def test_bad_markup_is_refused_naming_the_field(fields):
    with pytest.raises(SpectreError, match=next(iter(fields))) as refusal:
        Markup(**fields)
    assert refusal.value.code == "invalid_request"
