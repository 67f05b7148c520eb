"""The manual's `useChat` recipe, both its routes and its script, with the `ai` package."""

import asyncio
import json

import fastapi
import pytest

import spectre
import spectre.aio
from spectre.testing import Cut, ScriptedProvider, Stall
from spectre.web import UIChat
from tests.docs.manual import written_in
from tests.web.clients.test_ai_sdk import (
    LOOKUP,
    REFUND,
    SHIP,
    SHIPMENTS,
    SOURCES,
    THOUGHT,
    DropsGreetingAtTheEnd,
    lookup,
    outline,
    refund,
    run_script,
    ship,
)
from tests.web.test_recipes import the_manuals_app

ZONE = spectre.ToolCall("z1", "time_zone")
SCENES = {
    "again": ["A1", "B1", "B2", "B3", "A2"],
    "edited": ["A1", "B1", "A2", "A3", "A4", "C1"],
    "browser": [[ZONE], "It is noon", [ZONE], "Still noon"],
    "approved": [["First", REFUND], "Done", [REFUND], "Fine"],
    "reloaded": ["A1", ["Looking", SHIP], "Shipped", "C1"],
    "midway": [["Half", Stall(1), " and half"]],
    "missed": [[SHIP], "Shipped"],
    "waiting": [[REFUND], "Done"],
    "ignored": [[REFUND], "B1"],
    "tabs": ["A1", "B1", "C1", "A2", "D1"],
    "queued": [[SHIP], "A1", "B1"],
    "stopped": [["Old", SHIP], "B1"],
    "retried": [["Once", Cut()], "A1", "B1"],
    "doubled": ["A1", "A2", "A3", "A4"],
    "unheard": ["A1", "A2", "A3"],
    "lost": ["A1", [Cut()], "C1"],
    "hidden": [[SHIP], "A1", "B1"],
    "forged": ["A1", "B1"],
    "file": ["A1", "A2"],
    "rich": [
        [THOUGHT, "Looking.", SOURCES[0], LOOKUP, spectre.ToolCall("c2", "lookup", {"no": 1})],
        [THOUGHT, "Hello, world", *SOURCES],
        ["Rude", Stall(0.2)],
        [],
        ["It is pa", spectre.Finish.PAUSE],
        "used",
        ["First", spectre.ToolCall("c3", "lookup", {"order": 1})],
        ["Second", Cut()],
    ],
}


def application(runtime, **shown):
    app, names = the_manuals_app(runtime, [lookup, refund, ship])

    class ByScene(UIChat):
        async def send(self, body, **options):
            options |= {"model": f"{body['id']}/m", "extensions": "greeting", "guard": "polite"}
            return await super().send(body, **options)

    names["UIChat"] = lambda user: ByScene(user, **shown)

    @app.post("/chat/{chat_id}/ship")
    async def let_ship(request: fastapi.Request, chat_id: str):
        turns = await names["user_of"](request).conversation(chat_id).turns()
        [run_id] = [turn.run_id for turn in turns if turn.run_id in SHIPMENTS]
        SHIPMENTS.pop(run_id).set()
        await names["user_of"](request).run(run_id).result()

    return app


async def play(package, folder):
    [script] = [one.text for one in written_in("js") if "@ai-sdk/react" in one.text]
    (folder / "recipe.js").write_text(script)
    providers = {name: ScriptedProvider(*said, name=name) for name, said in SCENES.items()}
    async with spectre.aio.open_runtime(
        providers=list(providers.values()),
        store=folder / "runs.db",
        tools=[lookup, refund, ship],
        extensions={"greeting": DropsGreetingAtTheEnd()},
        guards={"polite": lambda result: result.text != "Rude"},
    ) as runtime:
        shown = {"reasoning": True, "show_tool_results": True, "show_usage": True}
        app = application(runtime, reset_step=package == "ai7", **shown)
        seen = await run_script(app, "use_chat.mjs", package, folder / "recipe.js")
    return seen, providers


class Played:
    def __init__(self, seen, providers):
        self.seen, self.providers = seen, providers

    def page(self, scene, moment="page"):
        return [
            one["parts"][0]["text"] if one["role"] == "user" else " | ".join(outline(one))
            for one in self.seen[scene][moment]
        ]

    def prompts(self, scene):
        def told(message):
            results = [part for part in message.content if isinstance(part, spectre.ToolResult)]
            return message.text or "".join(part.content[0].text for part in results) or "call"

        return [list(map(told, one.messages)) for one in self.providers[scene].requests]


@pytest.fixture(scope="module", params=["ai6", "ai7"])
def played(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    return Played(*asyncio.run(play(request.param, folder)))


def test_regenerating_asks_again_without_the_old_answer(played):
    assert played.page("again", "twice") == ["a", "A1", "b", "B3"]
    assert played.page("again") == ["a", "A2"]
    assert played.prompts("again") == [["a"], *[["a", "A1", "b"]] * 3, ["a"]]


def test_an_edit_replaces_its_turn_and_the_later_ones_before_and_after_a_reload(played):
    assert played.page("edited", "once") == ["a2", "A2"]
    assert played.page("edited") == ["a3", "A4", "c", "C1"]
    assert played.prompts("edited")[2:] == [["a2"], ["a3"], ["a3"], ["a3", "A4", "c"]]


def test_the_result_of_a_browsers_tool_goes_to_the_turn_that_called_it(played):
    first, second = (one["parts"][1]["toolCallId"] for one in played.seen["browser"]["page"][1::2])
    assert first != second  # The model gave one id twice, and the SDK would answer the older call.
    zone = played.seen["browser"]["zone"]
    answers = [f"{first}={zone} | It is noon", f"{second}={zone} | Still noon"]
    assert played.page("browser") == ["a", answers[0], "b", answers[1]]
    assert played.prompts("browser")[-1] == ["a", "call", zone, "It is noon", "b", "call", zone]


def test_a_call_is_approved_and_a_later_one_is_denied(played):
    _, approved, _, denied = played.page("approved")
    assert approved == "First r1=Refunded | Done"
    assert denied.endswith("=output-denied | Fine")
    assert played.prompts("approved")[-1][-1].endswith("The reason: Too dear")


def test_a_reload_in_the_middle_of_an_answer_gets_all_of_it_and_pays_nothing(played):
    assert played.page("reloaded") == ["a", "A1", "b", "Looking s1=Sent | Shipped", "c", "C1"]
    assert len(played.prompts("reloaded")) == 4
    assert played.page("midway") == ["a", "Half and half"]
    assert played.prompts("midway") == [["a"]]


def test_an_answer_that_ends_between_loading_and_resuming_is_not_missed(played):
    assert played.seen["missed"]["resumed"] == [204]
    assert played.page("missed") == ["a", "s1=Sent | Shipped"]


def test_a_second_tab_is_asked_too_and_the_first_decision_stands(played):
    assert played.page("waiting", "asked") == ["a", "r1=approval-requested"]
    assert played.page("waiting") == played.page("waiting", "loser") == ["a", "r1=Refunded | Done"]


def test_a_new_message_cancels_a_turn_that_waits(played):
    _, cancelled, *rest = played.page("ignored")
    assert (cancelled, rest) == ("r1=The answer ended before this call gave a result.", ["b", "B1"])


def test_a_stale_tab_writes_after_the_stored_history_and_cannot_regenerate_over_it(played):
    assert played.prompts("tabs") == [
        ["a"],
        ["a", "A1", "b"],
        ["a", "A1", "b", "B1", "c"],
        ["a2"],
        ["a2", "A2", "d"],
    ]
    assert played.page("tabs", "refreshed") == ["a", "A1", "b", "B1", "c", "C1"]
    refusals = [json.loads(one)["error"]["code"] for one in played.seen["tabs"]["refusals"]]
    assert refusals == ["turn_replaced"] * 3
    assert played.page("tabs") == ["a2", "A2", "d", "D1"]


def test_a_page_that_loads_behind_a_queued_message_shows_both_answers_in_order(played):
    assert played.page("queued") == ["a", "s1=Sent | A1", "b", "B1"]


def test_a_stopped_answer_stays_and_the_chat_goes_on(played):
    cut_off = "Old s1=This call was cut off, and may have taken effect."
    assert played.page("stopped") == ["a", cut_off, "b", "B1"]
    assert played.seen["stopped"]["page"][1]["metadata"]["outcome"] == "cancelled"


def test_regenerating_retries_a_failed_answer_and_a_message_that_never_arrived(played):
    failed = played.seen["retried"]["failed"][1]
    assert (outline(failed), failed["metadata"]["error"]["code"]) == (
        ["Once"],
        "provider_truncated",
    )
    assert played.page("retried") == ["a", "A1", "b", "B1"]


def test_a_request_that_arrives_twice_or_whose_reply_is_lost_is_paid_for_once(played):
    assert played.prompts("doubled") == [["a"], ["a"], ["a"], ["a2"]]
    assert played.page("doubled") == ["a2", "A4"]
    assert played.prompts("unheard") == [["a"], ["a2"], ["a2"]]
    assert played.page("unheard") == ["a2", "A3"]


def test_a_refresh_gives_back_the_messages_that_the_server_lacks_and_no_others(played):
    given_back = {scene: seen["givenBack"] for scene, seen in played.seen.items()}
    expected = {"lost": ["b", "a2", "refused"], "tabs": ["b2"]}
    assert {scene: texts for scene, texts in given_back.items() if texts} == expected
    assert played.page("lost") == ["a", "A1", "c", "C1"]
    assert played.prompts("lost")[-1] == ["a", "A1", "c"]
    assert played.page("hidden") == ["a", "s1=Sent | A1", "b", "B1"]


def test_the_model_is_never_sent_the_browsers_history(played):
    assert played.prompts("forged") == [["a"], ["a", "A1", "b"]]


def test_a_file_is_kept_for_a_regeneration_and_is_not_sent_back(played):
    first, again = (one.messages for one in played.providers["file"].requests)
    assert first == again
    assert first[0].content[0] == spectre.Image(data=b"picture", media_type="image/png")
    described = {"kind": "image", "media_type": "image/png", "name": None}
    parts = [{"type": "data-attachment", "data": described}, {"type": "text", "text": "a"}]
    assert played.seen["file"]["loaded"][0]["parts"] == parts


def comparable(message):
    """Without what only the page that decided a call knows, or text that was taken back."""
    parts = []
    for part in message["parts"]:
        if part["type"] == "data-reset":
            while parts[-1]["type"] != "step-start":
                parts.pop()
        else:
            parts.append({key: part[key] for key in part.keys() - {"approval", "id"}})
    metadata = {key: value for key, value in message.get("metadata", {}).items() if value}
    return {**message, "parts": parts, "metadata": metadata}


@pytest.mark.parametrize("scene", SCENES)
def test_a_loaded_page_has_the_ids_and_parts_that_were_streamed(played, scene):
    seen = played.seen[scene]
    assert seen["valid"]
    assert list(map(comparable, seen["loaded"])) == list(map(comparable, seen["page"]))
    assert seen["loaded"]
