import errno
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import trio

from spectre import SpectreError
from spectre_adapters.local import _build
from spectre_adapters.local._cache import locate
from spectre_adapters.local._settings import Settings
from tests.support.tiny_model import write_tiny_model

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    """Serves one folder as the model acme/tiny."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.folder = folder
        self.fetched = []
        self.before_weights = lambda connection: True


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, list(self.server.folder.iterdir())
        name = path.rpartition("/")[2]
        if path.startswith("/acme/tiny/resolve/"):
            body = (self.server.folder / name).read_bytes()
            if self.command == "GET":
                self.server.fetched.append(name)
                if name == "model.safetensors" and not self.server.before_weights(self.connection):
                    return
        elif path == "/api/models/acme/tiny":
            siblings = [{"rfilename": file.name} for file in files]
            body = json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(write_tiny_model(tmp_path / "served", says="hub")) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def versions(cache):
    return [path for path in cache.glob("*/*") if path.is_dir()]


async def test_hub_model_survives_a_cancelled_download_and_is_then_used_offline(
    local, hub, cache, capfd
):
    (hub.folder / "pytorch_model.bin").write_text("not needed")
    scope, token, hung_up = trio.CancelScope(), trio.lowlevel.current_trio_token(), trio.Event()

    def stall(connection):
        token.run_sync_soon(scope.cancel)
        connection.recv(1)
        token.run_sync_soon(hung_up.set)

    hub.before_weights = stall
    async with local() as driver:
        with scope:
            await driver.ask("acme/tiny")
        await hung_up.wait()
        assert versions(cache) == []
        hub.before_weights = lambda connection: True
        assert await driver.ask("acme/tiny") == ("hub", "stop", 4)
    assert "pytorch_model.bin" not in hub.fetched
    out, err = capfd.readouterr()
    assert (out, "Fetching acme/tiny" in err, "Traceback" in err) == ("", True, False)

    await trio.to_thread.run_sync(hub.shutdown)
    hub.server_close()
    async with local() as driver:
        assert await driver.ask("acme/tiny") == ("hub", "stop", 4)
    assert capfd.readouterr() == ("", "")


async def test_racing_calls_for_an_unknown_model_share_one_failure(local, hub, capfd):
    async def check():
        with pytest.raises(SpectreError, match="acme/other") as caught:
            await driver.ask("acme/other")
        assert (caught.value.code, caught.value.dispatch) == ("model_not_found", "not_sent")

    async with local() as driver, trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(check)
    assert capfd.readouterr().err.count("Fetching acme/other") == 1


async def test_no_network_says_so_without_retrying(local, hub, capfd):
    await trio.to_thread.run_sync(hub.shutdown)
    hub.server_close()
    async with local() as driver:
        with pytest.raises(SpectreError, match="check the network") as caught:
            await driver.ask("acme/tiny")
    assert (caught.value.code, caught.value.dispatch) == ("model_download_failed", "not_sent")
    assert "Retrying" not in capfd.readouterr().err


async def test_two_processes_convert_once_and_leave_the_source_alone(local, tmp_path, cache, capfd):
    folder = write_tiny_model(tmp_path / "model", says="one")
    before = sorted(os.listdir(folder))

    async def check():
        async with local() as driver:
            assert await driver.ask(folder) == ("one", "stop", 4)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(check)
        nursery.start_soon(check)
    assert capfd.readouterr().err.count("Converting") == 1
    assert sorted(os.listdir(folder)) == before
    assert len(versions(cache)) == 1


async def test_changed_folder_replaces_its_conversion_and_any_debris(local, tmp_path, cache):
    folder = write_tiny_model(tmp_path / "model", says="old")
    old = locate(str(folder), cache).folder
    _build.build(str(folder), old)
    old.with_name("partial").mkdir()
    (old.with_name("partial") / "model.bin").write_text("left by a killed process")
    async with local() as driver:
        assert await driver.ask(folder) == ("old", "stop", 4)
        write_tiny_model(folder, says="new")
        assert await driver.ask(folder) == ("new", "stop", 4)
    assert versions(cache) == [locate(str(folder), cache).folder]


def test_full_disk_is_named_and_leaves_nothing(tmp_path, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    folder = str(write_tiny_model(tmp_path / "model"))
    with pytest.raises(SpectreError, match=r"No space left.*SPECTRE_CACHE"):
        _build.build(folder, locate(folder, cache).folder)
    assert versions(cache) == []


def test_every_spelling_of_a_folder_is_one_model(tmp_path, cache, monkeypatch):
    folder = write_tiny_model(tmp_path / "a" / "b")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert len({locate(name, cache) for name in (str(folder), "~/a/b", "a/b", "./a/b/")}) == 1


@pytest.mark.parametrize("name", ["", "/no/folder", "./nothing", "~/nothing", "a/b/c", "-x", "a\0"])
def test_path_that_is_no_folder_is_not_taken_for_a_hub_name(cache, name):
    with pytest.raises(SpectreError, match="there is no folder"):
        locate(name, cache)


async def test_damaged_converted_model_is_named(local, converted):
    weights = converted() / "model.bin"
    weights.write_bytes(weights.read_bytes()[:5000])
    async with local() as driver:
        with pytest.raises(SpectreError, match=r"model\.bin") as caught:
            await driver.ask(weights.parent)
    assert (caught.value.code, caught.value.dispatch) == ("model_corrupt", "not_sent")


def test_cache_is_the_setting_or_the_variable_or_the_users(monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("SPECTRE_CACHE", "/own")
    assert str(Settings(cache="~/set").cache_folder()) == "/home/u/set/models"
    assert str(Settings().cache_folder()) == "/own/models"
    monkeypatch.delenv("SPECTRE_CACHE")
    assert str(Settings().cache_folder()) == "/xdg/spectre/models"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert str(Settings().cache_folder()) == "/home/u/.cache/spectre/models"
