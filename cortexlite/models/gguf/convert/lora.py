"""A PEFT LoRA adapter for a Llama, in GGUF's terms."""

import re
from collections.abc import Iterator
from typing import Any

from gguf import MODEL_ARCH, GGUFWriter, get_tensor_name_map

from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint, Tensor
from cortexlite.models.gguf.convert.llama import pair_rotary_halves
from cortexlite.models.gguf.header import Header

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])(?:\.default)?\.weight")
# With any of these settings, an adapter is more than the product of two matrices.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
)


def describe(writer: GGUFWriter, adapter: HubCheckpoint, base: Header) -> None:
    config = adapter.json("adapter_config.json")
    if base.architecture != "llama":
        raise adapter.refusal(f"its base's architecture is {base.architecture}, not Llama")
    if config["peft_type"] != "LORA":
        raise adapter.refusal(f"its peft_type is {config['peft_type']}")
    for key in _UNSUPPORTED:
        if config.get(key):
            raise adapter.refusal(f"it sets {key}")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 0)  # `tensors` scales each B matrix instead


def tensors(adapter: HubCheckpoint, base: Header) -> Iterator[tuple[str, Tensor]]:
    config = adapter.json("adapter_config.json")
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, 1024)
    head = base.number("attention.key_length") or base.width // base.number("attention.head_count")
    for name, tensor in adapter.tensors():
        found = _TENSOR.fullmatch(name)
        renamed = found and names.get_name(found[1].replace("model.text_model.", "model."))
        if not found or not renamed or tensor.ndim != 2:
            raise adapter.refusal(f"its tensor {name} is no LoRA matrix of a Llama's layer")
        if found[2] == "B":
            tensor *= _scale(config, found[1], rank=tensor.shape[1])
            # If the rows are not whole heads, the adapter is for another base. Its load says so.
            if renamed.endswith(("attn_q", "attn_k")) and len(tensor) % head == 0:
                tensor = pair_rotary_halves(tensor, head)
        yield f"{renamed}.weight.lora_{found[2].lower()}", tensor


def _scale(config: Any, module: str, rank: int) -> float:
    """Alpha over the rank, or over its root with rsLoRA. A module may have its own alpha."""
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(own, config["lora_alpha"])
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
