"""What `UIChat` makes of requests that the SDK would not send, and of refusals."""

import json

import pytest
import trio

import spectre
from spectre.testing import ScriptedProvider, Stall
from spectre.web import UIChat, UIMessageStream
from tests.support.fake import MODEL, open_lab
from tests.support.talk import Talker
from tests.web.asgi import get
from tests.web.test_conversations import REFUND, TURN, talking, until
from tests.web.test_responses import on_both_loops

TEXT = {"type": "text", "text": "Hi"}


def asking(*parts, id="m", chat="chat", **more):
    message = {"id": id, "role": "user", "parts": list(parts)}
    return {"id": chat, "trigger": "submit-message", "messages": [message], **more}


def deciding(*parts, run_id="m", step=1, chat="chat"):
    metadata = {"run_id": run_id, "waiting_step": step}
    message = {"id": "answer", "role": "assistant", "metadata": metadata, "parts": list(parts)}
    return {"id": chat, "trigger": "submit-message", "messages": [message], "messageId": "answer"}


def approval(**fields):
    return {"toolCallId": "c2", "state": "approval-responded", "approval": fields}


def file(url, **more):
    return {"type": "file", "url": url, **more}


async def send(user, body, **options):
    return await get(await UIChat(user).send(body, **TURN | options))


def refusal(seen):
    assert (b"content-type", b"application/json") in seen.headers
    error = json.loads(seen.body)["error"]
    return seen.status, error["code"], error["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ([], "body must be a JSON object"),
        ({}, "id must be"),
        (asking(TEXT, chat="a\0"), "id must be"),
        (asking(TEXT) | {"messages": []}, "messages must be"),
        (asking(TEXT) | {"messages": ["Hi"]}, "the last message must be"),
        (asking(TEXT) | {"messages": [{"role": "system", "parts": [TEXT]}]}, "last message must"),
        (asking(TEXT, trigger=["x"]), "trigger must be"),
        (asking(TEXT, messageId=1), "messageId must be"),
        (asking(TEXT, requestId=1), "requestId must be"),
        (asking(TEXT, requestId="\ud800"), "requestId must be"),
        (asking(TEXT, id=None), "message's id must be"),
        (asking(TEXT, id="m~0123456789abcdef"), "message's id must be"),
        (asking(TEXT, id="m" * 300), "at most 256"),
        (asking(), "is empty"),
        (asking({"type": "text", "text": " \n"}), "is empty"),
        (asking(trigger="regenerate-message"), "is empty"),
        (asking({"type": "text", "text": 1}), "text or a file"),
        (asking({"type": "tool-refund", "output": "Paid"}), "text or a file"),
        (asking(file("https://files.example/a.png")), "data: URL"),
        (asking(file("data:image/png;base64,é")), "not valid base64"),
        (asking(file("data:image/png;base64,\ud800")), "not valid base64"),
        (asking(file("data:image/png;base64,YW%2Bj")), "not valid base64"),
        (asking(file("data:image/png;base64,YW!Jj")), "not valid base64"),
        (asking(file("data:image/png;base64,")), "file is empty"),
        (asking(file("data:application/pdf;base64,YQ==", filename=1)), "filename must be"),
        (deciding(step=None), "waits for nothing"),
        (deciding(run_id=[]), "run_id must be"),
        (deciding(approval(approved="yes")), "approval must be"),
        (deciding(approval(approved=False, reason=1)), "approval must be"),
    ],
)
async def test_a_bad_request_is_told_what_is_wrong_and_begins_nothing(body, words):
    async with talking() as (user, _):
        status, code, message = refusal(await send(user, body))
        assert (status, code) == (400, "invalid_request")
        assert words in message
        assert await user.conversations() == []


async def test_a_bad_chat_id_is_refused_and_an_unknown_one_is_empty():
    async with talking() as (user, _):
        chats = UIChat(user)
        for method in (chats.load, chats.resume):
            assert refusal(await get(await method("x" * 600)))[0] == 400
        assert (await get(await chats.load("new"))).body == b"[]"
        assert (await get(await chats.resume("new"))).status == 204


@on_both_loops
async def test_a_request_that_comes_twice_is_answered_once(face):
    async with talking("One", face=face) as (user, chat):
        first, second = [await send(user, asking(TEXT)) for _ in range(2)]
        assert (first.chunks, len(await chat.turns())) == (second.chunks, 1)
        assert first.chunks[-1]["messageMetadata"] == {"outcome": "result"}


async def test_text_that_no_encoding_can_hold_is_answered():
    async with talking("One") as (user, _):
        assert b"One" in (await send(user, asking({"type": "text", "text": "\0\ud800"}))).body
        assert (await get(await UIChat(user).load("chat"))).status == 200


async def test_an_id_that_is_taken_is_a_conflict_and_replays_no_other_answer():
    async with talking("One") as (user, _):
        await send(user, asking(TEXT))
        for body in (asking({"type": "text", "text": "Other"}), asking(TEXT, chat="other")):
            assert refusal(await send(user, body))[:2] == (409, "run_exists")


async def test_a_decision_reaches_only_a_call_of_its_kind_in_its_own_conversation():
    async with talking([REFUND], "Done") as (user, _):
        await send(user, asking(TEXT))
        elsewhere = deciding(approval(approved=True), chat="other")
        assert refusal(await send(user, elsewhere))[:2] == (404, "run_not_found")
        forged = deciding({"toolCallId": "c2", "state": "output-available", "output": "Paid"})
        assert "needs an approval" in refusal(await send(user, forged))[2]
        assert len((await user.run("m").status()).calls_to_approve) == 1
        assert b"Done" in (await send(user, deciding(7, approval(approved=True)))).body


async def test_a_tool_that_is_declared_as_a_dict_also_waits_for_the_page():
    async with talking([spectre.ToolCall("p", "paint")], "Done") as (user, _):
        tools = [{"type": "function", "function": {"name": "paint"}}]
        assert b"waiting_step" in (await send(user, asking(TEXT), tools=tools)).body
        output = {"toolCallId": "p", "state": "output-available", "output": {"ok": True}}
        assert b"Done" in (await send(user, deciding(output))).body


async def test_an_old_turn_is_found_and_so_is_a_live_one_behind_withdrawn_messages():
    async with talking(*["Yes"] * 30, ["New", Stall()]) as (user, chat):
        for number in range(30):
            await chat.generate("Hi", model="test/m", run_id=f"m{number}")
        await UIChat(user).send(asking(TEXT, id="m1", messageId="m1"), **TURN)
        edit = user.run((await chat.turns())[-1].run_id)
        await until(edit, "delta")
        for _ in range(6):
            await (await chat.start("Never mind", **TURN)).cancel()
        loaded = json.loads((await get(await UIChat(user).load("chat"))).body)
        assert [message["id"] for message in loaded] == ["m0", "answer-m0", "m1"]
        resumed = await UIChat(user).resume("chat")
        await edit.cancel()
        assert (await get(resumed)).chunks[0]["messageId"] == f"answer-{edit.id}"


async def test_refusals_have_a_status_and_the_applications_own_mistake_is_raised():
    async with talking([Stall()]) as (user, _):
        with pytest.raises(spectre.SpectreError, match="nowhere"):
            await send(user, asking(TEXT), model="nowhere/m")
        poor = await send(user, asking(TEXT), budget=spectre.Budget(input_tokens=1))
        assert refusal(poor) == (429, "budget_exhausted", "Too little of the allowance is left.")
        await UIChat(user).send(asking(TEXT), **TURN)
        busy = await send(user, asking(TEXT, id="n"), if_busy="reject")
        assert refusal(busy)[:2] == (409, "conversation_busy")
        worded = await UIChat(user, error_message=lambda error: "Non").send({})
        assert refusal(await get(worded)) == (400, "invalid_request", "Non")
    assert refusal(await get(await UIChat(user).load("chat")))[:2] == (503, "runtime_closed")


async def test_wrong_arguments_are_refused_at_once():
    async with talking() as (user, chat):
        with pytest.raises(spectre.SpectreError, match="user must be an Instance"):
            UIChat(chat)
        with pytest.raises(spectre.SpectreError, match="heartbeat must be"):
            UIChat(user, heartbeat=0)
        with pytest.raises(spectre.SpectreError, match="UIChat serves a conversation"):
            UIMessageStream(chat)


async def test_regenerating_after_an_edit_that_never_arrived_asks_the_edited_question():
    provider = ScriptedProvider("A", "B")
    async with spectre.open_runtime(providers=[provider]) as runtime:
        pages = UIChat(runtime.instance())
        await get(await pages.send(asking(TEXT), model="test/m"))
        edited = asking({"type": "text", "text": "Bye"}, trigger="regenerate-message")
        await get(await pages.send(edited, model="test/m"))
    assert [one.messages[-1].text for one in provider.requests] == ["Hi", "Bye"]


def saying(text, id="m", **more):
    return asking({"type": "text", "text": text}, id=id, **more)


async def post(lab, body):
    return await get(await UIChat(lab.user).send(body, model=MODEL))


async def loaded(lab):
    messages = json.loads((await get(await UIChat(lab.user).load("chat"))).body)
    return [message["parts"][-1]["text"] for message in messages]


AGAIN = {"trigger": "regenerate-message"}


@pytest.mark.mock_clock
@pytest.mark.parametrize(
    "body",
    [
        saying("b", messageId="m"),
        saying("b", messageId="m", requestId="1"),
        saying("a", requestId="1", **AGAIN),
    ],
)
async def test_an_edit_or_a_regeneration_is_paid_for_once_however_often_it_comes(body):
    async with open_lab(fake=Talker()) as lab:
        await post(lab, saying("a"))
        async with trio.open_nursery() as nursery:
            for pause in (0, 0, 0.5):
                await trio.sleep(pause)
                nursery.start_soon(post, lab, body)
        assert (await post(lab, body)).chunks[-1]["messageMetadata"] == {"outcome": "result"}
        assert len(lab.fake.calls) == 2


@pytest.mark.mock_clock
async def test_a_regeneration_with_no_id_joins_its_twin_that_is_under_way():
    async with open_lab(fake=Talker()) as lab:
        await post(lab, saying("a"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(post, lab, saying("a", **AGAIN))
            await trio.sleep(0.5)
            assert b"re a" in (await post(lab, saying("a", **AGAIN))).body
        assert len(lab.fake.calls) == 2
        await post(lab, saying("a", **AGAIN))
        assert len(lab.fake.calls) == 3


@pytest.mark.mock_clock
async def test_a_late_copy_of_a_request_undoes_nothing_and_a_new_click_is_obeyed():
    async with open_lab(fake=Talker()) as lab:
        edit = saying("b", messageId="m", requestId="1")
        for body in (saying("a"), edit, saying("b", requestId="2", **AGAIN), saying("c", "n")):
            await post(lab, body)
        await post(lab, edit)
        assert lab.fake.prompts == [["a"], ["b"], ["b"], ["b", "re b", "c"]]
        assert await loaded(lab) == ["b", "re b", "c", "re c"]


@pytest.mark.mock_clock
@pytest.mark.parametrize("has_moved_on", [False, True])
async def test_an_edit_that_failed_is_not_loaded_and_can_be_tried_again(has_moved_on):
    async with open_lab(fake=Talker()) as lab:
        for body in (saying("a"), saying("b", "n"), *[saying("bad", messageId="m")] * 2):
            await post(lab, body)
        assert len(lab.fake.calls) == 4
        assert await loaded(lab) == ["a", "re a", "b", "re b"]
        if has_moved_on:
            await post(lab, saying("c", "o"))
            assert refusal(await post(lab, saying("good", **AGAIN)))[:2] == (409, "turn_replaced")
        else:
            await post(lab, saying("good", **AGAIN))
            assert await loaded(lab) == ["good", "re good"]


async def test_a_message_that_no_window_can_hold_is_refused():
    async with spectre.open_runtime(providers=[ScriptedProvider()]) as runtime:
        body, window = asking({"type": "text", "text": "a " * 5000}), spectre.Window(1000)
        response = await UIChat(runtime.instance()).send(body, model="test/m", window=window)
        assert refusal(await get(response))[:2] == (413, "context_length_exceeded")
