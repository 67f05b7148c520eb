"""Converts a Llama-architecture model from safetensors to CTranslate2, with 8-bit weights."""

import shutil
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from ctranslate2 import specs

from spectre import SpectreError
from spectre_adapters.local._chat import Chat
from spectre_adapters.local._files import CHAT_FILES, CONFIG, damaged, read_json, unsupported
from spectre_adapters.local._safetensors import Floats, Tensors

_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]

_SCALINGS = {
    "default": None,
    "linear": specs.attention_spec.RotaryScalingType.Linear,
    "llama3": specs.attention_spec.RotaryScalingType.Llama3,
}


class _Rope(msgspec.Struct, frozen=True):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: _Positive | None = None
    factor: _Positive = 1
    low_freq_factor: _Positive = 1
    high_freq_factor: _Positive = 4
    original_max_position_embeddings: _Size = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class Architecture(msgspec.Struct, frozen=True):
    """What matters in config.json. Both of the layouts that it has had for rope are read."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=1024)]
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: _Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: _Positive = 10_000
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None

    @property
    def rope(self) -> _Rope:
        return self.rope_scaling or self.rope_parameters or _Rope()

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def shared_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


def read_architecture(folder: Path) -> Architecture:
    config = read_json(folder / CONFIG)
    if config.get("model_type") != "llama":
        raise _unconvertible(f"the architecture {config.get('model_type')!r}")
    if config.get("quantization_config"):
        raise _unconvertible("weights that are already quantized")
    try:
        model = msgspec.convert(config, Architecture)
    except msgspec.ValidationError as error:
        raise damaged(folder / CONFIG, error) from None
    if model.rope.kind not in _SCALINGS:
        raise _unconvertible(f"the rope scaling {model.rope.kind!r}")
    if model.hidden_act != "silu":
        raise _unconvertible(f"the activation {model.hidden_act!r}")
    return model


def _unconvertible(what: str) -> SpectreError:
    return unsupported(
        what, "choose a plain Llama model, or name a folder made by ct2-transformers-converter"
    )


def convert(source: Path, target: Path) -> None:
    """Fill the empty folder `target`, so that it needs nothing of `source`."""
    model = read_architecture(source)
    chat = Chat(source)
    spec = _empty_spec(model)
    _set_weights(spec.decoder, model, Tensors(source))

    # The weights may have spare rows, which the engine wants names for.
    tokens = {index: token for token, index in chat.vocabulary.items()}
    vocabulary = [tokens.get(index, f"<unused {index}>") for index in range(model.vocab_size)]
    if chat.end_tokens[-1] >= model.vocab_size:
        raise damaged(source / CONFIG, "its end token is not in the vocabulary")
    spec.register_vocabulary(vocabulary)
    config = spec.config
    config.bos_token = config.eos_token = config.unk_token = vocabulary[chat.end_tokens[0]]
    config.layer_norm_epsilon = model.rms_norm_eps
    config.add_attribute("max_position_embeddings", chat.context)
    config.add_attribute("eos_token_id", chat.end_tokens)

    spec.validate()
    spec.save(str(target))
    for name in CHAT_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _empty_spec(model: Architecture) -> Any:
    rope = model.rope
    spec = specs.TransformerDecoderModelSpec.from_config(
        model.num_hidden_layers,
        model.num_attention_heads,
        num_heads_kv=model.shared_heads,
        head_dim=model.head_size,
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=rope.rope_theta or model.rope_theta,
        rotary_scaling_type=_SCALINGS[rope.kind],
        rotary_scaling_factor=rope.factor,
        original_max_position_embeddings=(
            rope.original_max_position_embeddings if rope.kind == "llama3" else 0
        ),
    )
    if rope.kind == "llama3":
        for layer in spec.decoder.layer:
            layer.self_attention.rotary_low_freq_factor = float(rope.low_freq_factor)
            layer.self_attention.rotary_high_freq_factor = float(rope.high_freq_factor)
    return spec


def _set_weights(decoder: Any, model: Architecture, tensors: Tensors) -> None:
    hidden, inner = model.hidden_size, model.intermediate_size
    queries = model.num_attention_heads * model.head_size
    keys = model.shared_heads * model.head_size

    def fill(spec: Any, prefix: str, columns: int, **rows: int) -> None:
        """Stack the named matrices, each with its number of rows, into one."""
        parts = {prefix + name: count for name, count in rows.items()}
        weights = [tensors.read(f"{name}.weight", n, columns) for name, n in parts.items()]
        _quantize(spec, weights[0] if len(weights) == 1 else np.concatenate(weights))
        if any(f"{name}.bias" in tensors for name in parts):
            spec.bias = np.concatenate([tensors.read(f"{k}.bias", n) for k, n in parts.items()])

    decoder.scale_embeddings = False
    fill(decoder.embeddings, "model.", hidden, embed_tokens=model.vocab_size)
    if model.tie_word_embeddings:
        decoder.projection.weight = decoder.embeddings.weight
        decoder.projection.weight_scale = decoder.embeddings.weight_scale
    else:
        fill(decoder.projection, "", hidden, lm_head=model.vocab_size)
    decoder.layer_norm.gamma = tensors.read("model.norm.weight", hidden)
    for index, layer in enumerate(decoder.layer):
        at = f"model.layers.{index}."
        attention, ffn = layer.self_attention, layer.ffn
        attention.layer_norm.gamma = tensors.read(f"{at}input_layernorm.weight", hidden)
        fused, output = attention.linear
        fill(fused, f"{at}self_attn.", hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        fill(output, f"{at}self_attn.", queries, o_proj=hidden)
        ffn.layer_norm.gamma = tensors.read(f"{at}post_attention_layernorm.weight", hidden)
        fill(ffn.linear_0, f"{at}mlp.", hidden, gate_proj=inner)
        fill(ffn.linear_0_noact, f"{at}mlp.", hidden, up_proj=inner)
        fill(ffn.linear_1, f"{at}mlp.", inner, down_proj=hidden)


def _quantize(spec: Any, weight: Floats) -> None:
    # CTranslate2 can do this, but only with the whole model in memory as float32.
    peaks = np.maximum(weight.max(axis=1), -weight.min(axis=1))
    spec.weight_scale = (127 / np.where(peaks > 1e-30, peaks, 127)).astype(np.float32)
    weight *= spec.weight_scale[:, None]
    spec.weight = np.rint(weight, out=weight).astype(np.int8)
