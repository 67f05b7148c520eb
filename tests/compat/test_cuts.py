"""The provider's own finish comes back as it does from OpenAI. A cut at Spectre's cap raises."""

import openai
import pydantic
import pytest

import spectre
from tests.cli.test_ask import serving
from tests.compat.conftest import ASK, done, on_every_face, read, text_of
from tests.compat.test_endings import KEY, both_ways, lab
from tests.support.chat import END, frame

either_finish = pytest.mark.parametrize("finish", ["length", "content_filter"])


class City(pydantic.BaseModel):
    name: str


def cut(finish, text="Half"):
    async def handler(_request, reply):
        await reply.send(frame(text) + frame(finish=finish, usage=(5, 2)) + END)

    return handler


@either_finish
@pytest.mark.parametrize("text", ["Half", ""])
@on_every_face
async def test_providers_finish_is_given_whole_streamed_and_repeated(opened, finish, text):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    with serving(cut(finish, text)) as server:
        async with opened(lab(server)) as bridge:
            streams = [await read(await bridge.create(**streamed, **KEY)) for _ in range(2)]
            replies = [await bridge.create(**KEY), await bridge.create()]
            assert await bridge.states() == ["failed", "failed"]
    for *chunks, last in streams:
        assert (text_of(chunks), chunks[-1].choices[0].finish_reason) == (text, finish)
        assert last.usage.total_tokens == 7
    for reply in replies:
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (text, finish)
        assert (reply.model, reply.usage.total_tokens) == ("test/m", 7)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        ("length", openai.LengthFinishReasonError),
        ("content_filter", openai.ContentFilterFinishReasonError),
    ],
)
@on_every_face
async def test_parse_raises_the_sdks_own_error_for_a_cut(opened, finish, kind):
    with serving(cut(finish, '{"name": "Os')) as server:
        async with opened(lab(server)) as bridge:
            with pytest.raises(kind):
                await done(bridge.client().chat.completions.parse(**ASK, response_format=City))


@both_ways
@on_every_face
async def test_cut_at_spectres_cap_raises(opened, stream):
    with serving(cut("length")) as server:
        async with opened(lab(server)) as bridge:
            client = bridge.client(budget=spectre.Budget(total_tokens=500))
            with pytest.raises(openai.APIError) as raised:
                await bridge.whole(client, stream=stream)
    assert (raised.value.code, raised.value.param) == ("incomplete_output", "max_output_tokens")
    assert type(raised.value) is (openai.APIError if stream else openai.UnprocessableEntityError)


@both_ways
@on_every_face
async def test_cut_text_that_no_guard_could_judge_raises(opened, stream):
    with serving(cut("length", '{"name": "Os')) as server:
        async with opened(lab(server), guards={"polite": lambda _result: True}) as bridge:
            client, form = bridge.client(guard="polite"), {"type": "json_object"}
            with pytest.raises(openai.APIError, match="incomplete_output"):
                await bridge.whole(client, stream=stream, response_format=form)
