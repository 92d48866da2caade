"""The Llama architecture's settings and tensors, in GGUF's terms."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, get_tensor_name_map

from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint, Tensor
from cortexlite.models.gguf.convert.tokenizer import write_bpe


def describe(writer: GGUFWriter, checkpoint: HubCheckpoint) -> None:
    checkpoint.require(hidden_act="silu", quantization_config=None, rope_interleaved=False)
    config, rope = checkpoint.config, _rope(checkpoint)
    if rope["rope_type"] not in ("default", "llama3"):
        raise checkpoint.refusal(f"its RoPE scaling is '{rope['rope_type']}'")
    writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    sampling = checkpoint.json("generation_config.json")
    for key, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("top_k", writer.add_sampling_top_k),
        ("min_p", writer.add_sampling_min_p),
    ):
        if sampling.get(key) is not None:
            add(sampling[key])
    write_bpe(writer, checkpoint)


def tensors(checkpoint: HubCheckpoint) -> Iterator[tuple[str, Tensor]]:
    config, rope = checkpoint.config, _rope(checkpoint)
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    if rope["rope_type"] == "llama3":
        yield "rope_freqs.weight", _llama3_factors(rope, _head_size(config))
    for name, tensor in checkpoint.tensors():
        if name.endswith("rotary_emb.inv_freq"):
            continue
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if renamed is None:
            raise checkpoint.refusal(f"it has the unknown tensor {name}")
        if ".q_proj." in name or ".k_proj." in name:
            tensor = pair_rotary_halves(tensor, _head_size(config))
        yield renamed, tensor


def _head_size(config: Any) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(checkpoint: HubCheckpoint) -> dict[str, Any]:
    config = checkpoint.config
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = config.get("rope_theta", 10000.0)
    return {"rope_type": given.get("type", "default"), "rope_theta": theta, **given}


def pair_rotary_halves(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + half. llama.cpp rotates neighbours."""
    within_head = np.arange(head_size).reshape(2, -1).T.ravel()
    heads = np.arange(0, len(tensor), head_size)
    return tensor.take((heads[:, None] + within_head).ravel(), axis=0)


def _llama3_factors(rope: dict[str, Any], head_size: int) -> Tensor:
    """Llama 3's divisor for each RoPE frequency: `factor` for low ones, down to 1 for high."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
