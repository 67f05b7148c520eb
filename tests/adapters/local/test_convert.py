import json

import ctranslate2
import numpy as np
import pytest

from spectre import SpectreError
from spectre_adapters.local._convert import convert
from tests.support.tiny_model import HEADS, LAYERS, random_weights, write_tiny_model

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 32,
}


def reference_logits(config, ids):
    """Llama's forward pass, written from its definition."""
    weights, count = random_weights(config), len(ids)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def heads(x):
        x = x.reshape(count, -1, size).transpose(1, 0, 2)
        return x.repeat(HEADS // len(x), axis=0)

    def rotate(x):
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    size = config.get("head_dim", config["hidden_size"] // HEADS)
    rope = config | config.get("rope_scaling", {}) | config.get("rope_parameters", {})
    rates = rope.get("rope_theta", 10_000) ** (-np.arange(0, size, 2) / size)
    kept = np.clip((32 * rates / (2 * np.pi) - 1) / 3, 0, 1) if "low_freq_factor" in rope else 0
    angles = np.outer(range(count), rates * (kept + (1 - kept) / rope.get("factor", 1)))
    cos, sin = np.cos(angles), np.sin(angles)

    x = weights["model.embed_tokens.weight"][ids]
    for at in (f"model.layers.{n}." for n in range(LAYERS)):
        y = norm(f"{at}input_layernorm", x)
        q, k, v = (heads(linear(f"{at}self_attn.{name}_proj", y)) for name in "qkv")
        shares = np.tril(np.exp(rotate(q) @ rotate(k).transpose(0, 2, 1) / np.sqrt(size)))
        y = (shares / shares.sum(-1, keepdims=True)) @ v
        x = x + linear(f"{at}self_attn.o_proj", y.transpose(1, 0, 2).reshape(count, -1))
        y = norm(f"{at}post_attention_layernorm", x)
        gate, up = linear(f"{at}mlp.gate_proj", y), linear(f"{at}mlp.up_proj", y)
        x = x + linear(f"{at}mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    head = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return linear(head, norm("model.norm", x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "F16", "shards": 3},
        {"dtype": "F32", "tie_word_embeddings": True, "vocab_size": 300},
        {"num_key_value_heads": 1, "rope_theta": 100},
        {"num_key_value_heads": HEADS, "attention_bias": True},
        {"head_dim": 8},
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 100}},
    ],
    ids=lambda options: "-".join(options),
)
def test_converted_model_computes_what_the_original_does(tmp_path, options):
    source, target = write_tiny_model(tmp_path / "source", **options), tmp_path / "target"
    target.mkdir()
    convert(source, target)
    ids = list(range(10, 250, 6))
    engine = ctranslate2.Generator(str(target), compute_type="float32", intra_threads=1)
    logits = np.array(engine.forward_batch([ids]))[0]
    expected = reference_logits(json.loads((source / "config.json").read_text()), ids)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.06


def failure(source, tmp_path):
    (tmp_path / "target").mkdir()
    with pytest.raises(SpectreError) as caught:
        convert(source, tmp_path / "target")
    return f"{caught.value.code}: {caught.value.message}"


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"model_type": "gpt2"}, "model_unsupported", "architecture 'gpt2'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "model_unsupported", "rope scaling 'yarn'"),
        ({"hidden_act": "gelu"}, "model_unsupported", "activation 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "model_unsupported", "quantized"),
        ({"dtype": "I32"}, "model_unsupported", "I32"),
        ({"num_attention_heads": 0}, "model_corrupt", "num_attention_heads"),
        ({"num_hidden_layers": 3}, "model_corrupt", "no tensor model.layers.2"),
        ({"intermediate_size": 8}, "model_corrupt", "config.json says (8, 64)"),
    ],
)
def test_model_that_cannot_be_converted_says_why(tmp_path, options, code, words):
    message = failure(write_tiny_model(tmp_path / "source", **options), tmp_path)
    assert message.startswith(code)
    assert words in message


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "other text", "other JSON"])
def test_damaged_file_is_named(tmp_path, name, damage):
    path = write_tiny_model(tmp_path / "source") / name
    contents = {"empty": b"", "cut": path.read_bytes()[:-9], "other text": b"version https:"}
    path.write_bytes(contents.get(damage, b"[1]"))
    if damage == "missing":
        path.unlink()
    assert failure(path.parent, tmp_path).startswith(f"model_corrupt: {path} ")


def test_index_cannot_name_a_file_outside_its_folder(tmp_path):
    index = write_tiny_model(tmp_path / "source", shards=2) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"0.safetensors', '"../0.safetensors'))
    assert "must name files beside it" in failure(index.parent, tmp_path)
