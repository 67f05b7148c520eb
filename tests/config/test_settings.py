"""Mistakes in a provider's settings that are found before any call."""

import pytest

import spectre
from spectre._config import load


@pytest.mark.parametrize(
    ("provider", "line", "place", "words"),
    [
        ("openai", "background = true", "background", "openai-responses"),
        ("anthropic", "background = true", "background", "openai-responses"),
        ("openai", 'wire.store = "no"', "wire.store", "true, false, 'omit'"),
        ("openai", 'wire.auth_header = "Bearer secret"', "wire.auth_header", "name of a header"),
        ("anthropic", 'wire.unsupported = ["topk"]', "wire.unsupported", "'top_k'"),
        ("openai", 'endpoint.headers."a b" = "secret"', 'endpoint.headers."a b"', "header's name"),
        ("openai", 'endpoint.headers.a = "secret\\nx"', "endpoint.headers.a", "copy it again"),
        ("openai", 'api_key = "secret\\u200b"', "api_key", "copy it again"),
    ],
)
def test_a_mistake_has_its_place_and_its_cure(tmp_path, provider, line, place, words):
    (file := tmp_path / "a.toml").write_text(f"[providers.{provider}]\n{line}\n")
    with pytest.raises(spectre.SpectreError) as caught:
        load(file)
    assert f"providers.{provider}.{place}: " in caught.value.message
    assert words in caught.value.message
    assert "secret" not in caught.value.message
