import codecs
import gc
import itertools
import json
import re

import attrs
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from spectre._sanitize import Markup, Sanitizer
from spectre._sanitize.formats import FORMATS
from spectre._sanitize.grammar import LOOKAHEAD, MAX_TAG, Grammar, Trailer, compile_grammar

# Stands for a letter that occurs nowhere else in the reply, and so gives away its position.
MARK = "\0"
TAGS = ["<think>", "</think>", "</think >", "<AL x='1'>", "</al>", "<al/>", "<reply>", "</reply>"]
TAGS += ["\n<think>", "\n<think>\n</think>"]
SCRAPS = ["<", "</", "<thi", "nk>", "think>", "<al ", "al>", ">", "/", "<!", "--", "<!--", "-->"]
LINES = ["\n", "\n\n", "\r\n", " ", "   ", "\t", "ACT:", "\nACT:", "AC", "T:", "é😀"]
QUOTES = ["`", "``", "```", "\n```\n", "\n~~~", "\\", "\n- ", "\n  ```\n  ", "1. "]
LONG = [" " * 250, " " * (LOOKAHEAD + 1), "<" * (LOOKAHEAD - 1), "x" * 250]


def spelled(markers, words=""):
    return [marker.replace("*", words) for marker in markers]


def markers_of(family):
    return list(dict.fromkeys(family.openers + family.closers + family.wrappers))


ALL_MARKERS = [marker for family in FORMATS.values() for marker in markers_of(family)]
# Attributes may hold the markers that do not begin with "<", even across the limit of their length.
BRACKETS = ["[THINK]", "[/THINK]", "[", "[TH", "INK]", "◁", "◁think▷", "◁/think▷", "think▷"]
BRACKETS += ["<al ", "<al " + "x" * (MAX_TAG - 7), "</al>", ">"]
EVERYTHING = TAGS + SCRAPS + LINES + QUOTES + LONG
CLOSE_ALL = "</think></al>-->" + "".join(family.closers[0] for family in FORMATS.values())


@st.composite
def model_markup(draw):
    """One family's markers, and the two halves of one of them."""
    family = draw(st.sampled_from([FORMATS["Harmony"], *FORMATS.values()]))
    markers = spelled(markers_of(family), draw(st.sampled_from(["", " json"])))
    divided = draw(st.sampled_from(markers))
    at = draw(st.integers(1, len(divided) - 1))
    some = draw(st.lists(st.sampled_from(markers), max_size=2))
    return [markers[0], family.closers[0], *some, divided[:at], divided[at:]]


def marked(pieces):
    letters = map(chr, itertools.count(0x4E00))
    return "".join(next(letters) if piece == MARK else piece for piece in pieces)


def marks(text):
    return set(re.findall("[\u4e00-\u9fff]", text))


other_markup = st.just([]) | st.just(BRACKETS) | model_markup()


@st.composite
def replies(draw, pieces, also=other_markup):
    # Each reply draws on a few pieces only, so that rare combinations do come up.
    few = draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=12)) + draw(also)
    return marked(draw(st.lists(st.sampled_from([MARK, *few]), min_size=4, max_size=40)))


markups = st.builds(
    Markup,
    comments=st.booleans(),
    control_prefixes=st.sampled_from([(), ("ACT:",), ("ACT:", "<<", "A")]),
    starts_hidden=st.sampled_from([False, False, False, True]),
)
DEFAULT = Markup(_reasoning_only=True)
under_both_rules = pytest.mark.parametrize(
    "rules", [st.just(DEFAULT), markups], ids=["default", "markup"]
)


def sanitizers(rules):
    structured = st.sampled_from([False, False, False, True])
    return st.builds(Sanitizer, rules, st.just([]), structured=structured)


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


def both_streams(sanitizer, chunks):
    thoughts = []
    lane = sanitizer.incremental(thoughts.append)
    text = "".join(map(lane.feed, chunks)) + lane.finish()
    assert all(thoughts)
    return text, "".join(thoughts)


def held_characters(value):
    if isinstance(value, str):
        return len(value)
    if callable(value) or isinstance(value, Grammar | Trailer):
        return 0
    return sum(map(held_characters, gc.get_referents(value)))


@under_both_rules
@given(st.data(), replies(EVERYTHING), chunk_sizes, st.booleans())
def test_deltas_hold_no_source_position_that_the_result_lacks(rules, data, reply, sizes, cut_short):
    sanitizer = data.draw(sanitizers(rules))
    released = deltas(sanitizer, divide(reply, sizes))
    result = sanitizer.terminal(reply, cut_short=cut_short)
    assert marks(released) <= marks(result)
    # Between the marks, too, the deltas are the start of the Result, less excess indentation.
    assert "".join(result.split()).startswith("".join(released.split()))
    remaining = iter(result)
    assert all(character in remaining for character in released.strip())


@under_both_rules
@given(st.data(), replies(TAGS + SCRAPS + LINES + QUOTES), chunk_sizes)
def test_the_lanes_agree_on_a_reply_that_ends_outside_a_block(rules, data, reply, sizes):
    sanitizer = data.draw(sanitizers(rules))
    reply += CLOSE_ALL + "."
    assert deltas(sanitizer, divide(reply, sizes)) == sanitizer.terminal(reply, cut_short=False)


@under_both_rules
@given(st.data(), replies(EVERYTHING), chunk_sizes)
def test_deltas_do_not_depend_on_chunking(rules, data, reply, sizes):
    sanitizer = data.draw(sanitizers(rules))
    text, reasoning = both_streams(sanitizer, divide(reply, sizes))
    assert (text, reasoning) == both_streams(sanitizer, [reply])
    assert text == deltas(sanitizer, reply)


@under_both_rules
@given(st.data(), replies(EVERYTHING), chunk_sizes, st.booleans())
def test_streamed_reasoning_is_in_the_results_reasoning_and_never_in_its_text(
    rules, data, reply, sizes, cut_short
):
    sanitizer = data.draw(sanitizers(rules))
    _, released = both_streams(sanitizer, divide(reply, sizes))
    reasoning = sanitizer.reasoning(reply, cut_short=cut_short)
    remaining = iter("".join(reasoning.split()))
    assert all(character in remaining for character in "".join(released.split()))
    assert not marks(reasoning) & marks(sanitizer.terminal(reply, cut_short=cut_short))


THINK_BLOCKS = [("<think>", "</think>"), ("<THINKING a>", "</thinking>")] + [
    pair
    for family in FORMATS.values()
    for pair in itertools.product(spelled(family.openers), spelled(family.closers))
]
PRIVATE = st.sampled_from(["", "<intent>private</intent>", "<al>private</al>", "<!--private-->"])


@given(st.lists(st.tuples(st.sampled_from(THINK_BLOCKS), PRIVATE, PRIVATE)), chunk_sizes)
def test_both_lanes_offer_what_think_blocks_held_and_nothing_private(blocks, sizes):
    sanitizer = Sanitizer(Markup(comments=True), [], structured=False)
    reply = "".join(
        f"{outside}{opener}\n{number}{inside}?\n{closer}{number}."
        for number, ((opener, closer), outside, inside) in enumerate(blocks)
    )
    text = "".join(f"{number}." for number in range(len(blocks)))
    reasoning = "\n\n".join(f"{number}?" for number in range(len(blocks)))
    assert both_streams(sanitizer, divide(reply, sizes)) == (text, reasoning)
    assert sanitizer.terminal(reply, cut_short=False) == text
    assert sanitizer.reasoning(reply, cut_short=False) == reasoning


def test_no_marker_holds_another_or_is_too_long():
    tag = compile_grammar(Markup(), False).tag
    for marker in spelled(ALL_MARKERS) + spelled(ALL_MARKERS, "x" * 32):
        assert len(marker) <= MAX_TAG
        assert tag.fullmatch(marker)
        assert not tag.search(marker[1:])
        assert not tag.search(marker[:-1])


@under_both_rules
@given(
    st.data(),
    replies(EVERYTHING) | st.just("```json\n{}```"),
    st.sampled_from([*EVERYTHING, *BRACKETS, *spelled(ALL_MARKERS), "<|channel|>final"]),
    st.sampled_from([97, 10**5]),
)
def test_lookahead_is_bounded(rules, data, opening, piece, size):
    sanitizer = data.draw(sanitizers(rules))
    lane = sanitizer.incremental()
    for chunk in divide(opening + piece * (8 * LOOKAHEAD // len(piece)), [size]):
        lane.feed(chunk)
        assert held_characters(lane) <= 5 * LOOKAHEAD


@given(replies(EVERYTHING), st.sampled_from([*EVERYTHING, *BRACKETS]), st.sampled_from([97, 10**5]))
def test_reasoning_that_opens_a_reply_is_not_accumulated(opening, piece, size):
    lane = Sanitizer(Markup(), [], structured=False).incremental(lambda text: None)
    for chunk in divide(f"<thinking>{opening}{piece * (8 * LOOKAHEAD // len(piece))}", [size]):
        lane.feed(chunk)
        assert held_characters(lane) <= 5 * LOOKAHEAD


JSON_SCRAPS = ['"', "{", "}", "[", "]", " ", " " * 7, "\n", "<|end|>", "<|return|>", "<|", "end|>"]


@given(replies(JSON_SCRAPS), chunk_sizes)
def test_structured_output_loses_only_the_wrappers_at_its_end(rest, sizes):
    sanitizer = Sanitizer(Markup(), [], structured=True)
    reply = "{" + rest
    result = sanitizer.terminal(reply, cut_short=False)
    assert deltas(sanitizer, divide(reply, sizes)) == result
    assert reply.startswith(result)
    assert compile_grammar(Markup(), True).tag.sub("", reply[len(result) :]).strip() == ""
    assert sanitizer.terminal(reply + "}", cut_short=False) == reply + "}"


FENCE_SCRAPS = ["`", "``", "```", "`" * 15, "json", "js", "JSON", "\r\n", " " * 60, "<think>"]


@given(st.sampled_from(["", "```", "```json\n"]), replies(JSON_SCRAPS + FENCE_SCRAPS), chunk_sizes)
def test_the_lanes_agree_on_the_fence_around_structured_output(opening, rest, sizes):
    sanitizer = Sanitizer(Markup(), [], structured=True)
    for reply in opening + rest, f"{opening}{rest}```":
        result = sanitizer.terminal(reply, cut_short=False)
        assert deltas(sanitizer, divide(reply, sizes)) == deltas(sanitizer, reply) == result


@given(
    st.sampled_from(["", " \n", "<think>```</think>\n"]),
    st.sampled_from(["```\n", "```json\n", "```` JSON \r\n"]),
    st.recursive(st.integers() | st.text("`<|end>\n {"), st.lists, max_leaves=4).map(json.dumps),
    st.sampled_from(["", "```", "\n```", "\n````\n\n", "\n```\n<|return|>"]),
    chunk_sizes,
)
def test_fenced_json_comes_out_bare_and_whole(before, opener, value, closer, sizes):
    sanitizer = Sanitizer(Markup(), [], structured=True)
    reply = before + opener + value + closer
    assert sanitizer.terminal(reply, cut_short=False) == value
    assert deltas(sanitizer, divide(reply, sizes)) == value


LOOKALIKES = ["<thead>", "<alert>", "</thinker>", "<replying a>", "a < b", "<!-- c -->", "<", "<th"]
LOOKALIKES += ["[think](a)", "[THINKING]", "a[0]", "[", "◁", "<|channel|>", "<|end", "<|", "a |> b"]
# Hypothesis draws on the source's own strings, and no tag is whole without one of these.
free_text = st.text().map(lambda text: re.sub(r"[>\]▷]", "", text))
lookalikes = replies(LOOKALIKES + LINES + QUOTES, also=st.just([]))


@given(free_text | lookalikes, chunk_sizes, st.booleans(), st.booleans())
def test_text_without_markup_is_only_trimmed(reply, sizes, cut_short, structured):
    assume(not (structured and reply.lstrip().startswith("```")))
    sanitizer = Sanitizer(Markup(), [], structured=structured)
    assert sanitizer.terminal(reply, cut_short=cut_short) == reply.strip()
    assert deltas(sanitizer, divide(reply, sizes)) == reply.strip()


# A tag that opens no line, a lone closer and the tags that only a Markup removes are not reasoning.
NOT_REASONING = [" a <think>", "x<thinking>", "</think>", "\n</think>", "[/THINK]", "</seed:think>"]
NOT_REASONING += ["\n    <think>", "<intent>", "</intent>", "<al>", "<reply>", "\n<think/>"]
unreasoned = replies(NOT_REASONING + LOOKALIKES + LINES + QUOTES + LONG, also=st.just([]))


@given(free_text | unreasoned, chunk_sizes, st.booleans())
def test_by_default_text_without_reasoning_comes_out_byte_for_byte(reply, sizes, cut_short):
    sanitizer = Sanitizer(DEFAULT, [], structured=False)
    assert sanitizer.terminal(reply, cut_short=cut_short) == reply
    assert sanitizer.reasoning(reply, cut_short=cut_short) == ""
    assert both_streams(sanitizer, divide(reply, sizes)) == (reply, "")


@given(replies(EVERYTHING), chunk_sizes, st.booleans())
def test_by_default_nothing_is_lost_and_the_deltas_begin_the_result(reply, sizes, cut_short):
    sanitizer = Sanitizer(DEFAULT, [], structured=False)
    text = sanitizer.terminal(reply, cut_short=cut_short)
    assert text.startswith(deltas(sanitizer, divide(reply, sizes)))
    # A tag's attributes go with it.
    untagged = compile_grammar(Markup(), False).tag.sub("", reply)
    assert marks(untagged) <= marks(text + sanitizer.reasoning(reply, cut_short=cut_short))


@given(markups, replies(TAGS + SCRAPS + LINES + LONG), chunk_sizes)
def test_removal_never_splices_a_tag(markup, reply, sizes):
    sanitizer = Sanitizer(markup, [], structured=False)
    for text in sanitizer.terminal(reply, cut_short=True), deltas(sanitizer, divide(reply, sizes)):
        tags = re.finditer(r"</?(think|al|reply)(\s[^<>]*|/)?>", text, re.IGNORECASE)
        assert [tag[0] for tag in tags if len(tag[0]) <= 256] == []
        assert not (markup.comments and "<!--" in text)
        assert [m for m in spelled(ALL_MARKERS) + spelled(ALL_MARKERS, " json") if m in text] == []


@given(markups, st.sampled_from(THINK_BLOCKS), replies(EVERYTHING))
def test_nothing_inside_a_block_affects_the_text_around_it(markup, block, inside):
    opener, closer = block
    # Without one of their characters, the block's closers cannot occur inside it.
    inside = inside.replace("|" if "|" in closer else closer[-2], "")
    sanitizer = Sanitizer(attrs.evolve(markup, starts_hidden=False), [], structured=False)
    reply = f"a{opener}{inside}{closer}b<al>c</al>"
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
