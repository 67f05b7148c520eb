import sys

import pytest

import spectre
from spectre._catalog import plugins
from spectre.adapter import Preset
from tests.support.chat import answer
from tests.support.fake import raised
from tests.support.server import serve

PRESET = (
    "from spectre.adapter import Preset\n"
    "it = Preset('openai-chat', {url!r}, 'ZED_API_KEY', wire={{'auth_header': 'x-zed'}})"
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, group, name, source):
        folder = tmp_path / f"{package}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[spectre.{group}]\n{name} = {package}:it\n")
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        plugins.registered.cache_clear()

    yield install
    plugins.registered.cache_clear()
    sys.modules.pop("zed", None)


async def test_a_plugins_preset_is_used_by_its_name_alone(install, monkeypatch):
    async with serve(answer("ok")) as server, spectre.open_runtime() as runtime:
        install("zed", "presets", "zed", PRESET.format(url=f"{server.url}/v1/"))
        user = runtime.instance()
        assert "set ZED_API_KEY" in (await raised(user.generate("hi", model="zed/m"))).message
        assert '"zed"' in (await raised(user.generate("hi", model="zedd/m"))).message
        monkeypatch.setenv("ZED_API_KEY", "the-key")
        assert (await user.generate("hi", model="zed/m")).text == "ok"
    [request] = server.requests
    assert (request.path, request.headers["x-zed"]) == ("/v1/chat/completions", "the-key")


@pytest.mark.parametrize(
    ("group", "name", "source", "words"),
    [
        ("presets", "zed", "import no_such", "failed to import (ModuleNotFoundError: No module"),
        ("adapters", "zed", "1 / 0", "failed to import (ZeroDivisionError"),
        ("presets", "zed", "it = {}", "is not a spectre.adapter.Preset"),
        ("adapters", "zed", "it = {}", "is not an Adapter class"),
        ("presets", "groq", "it = 1", "takes the name of a built-in one"),
        ("adapters", "gemini", "it = 1", "takes the name of a built-in one"),
    ],
)
async def test_a_faulty_plugin_is_named_and_harms_no_other(install, group, name, source, words):
    install("zed", group, name, source)
    async with serve(answer("ok")) as server:
        providers = [spectre.Provider("lab", api="openai-chat", base_url=server.url)]
        if group == "adapters":
            providers.append(spectre.Provider(name, api=name, base_url=server.url))
        async with spectre.open_runtime(providers=providers) as runtime:
            error = await raised(runtime.instance().generate("hi", model=f"{name}/m"))
            assert (await runtime.instance().generate("hi", model="lab/m")).text == "ok"
    assert error.code == "invalid_provider"
    assert f'the {group[:-1]} "{name}" of zed (zed:it) {words}' in error.message


async def test_two_plugins_with_one_name_are_both_named(install):
    for package in "zed", "zoo":
        install(package, "presets", "zed", "it = 1")
    async with spectre.open_runtime() as runtime:
        error = await raised(runtime.instance().generate("hi", model="zed/m"))
    assert "of zed (zed:it) and zoo (zoo:it) is registered more than once" in error.message


async def test_a_plugin_cannot_take_the_place_of_a_cloud_adapter(install):
    install("zed", "adapters", "bedrock", "it = 1")
    async with spectre.open_runtime() as runtime:
        error = await raised(runtime.instance().generate("hi", model="bedrock/m"))
    assert "of zed (zed:it) takes the name of a built-in one" in error.message


def test_a_preset_with_an_unusable_batch_size_is_refused():
    with pytest.raises(spectre.SpectreError, match="batch_tokens must be"):
        Preset("openai-chat", batch_tokens=0)
