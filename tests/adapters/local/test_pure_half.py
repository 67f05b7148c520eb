import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import Finish, Image, Message, Model, Reasoning, SpectreError, ToolCall, ToolResult
from spectre.adapter import Bounds, ProviderDelta, Request
from spectre_adapters.local._decoder import Began, Ended, LocalDecoder
from spectre_adapters.local._reply import Detokenizer, StopStrings
from spectre_adapters.local._request import compile_request


def test_missing_extra_names_the_cure(local, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(SpectreError, match=r'ctranslate2.*pip install "\.\[local\]"') as caught:
        local()
    assert caught.value.code == "missing_extra"


@pytest.mark.parametrize(
    "wire",
    [{"thread": 2}, {"threads": 0}, {"threads": True}, {"cache": ""}, {"repetition_penalty": "1"}],
)
def test_bad_wire_setting_is_refused_by_name(local, wire):
    with pytest.raises(SpectreError, match=f'setting "{next(iter(wire))}"') as caught:
        local(**wire)
    assert caught.value.code == "invalid_provider"


@pytest.mark.parametrize(("asked", "sent", "default_cap"), [(None, 700, 700), (5, 5, None)])
def test_declared_maximum_is_the_default_cap(asked, sent, default_cap):
    request = Request(model="m", messages=(Message("user", "Hi"),), max_output_tokens=asked)
    descriptor = compile_request(request, Model("m", max_output_tokens=700))
    assert (descriptor.body["max_output_tokens"], descriptor.default_cap) == (sent, default_cap)


def test_only_text_is_taken(local):
    messages = (
        Message("user", ["a", Image(url="https://example.com/a.png"), "b"]),
        Message("assistant", [Reasoning(text="hm"), "c", ToolCall("1", "f")]),
        Message("tool", ToolResult("1", "d")),
    )
    request = Request(model="m", messages=messages, system="s", temperature=-1, top_p=2)
    descriptor = local().adapter.compile(request)
    assert {decision.field: decision.disposition for decision in descriptor.decisions} == {
        "messages[0].content[1]": "rejected",
        "messages[1].content[0]": "dropped",
        "messages[1].content[2]": "rejected",
        "messages[2].content[0]": "rejected",
        "temperature": "rejected",
        "top_p": "rejected",
    }
    assert json.loads(json.dumps(descriptor.body))["messages"][:3] == [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "c"},
    ]


@given(st.lists(st.text(min_size=1)), st.integers(1, 9), st.integers(1, 5))
def test_decoder_keeps_to_its_bounds(texts, delta_bytes, batch_size):
    decoder = LocalDecoder(Bounds(max_delta_bytes=delta_bytes, max_events_per_item=batch_size))
    events = []
    batch = decoder.feed([Began(1), *(text.encode() for text in texts), Ended(1, 2, Finish.STOP)])
    while batch:
        assert len(batch) <= batch_size
        events += batch
        batch = decoder.more()
    deltas = [event.text for event in events if isinstance(event, ProviderDelta)]
    deltas = [delta.encode() if isinstance(delta, str) else delta for delta in deltas]
    assert all(len(delta) <= delta_bytes for delta in deltas)
    assert b"".join(deltas).decode() == "".join(texts)
    assert len(events) == len(deltas) + 4


def test_decoder_refuses_an_item_over_the_byte_bound():
    with pytest.raises(SpectreError) as caught:
        LocalDecoder(Bounds(max_transport_chunk_bytes=3)).feed([b"ab", b"cd"])
    assert caught.value.code == "provider_stream_overflow"


@given(st.text(" aé日🙂\ufffd"), st.lists(st.integers(0, 5)))
def test_detokenized_text_is_whole_however_tokens_cut_it(text, sizes):
    data, pieces = text.encode(), []
    for size in [*sizes, len(data)]:
        pieces, data = [*pieces, data[:size]], data[size:]

    def decode(ids):  # As SentencePiece does, this strips the first space.
        return b"".join(pieces[i] for i in ids).decode(errors="replace").removeprefix(" ")

    detokenizer = Detokenizer(decode)
    given_out = "".join(map(detokenizer.add, range(len(pieces))))
    assert given_out + detokenizer.rest(cut=False) == text.removeprefix(" ")


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_stop_strings_cut_where_a_reader_of_single_characters_would(chunks, stops):
    expected = ""
    for character in "".join(chunks):
        expected += character
        if ended := [stop for stop in stops if expected.endswith(stop)]:
            expected = expected.removesuffix(max(ended, key=len))
            break
    cutter = StopStrings(stops)
    assert "".join(map(cutter.add, chunks)) + cutter.held == expected
