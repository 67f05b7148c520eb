import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import Chunk, Job, SpectreError


def job(**fields):
    return Job(**{"task": "t", "model": "lab/m", "input": "Why?", **fields})


def test_stable_chunks_follow_the_instructions_and_the_rest_precede_the_input():
    context = [Chunk("b", "B", stable=True), {"id": "c", "text": "C"}, Chunk("a", "A", stable=True)]
    plan = job(instructions="Be brief.", context=context).plan()
    assert (plan.prefix, plan.input) == ("Be brief.\n\n[a]\nA\n\n[b]\nB", "[c]\nC\n\nWhy?")


def test_a_smaller_chunk_is_still_tried_after_one_that_does_not_fit():
    context = [
        Chunk("must", "x" * 20, required=True, priority=-5),
        Chunk("big", "x" * 100, priority=9),
        Chunk("good", "é" * 10, priority=2),
        Chunk("also", "x" * 20, priority=1),
    ]
    plan = job(context=context, max_context_bytes=60).plan()
    assert (plan.selected, plan.omitted) == (("good", "must"), ("also", "big"))
    assert (plan.context_bytes, plan.total_context_bytes) == (58, 195)


chunks = st.lists(
    st.builds(
        Chunk, st.text(min_size=1), st.text(), priority=st.integers(-2, 2), stable=st.booleans()
    ),
    unique_by=lambda chunk: chunk.id,
)


@given(chunks, st.integers(0, 80))
def test_a_plan_fits_holds_whole_chunks_and_ignores_their_order(context, room):
    plan = job(context=context, max_context_bytes=room).plan()
    assert plan == job(context=context[::-1], max_context_bytes=room).plan()
    assert plan.context_bytes <= room
    for chunk in context:
        if chunk.id not in plan.omitted:
            assert chunk.text in (plan.prefix if chunk.stable else plan.input)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"context": [Chunk("a", "x" * 9, required=True)], "max_context_bytes": 9},
            "15 bytes",
        ),
        ({"context": [Chunk("a", ""), Chunk("a", "")]}, 'two chunks are named "a"'),
        ({"context": [{"id": "a", "text": "", "priorty": 1}]}, 'did you mean "priority"'),
        ({"context": "some text"}, "a Chunk"),
        ({"cache_mode": "all"}, "one of default, prefix"),
        ({"reuse_for": -1}, "reuse_for"),
        ({"max_cost": "NaN"}, "US dollars"),
        ({"input": ""}, "input"),
    ],
)
def test_a_bad_job_names_its_fault(fields, words):
    with pytest.raises(SpectreError, match=words):
        job(**fields).plan()


def test_chunks_go_in_the_natural_order_of_their_ids():
    ids = ["a-2", "a-10", "a-010b", "a-" + "9" * 5000, "b", "b1"]
    chunks = [Chunk(id, "x") for id in ids[::-1]]
    assert list(job(context=chunks).plan().selected) == ids
    assert job(context=chunks, max_context_bytes=10).plan().selected == ("a-2",)
