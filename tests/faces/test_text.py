"""What a caller reads of an answer, on every face, with no option set."""

import pytest

import spectre
from spectre.testing import ScriptedProvider

CALL = spectre.ToolCall("1", "weather", {})
UNCLOSED = "Add this line:\n<thinking> and then ask."
ADDRESS = "Write to ada@example.com."


def weather() -> str:
    """The weather now."""
    return "Rain."


@pytest.mark.parametrize(
    ("replies", "read"),
    [
        ([["  a ", "<intent>b</intent>\n"]], "  a <intent>b</intent>\n"),
        ([UNCLOSED], UNCLOSED),
        ([["Checking.", CALL], "Rain."], "Checking.\n\nRain."),
        ([["Checking.\n", CALL], ["\n", "  Rain."]], "Checking.\n\n  Rain."),
        ([["Checking.\n\n", CALL], "Rain."], "Checking.\n\nRain."),
        ([["Checking.", CALL], ["\n", CALL], [CALL], "Rain."], "Checking.\n\nRain."),
        ([["Checking.", CALL], ""], "Checking."),
        ([[CALL], " Rain."], " Rain."),
        ([[UNCLOSED, CALL], UNCLOSED], f"{UNCLOSED}\n\n{UNCLOSED}"),
    ],
)
def test_text_is_every_step_whole_with_a_blank_line_between(face, replies, read):
    @face.run
    async def _():
        async with face.open(ScriptedProvider(*replies), tools=[weather]) as runtime:
            stream = await face(runtime.instance().stream("Hi", model="test/m", tools=[weather]))
            pieces = await face.all(stream.text())
            assert all(pieces)
            assert "".join(pieces) == read
            assert read.endswith((await face(stream.result())).text)


def test_a_step_of_only_white_space_is_not_sent_back_as_text(face):
    @face.run
    async def _():
        provider = ScriptedProvider(["\n\n", CALL], "Rain.")
        async with face.open(provider, tools=[weather]) as runtime:
            await face(runtime.instance().generate("Hi", model="test/m", tools=[weather]))
        assert provider.requests[1].messages[1].content == (CALL,)


class Broken:
    def sanitize(self, text):
        raise ConnectionError(text)


class Masking:
    def sanitize(self, text):
        return text.replace("ada@example.com", "[email]")

    def init_stream(self):
        return None

    def sanitize_chunk(self, state, text):
        return self.sanitize(text)

    def finish_stream(self, state):
        return ""


@pytest.mark.parametrize("options", [{}, {"sanitizer": False}], ids=["default", "off"])
@pytest.mark.parametrize("extension", [Broken(), Masking()], ids=["raises", "rewrites"])
@pytest.mark.parametrize("reply", [[ADDRESS], [ADDRESS, CALL]], ids=["answer", "step"])
def test_a_failed_extension_fails_the_run_and_shows_none_of_the_text(
    face, reply, extension, options, tmp_path
):
    @face.run
    async def _():
        provider = ScriptedProvider(reply)
        terms = {"store": tmp_path / "runs.db", "tools": [weather]}
        async with face.open(provider, extensions={"redact": extension}, **terms) as runtime:
            call = {"model": "test/m", "tools": [weather], "extensions": "redact", **options}
            run = await face(runtime.instance("bo").start("Who?", run_id="r", **call))
            with pytest.raises(spectre.SpectreError) as caught:
                await face(run.result())
        error = caught.value
        assert (error.code, error.partial_text, error.messages) == ("sanitizer_failed", "", ())
        assert error.usage.output_tokens > 0
        assert "ada@" not in str(error)
        assert len(provider.requests) == 1
        async with face.open(provider, **terms) as runtime:
            events = await face.all(runtime.instance("bo").run("r").follow())
        assert {event.kind for event in events} <= {"inference_completed", "failed"}
        assert events[-1].partial_text == ""
