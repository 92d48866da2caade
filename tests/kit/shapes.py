"""Stand-ins: files with the shapes and types of real models, and holes for their weights."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from tests.kit import tiny


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    vocabulary: int
    settings: dict
    block: Callable  # from a layer's number to its tensors' shapes
    tied: bool = True  # whether the output uses the token embeddings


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
MODELS = {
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
    """Q4_K_M: some tensors get more bits in the first and last eighth, and in every third layer."""
    if len(shape) == 1 or "conv1d" in name or "gate_inp" in name:
        return "F32"
    if not name.startswith("blk."):
        return "Q6_K" if name == "output" or model.tied else "Q4_K"
    _, layer, part = name.split(".")
    layer, eighth = int(layer), model.layers // 8
    favoured = not eighth <= layer < model.layers - eighth or (layer - eighth) % 3 == 2
    return "Q6_K" if favoured and part.startswith(("attn_v", "attn_qkv", "ffn_down")) else "Q4_K"


def write(path, name, **changes):
    """`changes` may give it fewer `layers`, or a smaller `vocabulary`, which loads sooner."""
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
        file.truncate(path.stat().st_size + total)
    return path
