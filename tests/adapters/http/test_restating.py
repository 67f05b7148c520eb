"""What a dialect may ask and restate about tool calls, through public names alone."""

from spectre import ToolCall
from spectre.adapter import Bounds, Descriptor
from spectre_adapters.http import Frame, FrameDecoder


class Ending(FrameDecoder):
    frame_type = Frame

    def read(self, frame, reply):
        reply.end()


def new():
    decoder = Ending(Descriptor(body={}), Bounds())
    return decoder.reply, lambda: decoder.feed(b"data: {}\n\n")[-1].tool_calls


def test_has_arguments_tells_no_call_from_one_that_awaits_them():
    reply, _ = new()
    answers = [reply.has_arguments()]
    for arguments in None, " ", "{":
        reply.tool_call(id="a", name="clock", arguments=arguments)
        answers.append(reply.has_arguments())
    assert answers == [None, False, False, True]
    assert reply.has_arguments(id="b", name="clock") is None


def test_a_final_list_replaces_streamed_calls_and_adds_to_them():
    reply, calls = new()
    reply.tool_call(id="a", name="clock", arguments='{"zone": ')
    reply.restate_calls([("a", "clock", '{"zone": 1}', None), ("b", "weather", "{}", "proof")])
    assert calls() == (
        ToolCall("a", "clock", {"zone": 1}),
        ToolCall("b", "weather", signature="proof"),
    )


def test_a_call_that_is_restated_as_a_copy_counts_once():
    reply, calls = new()
    for position, arguments in enumerate(["{}", '{"zone": 1}']):
        index = reply.begin_call(position)
        reply.restate_call(index, id="a", name="clock", arguments=arguments)
    reply.restate_call(index, is_copy=True)
    assert calls() == (ToolCall("a", "clock", {"zone": 1}),)
