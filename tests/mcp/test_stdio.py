"""A server that Spectre starts: its tools, its results, its process and its failures."""

import base64
import json
import os
import signal

import pytest
import trio

import spectre
from spectre import Limits
from spectre.mcp import Server
from tests.mcp.effects_server import PAY, command, records
from tests.mcp.trial import first, is_alive, open_trial, recorded, until, words
from tests.support.fake import MODEL, raised

HOLD = {"amount": 5, "hold": True}


@pytest.fixture
def bank(tmp_path):
    def open_bank(*mode, limits=None, **terms):
        return open_trial(Server("bank", command=command(tmp_path, *mode), **terms), limits=limits)

    return open_bank


def offer(folder, *names, schema=PAY):
    tools = [{"name": name, "inputSchema": schema} for name in names]
    (folder / "tools.json").write_text(json.dumps(tools))


# The listing.


async def test_tools_keep_their_schemas_and_wrong_arguments_are_never_sent(bank, tmp_path):
    async with bank() as trial:
        pay = (await trial.listing())["bank_pay"]
        assert (pay.description, pay.parameters) == ("Pay.", PAY)
        assert "arguments are wrong" in await trial.error("pay", {"amount": "much"})
        assert await trial.text("pay", {"amount": 5}) == "paid"
    [effect] = records(tmp_path, "effect")
    assert effect["amount"] == 5
    assert effect["key"]


async def test_a_name_that_models_refuse_gets_a_stable_one_and_keeps_its_approval(bank, tmp_path):
    offer(tmp_path, "a.b", "a/b", "a_b", "x" * 100, "twice", "twice")
    async with bank(approval=["a.b"]) as trial:
        *_, dotted, slashed, plain, long = await trial.listing()
        assert (dotted, slashed, plain) == ("bank_a_b_2e7336dc", "bank_a_b_c14cddc0", "bank_a_b")
        assert len(long) == 64
        assert await trial.text("a_b_c14cddc0") == "ran a/b"
        run = await trial.start("a_b_2e7336dc")
        await first(run, "approval_needed")
        assert [one["name"] for one in records(tmp_path, "call")] == ["a/b"]
        await run.approve("c1")
        await run.result()
        assert words(trial.told) == "ran a.b"


async def test_a_clash_with_another_tool_is_refused(tmp_path):
    def bank_pay() -> str:
        return "the other"

    server = Server("bank", command=command(tmp_path))
    provider = spectre.Provider("lab", api="openai-chat", base_url="http://127.0.0.1:1")
    async with spectre.open_runtime(providers=[provider], tools=[server, bank_pay]) as runtime:
        error = await raised(
            runtime.instance().start("hi", model="lab/m", tools=[server, bank_pay])
        )
    assert error.code == "invalid_request"
    assert "same name" in error.message


async def test_only_hides_the_other_tools(bank, tmp_path):
    async with bank(only=["look"]) as trial:
        assert list(await trial.listing()) == ["bank_look"]
        assert "no such tool" in await trial.error("pay")
    assert records(tmp_path, "call") == []


@pytest.mark.parametrize("option", ["only", "approval"])
async def test_a_misspelt_tool_is_an_error(bank, option):
    async with bank(**{option: ["payy"]}) as trial:
        error = await raised(trial.listing())
    assert (error.code, error.field) == ("unknown_tool", option)
    assert 'no tool "payy"' in error.message
    assert 'did you mean "pay"' in error.message


async def test_a_tool_with_a_broken_schema_is_left_out(bank, tmp_path, caplog):
    offer(tmp_path, "odd", schema={"type": "object", "properties": {"a": {"type": "thing"}}})
    async with bank() as trial:
        assert "bank_odd" not in await trial.listing()
    assert "bank_odd" in caplog.text
    async with bank(only=["odd"]) as trial:
        assert "not a usable JSON Schema" in (await raised(trial.listing())).message


@pytest.mark.parametrize("excess", ["pages", "tools", "bytes"])
async def test_a_listing_is_bounded(bank, tmp_path, excess):
    if excess == "tools":
        offer(tmp_path, *map(str, range(1000)))
    if excess == "bytes":
        offer(tmp_path, "big", schema={"type": "object", "description": "x" * 4_000_000})
    async with bank(*["endless"] * (excess == "pages")) as trial:
        error = await raised(trial.listing())
    assert (error.code, error.retryable) == ("tool_server_unavailable", False)
    assert "lists over" in error.message


async def test_a_change_reaches_new_runs_and_not_one_that_has_begun(bank, tmp_path):
    offer(tmp_path, "old")
    async with bank(approval=["pay"]) as trial:
        begun = await trial.start("pay")
        await first(begun, "approval_needed")
        offer(tmp_path, "new")
        await trial.text("changed")
        assert {"bank_old", "bank_new"} & set(await trial.listing()) == {"bank_new"}
        trial.wants(("old", {}))
        await begun.approve("c1")
        await begun.result()
        assert trial.fake.calls[-1].request.tools[-1].name == "bank_old"
        assert "no longer available" in words(trial.told)


# Results.


async def test_images_errors_and_structured_results_carry_over(bank):
    def giving(*content, **more):
        return {"result": {"content": list(content), **more}}

    picture = {"type": "image", "data": base64.b64encode(b"PNG").decode(), "mimeType": "image/png"}
    async with bank() as trial:
        [image] = (await trial.call("answer", giving(picture))).content
        assert image == spectre.Image(data=b"PNG", media_type="image/png")
        assert "left out" in await trial.text("answer", giving(picture | {"mimeType": "image/x"}))
        assert await trial.text("answer", giving(structuredContent={"a": 1})) == '{"a": 1}'
        assert await trial.text("answer", giving()) == ""
        no = {"type": "text", "text": "No funds"}
        assert await trial.error("answer", giving(no, isError=True)) == "No funds"
        failure = {"error": {"code": -32000, "message": "Closed today"}}
        assert "error -32000: Closed today" in await trial.error("answer", failure)
        assert "malformed" in await trial.error("answer", giving({"type": "smell"}))
        run = await trial.start("answer", {"result": 7})
        assert (await raised(run.result())).code == "tool_in_doubt"


async def test_half_a_character_from_a_server_harms_nothing(bank, tmp_path):
    half = "cut \ud83d"
    schema = {"type": "object", "description": half}
    tools = [{"name": half, "description": half, "inputSchema": schema}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    async with bank() as trial:
        *_, odd = (await trial.listing()).values()
        assert odd.description.startswith("cut ")
        assert await trial.text("look") == "seen"


async def test_results_messages_and_stderr_are_bounded(bank, tmp_path, caplog, capfd):
    async with bank(limits=Limits(max_tool_result_bytes=100)) as trial:
        cut = await trial.text("huge", {"size": 2_000_000})
        assert cut.startswith("x" * 100 + "\n[The rest")
        assert await trial.text("noisy") == "ran noisy"
        run = await trial.start("huge", {"size": 17_000_000})
        assert (await raised(run.result())).code == "tool_in_doubt"
        assert await trial.text("look") == "seen"
    assert "over 16,000,000 bytes" in caplog.text
    assert len(caplog.text) < 5000
    assert "noise" not in capfd.readouterr().err


async def test_a_servers_progress_is_the_tools(bank, tmp_path):
    async with bank() as trial:
        event = await first(await trial.start("progress"), "tool_progress")
        assert event.value == {"progress": 1, "total": 2, "message": "Half"}
        (tmp_path / "release").touch()


@pytest.mark.parametrize(
    ("kind", "method", "params"),
    [
        (
            "elicitation",
            "elicitation/create",
            {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}},
        ),
        ("sampling", "sampling/createMessage", {"messages": [], "maxTokens": 5}),
    ],
)
async def test_a_question_is_refused_in_words(bank, caplog, kind, method, params):
    async with bank() as trial:
        told = await trial.text("ask", {"method": method, "params": params})
    assert f"{kind} not supported" in told.lower()
    assert f"({kind}), which was refused" in told
    assert f"({kind}), which was refused" in caplog.text


# The process.


async def test_it_gets_no_key_but_its_own(bank, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("ITS", "its own")
    async with bank(env={"TOKEN": "${env:ITS}"}, cwd=tmp_path) as trial:
        seen = await trial.text("environment")
    assert "sk-secret" not in seen
    assert json.loads(seen).items() >= {"TOKEN": "its own", "cwd": str(tmp_path)}.items()


@pytest.mark.parametrize("mode", ["willing", "stubborn"])
async def test_closing_leaves_no_process(bank, tmp_path, mode):
    async with bank(mode) as trial:
        await trial.text("spawn")
    [made] = records(tmp_path, "child")
    assert not is_alive(made["pid"])
    await until(lambda: not is_alive(made["child"]))


async def test_a_server_that_is_down_says_why_and_comes_back(bank, tmp_path, caplog):
    (tmp_path / "broken").touch()
    async with bank(env={"TOKEN": "hunter22"}) as trial:
        error = await raised(trial.listing())
        assert (error.code, error.retryable) == ("tool_server_unavailable", True)
        assert error.message == (
            'MCP server "bank" exited with status 1, after writing: no database at [redacted]'
        )
        (tmp_path / "broken").unlink()
        with trio.fail_after(60):
            while not await is_up(trial):
                pass
        assert await trial.text("look") == "seen"
    assert "hunter22" not in caplog.text


async def is_up(trial):
    try:
        return bool(await trial.listing())
    except spectre.SpectreError:
        return False


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"command": ["no-such-program"]}, "no-such-program: no such file"),
        ({"command": ["true"], "env": {"A": "${env:UNSET_X}"}}, "needs the variable UNSET_X"),
    ],
)
async def test_a_server_that_cannot_start_names_the_cause(terms, cause):
    async with open_trial(Server("bank", **terms)) as trial:
        assert cause in (await raised(trial.listing())).message


async def test_a_server_that_hangs_delays_only_the_calls_that_name_it(bank, tmp_path):
    async with bank("mute", start_timeout=3600) as trial, trio.open_nursery() as nursery:
        nursery.start_soon(trial.listing)
        started = await recorded(tmp_path, "start")
        assert (await trial.runtime.instance().generate("hi", model=MODEL)).text == "Done."
        nursery.cancel_scope.cancel()
    assert not is_alive(started["pid"])
    async with bank("mute", start_timeout=0.2) as trial:
        await until(lambda: len(records(tmp_path, "start")) > 2)
        assert "raise start_timeout" in (await raised(trial.listing())).message


# Calls that are cut off.


async def test_a_call_whose_server_is_killed_is_in_doubt_and_never_sent_again(bank, tmp_path):
    async with bank() as trial:
        run = await trial.start("pay", HOLD)
        os.kill((await recorded(tmp_path, "effect"))["pid"], signal.SIGKILL)
        error = await raised(run.result())
        assert error.code == "tool_in_doubt"
        assert [call.name for call in error.calls_in_doubt] == ["bank_pay"]
        await recorded(tmp_path, "start", 2)  # Nothing has asked for it.
        assert await trial.text("pay", {"amount": 6}) == "paid"
    assert [one["amount"] for one in records(tmp_path, "effect")] == [5, 6]


async def test_a_call_that_was_never_sent_is_an_error_result(bank, tmp_path):
    async with bank() as trial:
        await trial.listing()
        (tmp_path / "broken").touch()
        os.kill(records(tmp_path, "start")[0]["pid"], signal.SIGKILL)
        await recorded(tmp_path, "start", 2)
        assert "was not run" in await trial.error("pay")
    assert records(tmp_path, "call") == []


@pytest.mark.parametrize("trusted", [False, True])
async def test_a_hint_counts_only_from_a_trusted_server(bank, tmp_path, trusted):
    async with bank(trusted=trusted) as trial:
        run = await trial.start("look", HOLD)
        os.kill((await recorded(tmp_path, "call"))["pid"], signal.SIGKILL)
        if trusted:
            await run.result()
            assert "was not answered" in words(trial.told)
        else:
            assert (await raised(run.result())).code == "tool_in_doubt"


async def test_a_cancel_is_passed_on(bank, tmp_path):
    async with bank() as trial:
        run = await trial.start("pay", HOLD)
        await recorded(tmp_path, "effect")
        await run.cancel()
        await recorded(tmp_path, "cancel")
        assert len((await raised(run.result())).calls_in_doubt) == 1


async def test_a_timeout_is_passed_on(bank, tmp_path):
    async with bank(timeout=0.5) as trial:
        run = await trial.start("pay", HOLD)
        assert (await raised(run.result())).code == "tool_in_doubt"
        await recorded(tmp_path, "cancel")
    assert len(records(tmp_path, "start")) == 1
