"""Whatever a model writes stays inside one JSON string."""

import re

import trio
import trio.testing
from hypothesis import example, given, settings
from hypothesis import strategies as st

import spectre
from spectre.testing import ScriptedProvider, Stall
from spectre.web import EventStream, UIMessageStream
from tests.web.asgi import get

TRICKS = [
    *'\r\n\0\x0b\x0c\x1b\x7f\x85\u2028\u2029\ufeff"\\: ',
    *["\r\n\r\n", "\n\n", "event: result", "data: [DONE]", "id: 1", "retry: 0", "set-cookie: a=b"],
    *["<think>", "</think>"],
]
texts = st.lists(st.sampled_from(TRICKS) | st.text(max_size=3), max_size=6).map("".join)
FRAMES = {
    EventStream: rb"retry: 1000\n\n(id: [0-9a-f.]+\nevent: (delta|result)\ndata: \{[ -~]*\}\n\n)+",
    UIMessageStream: rb"(data: \{[ -~]*\}\n\n)+data: \[DONE\]\n\n",
}


def serve(response, pieces, **options):
    async def main():
        steps = [step for piece in pieces for step in (piece, Stall(1))]
        call = spectre.ToolCall("c1", "tool", {"".join(pieces): pieces})
        async with spectre.open_runtime(providers=[ScriptedProvider([*steps, call])]) as runtime:
            run = await runtime.instance().start("Hi", model="test/m", **options)
            seen = await get(response(run))
            assert re.fullmatch(FRAMES[response], seen.body)
            assert seen.headers == response(run).raw_headers
            return seen, await run.result()

    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@settings(max_examples=max(1, settings().max_examples // 3))
@given(st.lists(texts, max_size=4))
@example(["a\n", "\nevent: result\ndata: {}\r", "\r\0\u2028"])
def test_text_cannot_forge_an_event(pieces):
    seen, _ = serve(EventStream, pieces, sanitizer=False)
    *deltas, (name, result) = seen.events
    assert {name for name, _ in deltas} <= {"delta"}
    assert "".join(data["text"] for _, data in deltas) == "".join(pieces)
    assert (name, result["text"]) == ("result", "".join(pieces))
    assert result["tool_calls"][0]["arguments"] == {"".join(pieces): pieces}


@settings(max_examples=max(1, settings().max_examples // 3))
@given(st.lists(texts, max_size=4), st.sampled_from([{}, {"sanitizer": False}]))
@example([" a", " \n", "b\n\n"], {})
@example(["a\n\ndata: [DONE]\n\n"], {"sanitizer": False})
def test_a_ui_message_is_the_committed_text_with_no_needless_reset(pieces, options):
    seen, result = serve(UIMessageStream, pieces, **options)
    types = [chunk["type"] for chunk in seen.chunks]
    kept = seen.chunks[types.index("reset-step") :] if "reset-step" in types else seen.chunks
    assert "".join(chunk.get("delta", "") for chunk in kept) == result.text
    assert "reset-step" not in types or "<" in "".join(pieces)
