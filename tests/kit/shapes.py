"""Stand-ins: files with the shapes and types of real models, and holes or noise for weights."""

import os
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np

from cortexlite.worker.llama.graph import quantise
from tests.kit import tiny


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    vocabulary: int
    settings: dict
    block: Callable  # from a layer's number to its tensors' shapes
    tied: bool = True  # whether the output uses the token embeddings
    quant: str = "Q4_K_M"  # or Q3_K_M, IQ4_XS or MXFP4


def _settings(feed, heads, kv_heads, head=128):
    sizes = {"head_count": heads, "head_count_kv": kv_heads}
    sizes |= {"key_length": head, "value_length": head}
    return {"feed_forward_length": feed} | {f"attention.{key}": n for key, n in sizes.items()}


def _attention(width, heads, kv_heads, head=128):
    shapes = {"attn_q": (heads * head, width), "attn_output": (width, heads * head)}
    return shapes | dict.fromkeys(("attn_k", "attn_v"), (kv_heads * head, width))


def _feed(width, feed, experts=None):
    wide = {"ffn_gate": (feed, width), "ffn_up": (feed, width), "ffn_down": (width, feed)}
    return {f"{name}_exps": (experts, *shape) for name, shape in wide.items()} if experts else wide


def _norms(width, *names):
    return {f"{name}_norm": (width,) for name in names}


def _llama(layer):
    return _attention(3072, 24, 8) | _feed(3072, 8192) | _norms(3072, "attn", "ffn")


def _qwen3_coder(layer):
    norms = _norms(2048, "attn", "ffn") | _norms(128, "attn_q", "attn_k")
    return _attention(2048, 32, 4) | _feed(2048, 768, 128) | norms | {"ffn_gate_inp": (128, 2048)}


def _gpt_oss(layer):
    matrices = _attention(2880, 64, 8, 64) | _feed(2880, 2880, 32) | {"ffn_gate_inp": (32, 2880)}
    biases = {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}
    return matrices | biases | _norms(2880, "attn", "post_attention") | {"attn_sinks": (64,)}


def _gemma3(layer):
    norms = _norms(5376, "attn", "ffn", "post_attention", "post_ffw")
    return _attention(5376, 32, 16) | _feed(5376, 21504) | norms | _norms(128, "attn_q", "attn_k")


def _qwen35(layer):
    common = _feed(2560, 9216) | _norms(2560, "attn", "post_attention")
    if layer % 4 == 3:
        gated = {"attn_q": (2 * 16 * 256, 2560)}
        return common | _attention(2560, 16, 4, 256) | gated | _norms(256, "attn_q", "attn_k")
    delta_net = {"attn_qkv": (8192, 2560), "attn_gate": (4096, 2560), "ssm_out": (2560, 4096)}
    delta_net |= {"ssm_conv1d": (8192, 4), "ssm_dt.bias": (32,), "ssm_a": (32,), "ssm_norm": (128,)}
    return common | delta_net | dict.fromkeys(("ssm_alpha", "ssm_beta"), (32, 2560))


_EXPERTS = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
_WINDOW = {"attention.sliding_window": 1024}
_DELTA_NET = {"ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.state_size": 128}
_DELTA_NET |= {"ssm.time_step_rank": 32, "ssm.group_count": 16}
_DELTA_NET |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
_GPT_OSS = {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
_GPT_OSS |= {"attention.sliding_window": 128, "rope.freq_base": 150000.0}
_GPT_OSS |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
_GPT_OSS |= {"rope.scaling.original_context_length": 4096} | _settings(2880, 64, 8, 64)
MODELS = {
    "gpt-oss-20b": Shape(
        "gpt-oss", 24, 2880, 201088, _GPT_OSS, _gpt_oss, tied=False, quant="MXFP4"
    ),
    "llama3.2-3b": Shape("llama", 28, 3072, 128256, _settings(8192, 24, 8), _llama),
    "qwen3-coder-30b": Shape(
        "qwen3moe", 48, 2048, 151936, _settings(6144, 32, 4) | _EXPERTS, _qwen3_coder, tied=False
    ),
    "gemma3-27b": Shape("gemma3", 62, 5376, 262144, _settings(21504, 32, 16) | _WINDOW, _gemma3),
    "qwen3.5-4b": Shape(
        "qwen35", 32, 2560, 248320, _settings(9216, 16, 4, 256) | _DELTA_NET, _qwen35
    ),
}


def _type(name, shape, model):
    """The type that llama.cpp's quantiser gives this tensor."""
    if len(shape) == 1 or name.endswith("bias") or "conv1d" in name or "gate_inp" in name:
        return "F32"
    if model.quant == "MXFP4":
        return "MXFP4" if name.endswith("exps") else "Q8_0"
    usual = model.quant.removesuffix("_M")
    if not name.startswith("blk."):
        return "Q6_K" if name == "output" or model.tied else usual
    _, layer, part = name.split(".", 2)
    sensitive = part.startswith(("attn_v", "attn_qkv", "ffn_down"))
    if model.quant == "Q3_K_M" and (sensitive or part == "attn_output"):
        return "Q4_K"
    layer, eighth = int(layer), max(1, model.layers // 8)
    favoured = not eighth <= layer < model.layers - eighth or (layer - eighth) % 3 == 2
    return "Q6_K" if model.quant == "Q4_K_M" and favoured and sensitive else usual


@cache
def _pool(kind, spread):
    """Quantised blocks of normal numbers. Sampling these is far quicker than quantising more."""
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    return quantise(np.random.default_rng(0).normal(0, spread, (2**19 // size, size)), kind)


def _noise(part, shape, kind, model, random):
    if part == "output_norm":  # else a tied head echoes its input, and the logits are flat
        return random.choice(np.float32([-5, 5]), shape)
    if part.endswith(("norm", "ssm_a")):
        return np.full(shape, 1 if part.endswith("norm") else -0.1, np.float32)
    # Large embeddings keep tokens apart, so that a mixture spreads them over all its experts.
    large = (part == "token_embd" and not model.tied) or "conv1d" in part
    pool = _pool(kind, 1.0 if large else 0.02)
    blocks = pool[random.integers(len(pool), size=np.prod(shape) * len(pool) // 2**19)]
    if part in ("token_embd", "output"):  # llama-server fails a reply that is not UTF-8
        blocks.reshape(shape[0], -1)[128:256] = 0
    return blocks


def quarter(name):
    """The changes that leave a quarter of a model's layers and of its vocabulary."""
    return {"layers": MODELS[name].layers // 4, "vocabulary": MODELS[name].vocabulary // 4}


def with_head(name, **changes):
    """The changes that add a multi-token-prediction head, whose block is like the fourth layer."""
    model = MODELS[name]._replace(**changes)
    head = model.block(3) | {"nextn.eh_proj": (model.width, 2 * model.width)}
    head |= dict.fromkeys(("nextn.enorm", "nextn.hnorm"), (model.width,))
    return changes | {
        "layers": model.layers + 1,
        "settings": model.settings | {"nextn_predict_layers": 1},
        "block": lambda layer: head if layer == model.layers else model.block(layer),
    }


def write(path, name, *, weights=False, **changes):
    """`changes` may give it fewer `layers`, or a smaller `vocabulary`, which loads sooner.

    With `weights` they are random. Without, they are a hole in the file, which takes no space.
    """
    model = MODELS[name]._replace(**changes)
    settings = model.settings | {"context_length": 131072, "block_count": model.layers}
    words = [f" w{n:x}".encode() for n in range(model.vocabulary - 259)]
    writer = tiny.writer_for(
        path, model.architecture, settings | {"embedding_length": model.width}, words
    )
    shapes = {"token_embd": (model.vocabulary, model.width), "output_norm": (model.width,)}
    if not model.tied:
        shapes["output"] = shapes["token_embd"]
    for layer in range(model.layers):
        shapes |= {f"blk.{layer}.{part}": shape for part, shape in model.block(layer).items()}
    total = 0
    for part, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[_type(part, shape, model)]
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        tensor = part if part.endswith(("bias", "ssm_a")) else f"{part}.weight"
        writer.add_tensor_info(tensor, shape, np.float32, size, kind)
        total += size + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END) + total
        random = np.random.default_rng(0)
        for part, shape in shapes.items() if weights else ():
            file.write(bytes(-file.tell() % 32))
            file.write(_noise(part, shape, _type(part, shape, model), model, random))
        file.truncate(end)
    return path
