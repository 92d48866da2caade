"""Tiny GGUF models that llama.cpp really runs: random ones, and ones that recite a script."""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

BOS, EOS, TURN = 256, 257, 258  # ids below these are the bytes
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{% endif %}"
)
# A template with the signs of Hermes's format, which shows tools and calls.
HERMES = {
    "tokenizer.chat_template": "{# <tool_call> <args-json> <think> #}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    + TEMPLATE.replace("<|eot_id|>", "{{ m.reasoning_content }}{{ m.tool_calls }}<|eot_id|>")
}
FILL_IN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
_SPELLING = bytes_to_unicode()
_WIDTH, _HEAD, _FEED = 64, 32, 96


def writer_for(path, architecture, settings, words=(), controls=(), metadata=None, split=0):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    controls = ["<s>", "<|eot_id|>", "<|turn|>", *controls]
    tokens = [_spell(bytes([byte])) for byte in range(256)] + controls + list(map(_spell, words))
    writer.add_tokenizer_model("gpt2")

    writer.add_token_list(tokens)
    writer.add_token_types([1] * 256 + [3] * len(controls) + [1] * len(words))
    defaults = {
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.merges": ["Ā Ā"],  # llama.cpp wants one, and no test writes two NULs
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    }
    settings = {"context_length": 4096, "attention.layer_norm_rms_epsilon": 1e-5} | settings
    own = {f"{architecture}.{key}": value for key, value in settings.items()}
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in (defaults | own | (metadata or {})).items():
        if value is not None:
            adders[type(value)](key, value)
    return writer


def _write(path, architecture, settings, tensors, words, controls, metadata, split=0):
    return finish(
        path, writer_for(path, architecture, settings, words, controls, metadata, split), tensors
    )


def finish(path, writer, tensors):
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _spell(piece):
    return "".join(_SPELLING[byte] for byte in piece)


def _attention(width):
    return dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width))


def _feed_forward(width):
    wide = {"ffn_gate": (_FEED, width), "ffn_up": (_FEED, width), "ffn_down": (width, _FEED)}
    return wide | {"attn_norm": (width,), "ffn_norm": (width,)}


def _sizes(width, blocks):
    sizes = {"embedding_length": width, "block_count": blocks, "feed_forward_length": _FEED}
    return sizes | {"attention.head_count": width // _HEAD}


def scripted(path, script, controls=(), metadata=None):
    """A model that says `script`, one piece for each token, whatever its prompt is.

    Its layers do nothing, and its output matrix maps each token to the next. So no piece may
    repeat, and the prompt must not end in one.
    """
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in script]
    assert len(set(pieces)) == len(pieces)
    table = [bytes([byte]) for byte in range(256)] + [b"<s>", b"<|eot_id|>", b"<|turn|>"]
    table += [control.encode() for control in controls]
    words = [piece for piece in pieces if piece not in table]
    table += words
    ids = [table.index(piece) for piece in pieces] + [EOS]
    size, width = len(table), 320
    following = np.full(size, ids[0])
    following[ids[:-1]] = ids[1:]
    output = np.zeros((size, width))
    output[following, np.arange(size)] = 3
    tensors = {"token_embd.weight": np.eye(size, width), "output_norm.weight": np.ones(width)}
    for name, shape in (_attention(width) | _feed_forward(width)).items():
        tensors[f"blk.0.{name}.weight"] = np.zeros(shape)
    tensors["output.weight"] = output
    return _write(path, "llama", _sizes(width, 1), tensors, words, controls, metadata or {})


_DENSE = _attention(_WIDTH) | _feed_forward(_WIDTH)
_HEAD_NORMS = {"attn_q_norm": (_HEAD,), "attn_k_norm": (_HEAD,)}
_GEMMA = _DENSE | _HEAD_NORMS | {"post_attention_norm": (_WIDTH,), "post_ffw_norm": (_WIDTH,)}
_CONVOLUTION = _feed_forward(_WIDTH) | {
    "shortconv.conv": (_WIDTH, 3),
    "shortconv.in_proj": (3 * _WIDTH, _WIDTH),
    "shortconv.out_proj": (_WIDTH, _WIDTH),
}
_MAMBA = {
    "attn_norm": (_WIDTH,),
    "ssm_in": (256, _WIDTH),
    "ssm_conv1d": (128, 4),
    "ssm_conv1d.bias": (128,),
    "ssm_x": (36, 128),
    "ssm_dt": (128, 4),
    "ssm_dt.bias": (128,),
    "ssm_a": (128, 16),
    "ssm_d": (128,),
    "ssm_out": (_WIDTH, 128),
}
_STATE = {"conv_kernel": 4, "inner_size": 128, "state_size": 16, "time_step_rank": 4}
ARCHITECTURES = {
    "llama": ({}, [_DENSE, _DENSE]),
    "gemma3": (  # sliding window
        {"attention.sliding_window": 16, "attention.sliding_window_pattern": 2},
        [_GEMMA, _GEMMA],
    ),
    "lfm2": (  # hybrid
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2]},
        [_CONVOLUTION, _DENSE | _HEAD_NORMS],
    ),
    "mamba": (  # recurrent
        {f"ssm.{key}": value for key, value in _STATE.items()} | {"attention.head_count": 0},
        [_MAMBA, _MAMBA],
    ),
}


_BIASES = {f"attn_{name}.bias": (_WIDTH,) for name in "qkv"}
_EXPERTS = {f"{name}_exps": (4, *_DENSE[name]) for name in ("ffn_gate", "ffn_up", "ffn_down")}
_MIXTURE = {name: shape for name, shape in _DENSE.items() if f"{name}_exps" not in _EXPERTS}
_MIXTURE |= _EXPERTS | _HEAD_NORMS | {"ffn_gate_inp": (4, _WIDTH)}
_ROUTING = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": _FEED}
_MIXTURES = {"qwen3moe": (_ROUTING, [_MIXTURE] * 2)}
_SEEING = {"qwen2vl": ({"rope.dimension_sections": [4, 6, 6, 0]}, [_DENSE | _BIASES] * 2)}
_PLAMO_NORMS = {"ssm_dt_norm": (64,), "ssm_b_norm": (16,), "ssm_c_norm": (16,)}
_PLAMO_LAYER = dict.fromkeys(
    ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"), (64,)
)
_PLAMO_LAYER |= {"ffn_up": (2 * _FEED, _WIDTH), "ffn_down": (_WIDTH, _FEED)}
_PLAMO_MAMBA = {name: _MAMBA[name] for name in ("ssm_in", "ssm_conv1d", "ssm_out")} | _PLAMO_NORMS
_PLAMO_MAMBA |= {"ssm_x": (96, 128), "ssm_dt": (4, 64)}
_PLAMO_MAMBA |= dict.fromkeys(("ssm_dt.bias", "ssm_a", "ssm_d"), (4,))
_PLAMO_ATTENTION = {"attn_qkv": (3 * _WIDTH, _WIDTH), "attn_output": (_WIDTH, _WIDTH)}
_PLAMO_ATTENTION |= dict.fromkeys(_HEAD_NORMS, (2, _HEAD))
_PLAMO = {
    "plamo2": (
        {f"ssm.{key}": value for key, value in _STATE.items()}
        | {"ssm.group_count": 0, "attention.head_count_kv": [0, 2]},
        [_PLAMO_LAYER | _PLAMO_MAMBA, _PLAMO_LAYER | _PLAMO_ATTENTION],
    )
}
_EXPERT_BIASES = {f"{name}.bias": shape[:-1] for name, shape in _EXPERTS.items()}
_EXPERT_BIASES |= {"ffn_gate_inp.bias": (4,), "attn_output.bias": (_WIDTH,)} | _BIASES
_TWO_NORMS = dict.fromkeys(("attn_norm", "post_attention_norm"), (_WIDTH,))
_GPT_OSS = _attention(_WIDTH) | _EXPERTS | _EXPERT_BIASES | _TWO_NORMS
_GPT_OSS |= {"ffn_gate_inp": (4, _WIDTH), "attn_sinks": (2,)}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
_YARN |= {"rope.scaling.original_context_length": 128}
_QWEN35 = {name: _DENSE[name] for name in ("ffn_gate", "ffn_up", "ffn_down")} | _TWO_NORMS
_DELTA_NET = {"attn_qkv": (128, _WIDTH), "attn_gate": (64, _WIDTH), "ssm_out": (_WIDTH, 64)}
_DELTA_NET |= {"ssm_conv1d": (128, 4), "ssm_dt.bias": (2,), "ssm_a": (2,), "ssm_norm": (32,)}
_DELTA_NET |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (2, _WIDTH))
_DELTA_SIZES = _STATE | {"inner_size": 64, "state_size": 32, "time_step_rank": 2, "group_count": 1}
_GATED = _attention(_WIDTH) | _HEAD_NORMS | {"attn_q": (2 * _WIDTH, _WIDTH)}
_LATENT = _feed_forward(_WIDTH) | {"attn_q_a": (32, _WIDTH), "attn_q_b": (96, 32)}
_LATENT |= {"attn_q_a_norm": (32,), "attn_kv_a_norm": (64,), "attn_kv_a_mqa": (80, _WIDTH)}
_LATENT |= {"attn_k_b": (2, 64, 32), "attn_v_b": (2, 32, 64), "attn_output": (_WIDTH, _WIDTH)}
_LATENT_SIZES = {"q_lora_rank": 32, "kv_lora_rank": 64, "key_length": 80, "value_length": 64}
_LATENT_SIZES |= {"key_length_mla": 48, "value_length_mla": 32, "head_count_kv": 1}
_SHARED = {"shared_kv_layers": 2, "sliding_window": 48, "sliding_window_pattern": [True, False] * 3}
_SHARED |= {"key_length_swa": _HEAD, "value_length_swa": _HEAD}
# Those whose operations or caches are unlike the others'.
UNUSUAL = {
    "gpt-oss": (
        _ROUTING | {"attention.sliding_window": 16} | _YARN,
        [_GPT_OSS] * 2,
    ),
    "qwen35": (
        {f"ssm.{key}": value for key, value in _DELTA_SIZES.items()}
        | {"full_attention_interval": 2, "rope.dimension_sections": [6, 5, 5, 0]},
        [_QWEN35 | _DELTA_NET, _QWEN35 | _GATED],
    ),
    "deepseek2": (
        {f"attention.{key}": value for key, value in _LATENT_SIZES.items()}
        | {"rope.dimension_count": 16, "leading_dense_block_count": 1}
        | {"expert_shared_count": 0, "expert_feed_forward_length": _FEED},
        [_LATENT],
    ),
    "gemma4": (
        {f"attention.{key}": value for key, value in _SHARED.items()}
        | {"embedding_length_per_layer_input": 0},
        [_GEMMA] * 6,
    ),
}


def random_model(
    path, architecture="llama", controls=(), metadata=None, split=0, words=(), seed=0, change=None
):
    """`change` edits its tensors before they are written."""
    settings, blocks = (ARCHITECTURES | _MIXTURES | _SEEING | _PLAMO | UNUSUAL)[architecture]
    random = np.random.default_rng(seed)
    size = 259 + len(controls) + len(words)
    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd": (size, _WIDTH), "output": (size, _WIDTH), last_norm: (_WIDTH,)}
    if architecture == "gemma4":
        shapes["rope_freqs"] = (_HEAD // 2,)
    for index, block in enumerate(blocks):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in block.items()}
    tensors = {}
    for name, shape in shapes.items():
        tensor = 1.5 * random.normal(size=shape) / np.sqrt(shape[-1])
        if name.endswith(("norm", "rope_freqs")):
            tensor = np.ones(shape)
        elif name.endswith("ssm_a"):
            tensor = -0.1 * np.abs(tensor)
        bare = name.endswith(("bias", "ssm_a", "ssm_d"))
        if architecture == "plamo2":
            bare |= name.endswith((*_PLAMO_NORMS, "post_attention_norm", "post_ffw_norm"))
        tensors[name if bare else f"{name}.weight"] = tensor
    settings = _sizes(_WIDTH, len(blocks)) | settings
    if change:
        change(tensors)
    return _write(path, architecture, settings, tensors, words, controls, metadata or {}, split)


def projector(path, width=_WIDTH):
    """A random one of Qwen2-VL's kind. An image takes a cell for each 28 by 28 pixels."""
    writer, random, inner = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0), 64
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "qwen2vl_merger")
    sizes = {"image_size": 56, "patch_size": 14, "embedding_length": inner, "block_count": 1}
    sizes |= {"feed_forward_length": 80, "projection_dim": width, "attention.head_count": 2}
    for key, value in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("mean", "std"):
        writer.add_array(f"clip.vision.image_{key}", [0.5] * 3)
    layers = {f"v.blk.0.attn_{name}": (inner, inner) for name in ("q", "k", "v", "out")}
    layers |= {"v.blk.0.ffn_up": (80, inner), "v.blk.0.ffn_down": (inner, 80)}
    layers |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (inner,))
    layers |= {"mm.0": (4 * inner, 4 * inner), "mm.2": (width, 4 * inner)}
    tensors = {
        f"v.patch_embd.weight{n}": random.normal(size=(inner, 3, 14, 14)) / 24 for n in ("", ".1")
    }
    for name, shape in layers.items():
        weight = random.normal(size=shape) / np.sqrt(shape[-1]) if shape[1:] else np.ones(shape)
        tensors |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(shape[0])}
    return finish(path, writer, tensors)


def seeing(folder, architecture="qwen2vl"):
    """A model with its projector beside it, in a folder of their own."""
    folder.mkdir(exist_ok=True)
    projector(folder / "mmproj-F32.gguf")
    return random_model(
        folder / f"{folder.name}.gguf",
        architecture,
        controls=["<|vision_start|>", "<|vision_end|>"],
    )


def adapter(path, seed=1, width=_WIDTH, architecture="llama", rank=4):
    """Write a random LoRA adapter, and return what it adds to each of the base's tensors."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    tensors, added = {}, {}
    for name in ("blk.0.attn_q.weight", "blk.1.attn_v.weight", "blk.1.attn_output.weight"):
        a, b = random.normal(size=(rank, width)) / 8, random.normal(size=(width, rank)) / 4
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        added[name] = 8 / rank * b @ a
    finish(path, writer, tensors)
    return added
