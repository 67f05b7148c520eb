import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre._errors.error import SpectreError
from spectre._sanitize import Markup, Sanitizer
from spectre._sanitize.extensions import MAX_HELD


def extension(change=lambda text: text, **methods):
    defaults = {
        "sanitize": change,
        "init_stream": list,
        "sanitize_chunk": lambda state, text: change(text),
        "finish_stream": "".join,
    }
    return SimpleNamespace(**defaults | methods)


def sanitizer(*extensions, **options):
    return Sanitizer(Markup(), [("mine", each, options) for each in extensions], structured=False)


def deltas(policy, chunks):
    lane = policy.incremental()
    return "".join(map(lane.feed, chunks)) + lane.finish()


def crash(*args):
    raise ValueError(f"secret {args}")


async def asynchronous(text):
    return text


@pytest.mark.parametrize(("reply", "kept"), [("<al>###</al>a#b###c", "a#b"), ("a##", "a##")])
def test_the_manuals_extension_works_in_both_lanes(reply, kept):
    manual = (Path(__file__).parents[2] / "docs/sanitizer.md").read_text(encoding="utf-8")
    names = {}
    exec(manual.split("```python\n")[1].split("```")[0], names)
    policy = sanitizer(names["StopAt"](), marker="###")
    assert policy.terminal(reply, cut_short=False) == deltas(policy, reply) == kept


def test_extensions_run_in_order_after_the_core():
    policy = sanitizer(extension(lambda t: t.replace("a", "")), extension(lambda t: t[1:]))
    reply = "<al>x</al>abc"
    assert policy.terminal(reply, cut_short=False) == deltas(policy, [reply]) == "c"


FAULTS = [crash, str.upper, str.encode, lambda t: None, lambda t: t[::-1], lambda t: t + t[-1]]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_terminal_fault_fails_and_quotes_none_of_the_text(fault):
    with pytest.raises(SpectreError, match='"mine"') as failure:
        sanitizer(extension(fault)).terminal("secret", cut_short=False)
    assert failure.value.code == "sanitizer_failed"
    assert "secret" not in failure.value.message


def test_an_optional_extensions_fault_does_not_undo_a_required_one():
    required, broken = extension(lambda text: text[1:]), extension(crash, optional=True)
    for order in (required, broken), (broken, required):
        assert sanitizer(*order).terminal("ab", cut_short=False) == "b"


@pytest.mark.parametrize("fault", FAULTS)
def test_an_optional_extensions_fault_leaves_the_cores_text_and_logs_none_of_it(fault, caplog):
    policy = sanitizer(extension(fault, optional=True))
    assert policy.terminal("<al>x</al>secret", cut_short=False) == "secret"
    assert [record.name for record in caplog.records] == ["spectre"]
    assert '"mine"' in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    "faulty",
    [
        *map(extension, FAULTS),
        extension(init_stream=crash),
        extension(finish_stream=crash),
        extension(finish_stream=lambda state: "t"),
    ],
)
def test_an_incremental_fault_fails_the_attempt(faulty):
    with pytest.raises(SpectreError, match='"mine"') as failure:
        deltas(sanitizer(faulty), ["secret"])
    assert failure.value.code == "sanitizer_failed"
    assert "secret" not in failure.value.message


@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=6), st.text("abc", max_size=3))))
def test_exactly_the_subsequences_of_the_input_so_far_are_allowed(steps):
    outputs = (output for _, output in steps)
    lane = sanitizer(extension(lambda text: next(outputs))).incremental()
    fed = released = ""
    for text, output in steps:
        fed, released = fed + text, released + output
        remaining = iter(fed)
        if not all(character in remaining for character in released):
            with pytest.raises(SpectreError, match="only suppress"):
                lane.feed(text)
            return
        assert lane.feed(text) == output


def test_text_can_be_held_after_a_long_suppression_in_bounded_memory():
    def hold(state, text):
        state[:] = [("".join(state) + text)[-MAX_HELD:]]
        return ""

    lane = sanitizer(extension(sanitize_chunk=hold)).incremental()
    tracemalloc.start()
    try:
        for number in range(500):
            lane.feed(f"{number:08}" * 1000)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * MAX_HELD
    assert len(lane.finish()) == MAX_HELD


@pytest.mark.parametrize("missing", ["init_stream", "sanitize_chunk", "finish_stream"])
def test_an_extension_without_the_incremental_calls_releases_nothing(missing):
    policy = sanitizer(extension(lambda text: text[1:], **{missing: None}))
    assert not policy.streamable
    assert deltas(policy, ["ab"]) == ""
    assert policy.terminal("ab", cut_short=False) == "b"


@pytest.mark.parametrize(
    ("misfit", "options"),
    [
        (object(), {}),
        (extension(sanitize="text"), {}),
        (extension(sanitize=asynchronous), {}),
        (extension(sanitize_chunk=lambda text: text), {}),
        (extension(), {"unknown": 1}),
    ],
)
def test_an_extension_of_the_wrong_shape_is_refused_at_once(misfit, options):
    with pytest.raises(SpectreError, match='"mine"') as refusal:
        sanitizer(misfit, **options)
    assert refusal.value.code == "invalid_sanitizer"


def test_with_no_markup_the_extensions_still_run():
    policy = Sanitizer(
        None, [("mine", extension(lambda t: t.replace("a", "")), {})], structured=False
    )
    reply = " <think>a</think> "
    assert policy.terminal(reply, cut_short=False) == deltas(policy, reply) == " <think></think> "
    assert policy.reasoning(reply, cut_short=False) == ""


def test_extensions_see_the_text_and_not_the_reasoning():
    policy, pieces = sanitizer(extension(lambda text: text.replace("a", ""))), []
    reply = "<think>ab</think>ac"
    assert policy.incremental(pieces.append).feed(reply) == "c"
    assert pieces == [policy.reasoning(reply, cut_short=False)] == ["ab"]
