import contextlib

import pytest

import spectre
from spectre_adapters.openai_chat import OpenAIChatAdapter
from tests.support.chat import answer
from tests.support.fake import DONE, open_lab, raised
from tests.support.server import serve


@contextlib.asynccontextmanager
async def keyed(handler=None, **settings):
    async with serve(handler or answer("ok")) as server:
        provider = spectre.Provider("lab", api="openai-chat", base_url=server.url, **settings)
        async with spectre.open_runtime(providers=[provider]) as runtime:
            yield runtime, runtime.instance(), server


def keys(server):
    return [request.headers["authorization"].removeprefix("Bearer ") for request in server.requests]


async def test_each_call_sends_the_key_of_its_own_profile():
    async with keyed(api_key="main", profiles={"eu": lambda: "euro"}) as (_, user, server):
        streams = [await user.stream("hi", model="lab/m", profile=name) for name in ("eu", None)]
        results = [await stream.result() for stream in streams]
        error = await raised(user.generate("hi", model="lab/m", profile="ue"))
    assert keys(server) == ["euro", "main"]
    assert [result.attempts[0].profile for result in results] == ["eu", None]
    assert error.code == "unknown_profile"


async def test_a_binding_keeps_its_key_and_binding_again_rotates(monkeypatch):
    async with keyed(api_key="${env:LAB_API_KEY}") as (runtime, user, server):
        monkeypatch.setenv("LAB_API_KEY", "old-key\n")
        old = runtime.bind("lab/m")
        monkeypatch.setenv("LAB_API_KEY", "new-key")
        for model in (old, "lab/m", runtime.bind("lab/m")):
            await user.generate("hi", model=model)
    assert keys(server) == ["old-key", "new-key", "new-key"]
    assert "old-key" not in repr(old)


async def test_a_header_reads_its_variable_at_each_call_and_is_scrubbed(monkeypatch):
    async def echo(request, reply):
        await reply.whole(400, {"error": {"message": f"bad {request.headers['x-gate']}"}})

    async with keyed(echo, headers={"x-gate": "Pass ${env:GATE_API_KEY}"}) as (_, user, server):
        missing = await raised(user.generate("hi", model="lab/m"))
        monkeypatch.setenv("GATE_API_KEY", "open-sesame\n")
        refused = await raised(user.generate("hi", model="lab/m"))
    assert (missing.code, missing.dispatch) == ("missing_api_key", "not_sent")
    assert "set GATE_API_KEY" in missing.message
    assert [request.headers["x-gate"] for request in server.requests] == ["Pass open-sesame"]
    assert "bad Pass [redacted]" in refused.message


async def test_a_prepared_request_is_compiled_once_and_is_a_snapshot(monkeypatch):
    compiles, compile_ = [], OpenAIChatAdapter.compile
    monkeypatch.setattr(
        OpenAIChatAdapter, "compile", lambda *given: compiles.append(1) or compile_(*given)
    )
    schema = {"type": "object"}
    async with keyed() as (runtime, user, server):
        tools = [spectre.Tool("t", parameters=schema)]
        prepared = runtime.prepare("hi", model="lab/m", tools=tools)
        schema["title"] = "changed later"
        results = [await user.generate(prepared), await user.generate(prepared, run_id="second")]
        assert (await raised(user.generate(prepared, seed=1))).code == "invalid_request"
    assert (len(compiles), len(server.requests), results[1].run_id) == (1, 2, "second")
    assert results[0].report == prepared.report
    assert b"changed later" not in server.requests[0].body


async def test_what_one_runtime_bound_or_prepared_is_refused_by_another():
    async with open_lab([DONE]) as one, open_lab([DONE]) as other:
        bound, prepared = one.runtime.bind("lab/m"), one.runtime.prepare("hi", model="lab/m")
        assert "bind again" in (await other.failure(model=bound)).message
        assert "prepare again" in (await raised(other.user.generate(prepared))).message


async def test_names_that_come_from_users_do_not_pile_up():
    async with open_lab([DONE]) as lab:
        for number in range(300):
            lab.runtime.prepare("hi", model=f"lab/m{number}")
        assert lab.engine.catalog._resolve.cache_info().currsize == 256


async def test_a_profile_that_is_not_a_name_is_refused():
    async with open_lab([DONE]) as lab:
        with pytest.raises(spectre.SpectreError, match="profile must be"):
            lab.runtime.bind("lab/m", profile=["eu"])


@pytest.mark.parametrize(
    "settings", [{"models": {"m": spectre.Model("m", tools=False)}}, {"headers": {"x-try": 1}}]
)
def test_a_declaration_that_would_be_misread_is_refused(settings):
    with pytest.raises(spectre.SpectreError, match=f"{next(iter(settings))} must be"):
        spectre.Provider("lab", **settings)


async def test_a_host_can_read_the_declarations():
    model = spectre.Model("m", max_input_tokens=100)
    lab = spectre.Provider("openai", models=[model])
    async with spectre.open_runtime(providers=[lab]) as runtime:
        assert runtime.models() == {"openai/m": model}
