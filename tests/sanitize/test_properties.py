import codecs
import gc
import itertools
import re

import attrs
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from spectre._sanitize import Markup, Sanitizer
from spectre._sanitize.grammar import LOOKAHEAD, Grammar

# Stands for a letter that occurs nowhere else in the reply, and so gives away its position.
MARK = "\0"
TAGS = ["<think>", "</think>", "</think >", "<AL x='1'>", "</al>", "<al/>", "<reply>", "</reply>"]
SCRAPS = ["<", "</", "<thi", "nk>", "think>", "<al ", "al>", ">", "/", "<!", "--", "<!--", "-->"]
LINES = ["\n", "\n\n", "\r\n", " ", "   ", "\t", "ACT:", "\nACT:", "AC", "T:", "é😀"]
QUOTES = ["`", "``", "```", "\n```\n", "\n~~~", "\\", "\n- ", "\n  ```\n  ", "1. "]
LONG = [" " * 250, " " * (LOOKAHEAD + 1), "<" * (LOOKAHEAD - 1), "x" * 250]
EVERYTHING = TAGS + SCRAPS + LINES + QUOTES + LONG


def marked(pieces):
    letters = map(chr, itertools.count(0x4E00))
    return "".join(next(letters) if piece == MARK else piece for piece in pieces)


def marks(text):
    return set(re.findall("[\u4e00-\u9fff]", text))


def replies(pieces):
    # Each reply draws on a few pieces only, so that rare combinations do come up.
    few = st.lists(st.sampled_from(pieces), min_size=1, max_size=12)
    return few.flatmap(
        lambda chosen: st.lists(st.sampled_from([MARK, *chosen]), min_size=4, max_size=40)
    ).map(marked)


markups = st.builds(
    Markup,
    comments=st.booleans(),
    control_prefixes=st.sampled_from([(), ("ACT:",), ("ACT:", "<<", "A")]),
    starts_hidden=st.sampled_from([False, False, False, True]),
)
sanitizers = st.builds(
    Sanitizer, markups, st.just([]), structured=st.sampled_from([False, False, False, True])
)
chunk_sizes = st.lists(st.integers(1, 20), min_size=1, max_size=8)


def divide(reply, sizes):
    """Cut at byte boundaries, then reassemble characters as a session does."""
    data, decoder = reply.encode(), codecs.getincrementaldecoder("utf-8")()
    for size in itertools.cycle(sizes):
        if not data:
            return
        yield decoder.decode(data[:size])
        data = data[size:]


def deltas(sanitizer, chunks):
    lane = sanitizer.incremental()
    return "".join(map(lane.feed, chunks)) + lane.finish()


def held_characters(value):
    if isinstance(value, str):
        return len(value)
    if isinstance(value, type | Grammar):
        return 0
    return sum(map(held_characters, gc.get_referents(value)))


@given(sanitizers, replies(EVERYTHING), chunk_sizes, st.booleans())
def test_deltas_hold_no_source_position_that_the_result_lacks(sanitizer, reply, sizes, cut_short):
    released = deltas(sanitizer, divide(reply, sizes))
    result = sanitizer.terminal(reply, cut_short=cut_short)
    assert marks(released) <= marks(result)
    # Between the marks, too, the deltas are the start of the Result, less excess indentation.
    assert "".join(result.split()).startswith("".join(released.split()))
    remaining = iter(result)
    assert all(character in remaining for character in released.strip())


@given(sanitizers, replies(TAGS + SCRAPS + LINES + QUOTES), chunk_sizes)
def test_the_lanes_agree_on_a_reply_that_ends_outside_a_block(sanitizer, reply, sizes):
    reply += "</think></al>-->."
    assert deltas(sanitizer, divide(reply, sizes)) == sanitizer.terminal(reply, cut_short=False)


@given(sanitizers, replies(EVERYTHING), chunk_sizes)
def test_deltas_do_not_depend_on_chunking(sanitizer, reply, sizes):
    assert deltas(sanitizer, divide(reply, sizes)) == deltas(sanitizer, [reply])


@given(sanitizers, replies(EVERYTHING), st.sampled_from(EVERYTHING), st.sampled_from([97, 10**5]))
def test_lookahead_is_bounded(sanitizer, opening, piece, size):
    lane = sanitizer.incremental()
    for chunk in divide(opening + piece * (8 * LOOKAHEAD // len(piece)), [size]):
        lane.feed(chunk)
        assert held_characters(lane) <= 5 * LOOKAHEAD


LOOKALIKES = ["<thead>", "<alert>", "</thinker>", "<replying a>", "a < b", "<!-- c -->", "<", "<th"]


@given(st.text() | replies(LOOKALIKES + LINES + QUOTES), chunk_sizes, st.booleans(), st.booleans())
def test_text_without_markup_is_only_trimmed(reply, sizes, cut_short, structured):
    sanitizer = Sanitizer(Markup(), [], structured=structured)
    assert sanitizer.terminal(reply, cut_short=cut_short) == reply.strip()
    assert deltas(sanitizer, divide(reply, sizes)) == reply.strip()


@given(markups, replies(TAGS + SCRAPS + LINES + LONG), chunk_sizes)
def test_removal_never_splices_a_tag(markup, reply, sizes):
    sanitizer = Sanitizer(markup, [], structured=False)
    for text in sanitizer.terminal(reply, cut_short=True), deltas(sanitizer, divide(reply, sizes)):
        tags = re.finditer(r"</?(think|al|reply)(\s[^<>]*|/)?>", text, re.IGNORECASE)
        assert [tag[0] for tag in tags if len(tag[0]) <= 256] == []
        assert not (markup.comments and "<!--" in text)


@given(markups, replies([piece for piece in EVERYTHING if "think" not in piece and piece != "nk>"]))
def test_nothing_inside_a_block_affects_the_text_around_it(markup, inside):
    sanitizer = Sanitizer(attrs.evolve(markup, starts_hidden=False), [], structured=False)
    reply = f"a<think>{inside}</think>b<al>c</al>"
    assert sanitizer.terminal(reply, cut_short=False) == deltas(sanitizer, reply) == "ab"


FENCE_LINES = ["```", "````", "~~~", "```py", "``` `", "~~~ `", "``", "```  ", "text", ""]


@given(
    st.sampled_from([("", ""), ("- a\n", "  "), ("1. a\n   - b\n", "     ")]),
    st.lists(st.tuples(st.sampled_from([0, 0, 3, 4]), st.sampled_from(FENCE_LINES)), max_size=8),
)
def test_fences_are_where_a_commonmark_parser_finds_them(container, lines):
    opening, margin = container
    body = "".join(f"{margin}{' ' * indent}{line}\n" for indent, line in lines)
    reply = f"{opening}{body}{margin}x <al>y</al>"
    tokens = MarkdownIt("commonmark").parse(reply)
    fenced = any(token.type == "fence" and "<al>" in token.content for token in tokens)
    sanitizer = Sanitizer(Markup(), [], structured=False)
    assert ("<al>" in sanitizer.terminal(reply, cut_short=False)) == fenced
    assert ("<al>" in deltas(sanitizer, reply)) == fenced
