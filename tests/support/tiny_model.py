"""A Llama model small enough to build in a test, with a tokenizer that has a token per byte."""

import json
from itertools import pairwise

import numpy as np

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
START, END = 1, 2
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
HIDDEN, INNER, HEADS, SHARED_HEADS, LAYERS = 64, 96, 4, 2, 2
VOCABULARY_SIZE = len(CONTROLS) + 256


def tokens(text):
    return [len(CONTROLS) + byte for byte in text.encode()]


def write_tiny_model(folder, *, says=None, forever=False, shards=1, dtype="BF16", **config):
    """Write the model into `folder`, and return that. `config` overrides config.json.

    The weights are random, unless the model `says` a text, in which no byte may come twice and
    none may be a newline. Then that is its answer to everything: once, or over and over.
    """
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": SHARED_HEADS,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "eos_token_id": END,
    } | config
    weights = random_weights(config)
    if says is not None:
        _teach(weights, tokens(says), forever)

    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": config,
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": CONTROLS[END]},
    }
    names = ["model.safetensors"] if shards == 1 else [f"{n}.safetensors" for n in range(shards)]
    places = {tensor: names[n % shards] for n, tensor in enumerate(weights)}
    if shards > 1:
        files["model.safetensors.index.json"] = {"weight_map": places}
    for name in names:
        shard = {tensor: weights[tensor] for tensor in weights if places[tensor] == name}
        (folder / name).write_bytes(_safetensors(shard, dtype))
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    return folder


def random_weights(config):
    """The same weights for the same config."""
    head = config.get("head_dim", HIDDEN // HEADS)
    queries, keys = HEADS * head, config["num_key_value_heads"] * head
    shapes = {"model.embed_tokens": (config["vocab_size"], HIDDEN), "model.norm": (HIDDEN,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (config["vocab_size"], HIDDEN)
    layer = {
        "input_layernorm": (HIDDEN,),
        "self_attn.q_proj": (queries, HIDDEN),
        "self_attn.k_proj": (keys, HIDDEN),
        "self_attn.v_proj": (keys, HIDDEN),
        "self_attn.o_proj": (HIDDEN, queries),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
    }
    shapes |= {f"model.layers.{n}.{name}": layer[name] for n in range(LAYERS) for name in layer}
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.normal(len(shape) == 1, 0.15, shape)
        if config.get("attention_bias") and "self_attn" in name:
            weights[f"{name}.bias"] = random.normal(0, 0.5, shape[0])
    return weights


def _teach(weights, answer, forever):
    """Silence the layers, so that each token follows from the one before it alone."""
    chain = [*tokens("\n"), *answer]
    assert len(set(chain)) == len(chain) <= HIDDEN
    for name, weight in weights.items():
        weight[...] = "norm" in name
    for axis, (token, successor) in enumerate(pairwise([*chain, answer[0] if forever else END])):
        weights["model.embed_tokens.weight"][token, axis] = 1
        weights["lm_head.weight"][successor, axis] = 20


def _safetensors(weights, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, weight in weights.items():
        stored = weight.astype("<f2" if dtype == "F16" else "<f4")
        raw = ((stored.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else stored).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": offsets}
        data += raw
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


def _tokenizer():
    # Byte-level tokenizers spell a byte as itself if it is visible, and else from U+0100 on.
    hidden = [*range(33), *range(127, 161), 173]
    spellings = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **flags}
            for index, token in enumerate(CONTROLS)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(CONTROLS + spellings)},
            "merges": [],
        },
    }
