import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import Message
from spectre.adapter import Bounds, Endpoint, ProviderCompleted, ProviderFailed, Request
from spectre_adapters.sglang import SGLangAdapter
from tests.adapters.sglang.stand_in import TIERS, answer, chunk

ADAPTER = SGLangAdapter(Endpoint(name="gpu", base_url="http://127.0.0.1"))
DESCRIPTOR = ADAPTER.compile(Request(model="m", messages=(Message("user", "Hi"),)))

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*TIERS]), inner),
    max_leaves=4,
)
odd_frames = st.one_of(
    values.map(lambda value: chunk(sglext={"cached_tokens_details": value})),
    values.map(lambda value: chunk(sglext=value)),
    values.map(chunk),
    st.binary(max_size=12).map(lambda data: b"data: %b\n\n" % data),
)


def decode(body, size=100_000, batch=1024):
    decoder, events = ADAPTER.decoder(DESCRIPTOR, Bounds(max_events_per_item=batch)), []
    for start in [*range(0, len(body), size), None]:
        some = decoder.finish() if start is None else decoder.feed(body[start : start + size])
        while some:
            assert len(some) <= batch
            events += some
            some = decoder.more()
    return events


def comparable(events):
    return [event.error.code if isinstance(event, ProviderFailed) else event for event in events]


@given(odd_frames, st.integers(0, 6), st.integers(1, 300), st.integers(1, 3))
def test_any_frame_gives_one_typed_ending_however_the_bytes_are_cut(frame, place, size, batch):
    frames = answer(tiers=TIERS)
    frames.insert(place, frame)
    events = decode(body := b"".join(frames))
    endings = [event for event in events if isinstance(event, ProviderCompleted | ProviderFailed)]
    assert endings == events[-1:] != []
    if isinstance(events[-1], ProviderFailed):
        assert events[-1].error.code == "provider_protocol_error"
    assert comparable(decode(body, size, batch)) == comparable(events)


@pytest.mark.parametrize("tiers", [{"device": -1}, {"host": "8"}, {"storage": 2**70}, [], 7])
def test_a_malformed_cache_report_is_left_out_of_a_whole_answer(tiers):
    completed = decode(b"".join(answer(tiers=tiers)))[-1]
    assert (completed.finish, completed.details) == ("stop", None)


@pytest.mark.parametrize("finish", ["stop", "abort"])
def test_no_prefix_completes_before_the_model_has_finished(finish):
    frames = answer(finish=finish, tiers=TIERS)
    body = b"".join(frames)
    unfinished = len(b"".join(frames[:4]).rstrip()) if finish == "stop" else len(body) + 1
    for end in range(unfinished):
        assert not any(isinstance(event, ProviderCompleted) for event in decode(body[:end]))
