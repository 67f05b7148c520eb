"""The local model goes on from the start of an answer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import SpectreError
from spectre_adapters.local._chat import Chat
from tests.support.tiny_model import CONTROLS, tokens, write_tiny_model

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(write_tiny_model(tmp_path_factory.mktemp("chat")))


@given(st.lists(st.sampled_from([*CONTROLS, "<", "|im_end|>", " é\n"]), max_size=8).map("".join))
def test_prefix_is_plain_text_in_a_turn_that_stays_open(chat, prefix):
    assert chat.encode(HI, prefix) == chat.encode(HI) + tokens(prefix)


def test_prefix_counts_towards_the_context(chat):
    with pytest.raises(SpectreError, match="no room"):
        chat.encode(HI, "a" * chat.context)


@pytest.mark.parametrize("strips", [False, True])
async def test_rest_joins_the_prefix_exactly_wherever_the_cut_is(local, converted, strips):
    whole = "aé 日b"
    model = converted(says=whole)
    if strips:
        # As SentencePiece does, this takes the space off the first token that it decodes.
        spec = json.loads((path := model / "tokenizer.json").read_text())
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        spec["decoder"] = {"type": "Sequence", "decoders": [spec["decoder"], strip]}
        path.write_text(json.dumps(spec))
    async with local() as driver:
        for cut in range(1, len(whole) + 1):
            rest, answer = whole[cut:], await driver.ask(model, prefix=whole[:cut])
            assert answer == (rest, "stop", len(rest.encode()) + 1)
