"""A store that other programs use too."""

import socket

import pytest
import trio

import spectre
from spectre._run import moves, plan
from tests.cli.test_ask import at, says, serving


def hand_over_at_once(*_situation):
    return moves.HandOver()


@pytest.mark.parametrize("name", ["ask", "chat"])
def test_a_run_that_was_handed_over_is_left_for_a_runtime_that_will_stay(name, cli, store):
    async def model(request, reply):
        if request.json["messages"][-1]["content"] == "Theirs":
            await trio.sleep(0.4)
        await trio.sleep(0.1)
        await says("Hello")(request, reply)

    async def worker(work):
        provider = spectre.Provider("openai", base_url=f"{server.url}/v1")
        async with spectre.open_runtime(providers=[provider], store=store) as runtime:
            return await work(runtime.instance("ada"))

    with serving(model) as server:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plan, "plan", hand_over_at_once)
            trio.run(worker, lambda ada: ada.start("Theirs", model="openai/m", run_id="r"))
        assert cli("runs", "list").rows[0][2] == "pending"
        assert cli(name, *at(server), "--store", store, "Mine").code == 0
        assert cli("runs", "list", "--key", "ada").rows[0][2] == "pending"
        assert len(server.requests) == 1
        assert trio.run(worker, lambda ada: ada.run("r").result(30)).text == "Hello"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ada:hunter2@127.0.0.1:PORT/db",
        "postgres://127.0.0.1:PORT/db?password=hunter2",
        "postgresql://ada:a b@/hunter2@127.0.0.1:PORT/db",
        "postgresql+psycopg://ada:hunter2@127.0.0.1:PORT/db",
        "postgresql:/ada:hunter2@127.0.0.1:PORT/db",
    ],
)
def test_a_password_is_in_no_output_wherever_its_url_is_put(url, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = url.replace("PORT", str(unheard.getsockname()[1]))
        (tmp_path / "good.toml").write_text(f'store = "{url}"')
        (tmp_path / "bad.toml").write_text(f'store = ["{url}"]')
        for arguments in (
            ("ask", "--json", "--store", url, "Hi"),
            ("chat", "--config", "good.toml"),
            ("runs", "list", "--store", url),
            ("usage", "--config", "good.toml"),
            ("check", "--json", "bad.toml"),
            ("check", "--json", url),
            ("runs", "list", url),
            ("runs", "list", "--limit", url),
            ("models", "--config", url),
            (url,),
        ):
            ended = cli(*arguments)
            assert ended.code in (2, 3), arguments
            assert ended.err
            assert "hunter2" not in repr(ended), arguments
