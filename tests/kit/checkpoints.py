"""Tiny folders of safetensors, as transformers and PEFT save them."""

import json

import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

from tests.kit import tiny

_WIDTH = 320


def checkpoint(folder, word="Hi", **config):
    """A Llama that always says `word`: its one layer does nothing, and its head picks the token."""
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {bytes_to_unicode()[byte]: byte for byte in range(256)} | {word: 259}
    controls = enumerate(["<s>", "<|eot_id|>", "<|turn|>"], 256)
    files = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": 260,
            "hidden_size": _WIDTH,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 10,
            "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5,
        }
        | config,
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": ["Ā Ā"]},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "added_tokens": [{"id": n, "content": text, "special": True} for n, text in controls],
        },
        "tokenizer_config.json": {"eos_token": "<|eot_id|>", "chat_template": tiny.TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    head = np.zeros((260, _WIDTH))
    head[259, :259] = head[tiny.EOS, 259] = 3
    shapes = {f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (32, _WIDTH), "mlp.up_proj": (32, _WIDTH)}
    shapes |= {"mlp.down_proj": (_WIDTH, 32)}
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), _WIDTH)
    tensors = {f"model.layers.0.{name}": np.zeros(shape) for name, shape in shapes.items()}
    tensors |= {"model.embed_tokens": np.eye(260, _WIDTH), "model.norm": np.ones(_WIDTH)}
    _save(tensors | {"lm_head": head}, folder / "model.safetensors")
    return folder


def peft_adapter(folder):
    """One for `checkpoint`, which changes nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 4}')
    stem = "base_model.model.model.layers.0.self_attn.v_proj"
    tensors = {f"{stem}.lora_A": np.zeros((4, _WIDTH)), f"{stem}.lora_B": np.zeros((_WIDTH, 4))}
    _save(tensors, folder / "adapter_model.safetensors")
    return folder


def _save(tensors, path):
    save_file({f"{name}.weight": t.astype(np.float32) for name, t in tensors.items()}, path)
