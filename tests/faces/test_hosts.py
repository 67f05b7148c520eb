"""Processes in which a Runtime cannot work as usual get an error that says why."""

import asyncio
import select
import sys
from types import SimpleNamespace

import pytest

import spectre
import spectre.aio
import spectre.sync
from spectre._faces import loop
from spectre.testing import ScriptedProvider


@pytest.mark.parametrize("face", [spectre.aio, spectre.sync], indirect=True, ids=["aio", "sync"])
@pytest.mark.parametrize("patched", ["threading", "select"])
def test_a_process_that_gevent_has_patched_is_refused_by_name(face, patched, monkeypatch):
    async def test():
        if patched == "threading":
            monkey = SimpleNamespace(is_module_patched=lambda name: name == "threading")
            monkeypatch.setitem(sys.modules, "gevent.monkey", monkey)
        elif sys.platform == "linux":
            monkeypatch.delattr(select, "epoll")
        else:
            pytest.skip("only Linux has epoll")
        with pytest.raises(spectre.SpectreError, match="gevent") as caught:
            async with face.open(ScriptedProvider("Hi.")):
                pass
        assert caught.value.code == "invalid_request"

    face.run(test)


@pytest.mark.parametrize("callback", ["tool", "guard", "key"])
def test_a_call_ends_though_the_loop_that_opened_the_runtime_is_idle(callback, monkeypatch, caplog):
    monkeypatch.setattr(loop, "_LOOK_EVERY", 0.01)
    monkeypatch.setattr(loop, "_LONGEST_IDLE", 0.02)
    entered = []

    async def hour() -> int:
        entered.append("tool")
        return 9

    async def allow(*_arguments):
        return "key"

    async def use(runtime):
        options = {"tool": {"tools": [hour]}, "guard": {"guard": "allow"}}.get(callback, {})
        try:
            result = await runtime.instance().generate("The hour?", model="test/m", **options)
        except spectre.SpectreError as error:
            return error.code
        return result.messages[1].content[0].content[0].text

    script = ScriptedProvider(*[spectre.ToolCall("c1", "hour")] * (callback == "tool"), "Nine.")
    provider = spectre.Provider("test", api=script.api, api_key=allow if callback == "key" else "k")
    opening = spectre.aio.open_runtime(providers=[provider], tools=[hour], guards={"allow": allow})
    with asyncio.Runner() as opener:
        runtime = opener.run(opening.__aenter__())
        try:
            outcome = asyncio.run(use(runtime))
        finally:
            opener.run(opening.__aexit__(None, None, None))
    expected = {
        "tool": "This call was not run, because it could not begin.",
        "guard": "guard_failed",
        "key": "missing_api_key",
    }
    assert (outcome, entered) == (expected[callback], [])
    assert "open the Runtime in the loop that uses it" in caplog.text
