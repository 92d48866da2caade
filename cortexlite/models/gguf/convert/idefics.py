"""SmolVLM, which is Idefics 3: a Llama, and a SigLIP encoder that becomes its projector."""

import re
from collections.abc import Iterator

from gguf import GGUFWriter

from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint, Tensor

_ENCODER = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "modality_projection.proj": "mm.model.fc",
}
_LAYER = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def text_model(checkpoint: HubCheckpoint) -> HubCheckpoint:
    text = checkpoint.part("text_config", {"model.text_model.": "model.", "lm_head.": "lm_head."})
    text.require(model_type="llama", use_resampler=False, qk_layer_norms=False)
    return text


def encoder(checkpoint: HubCheckpoint) -> HubCheckpoint:
    return checkpoint.part("vision_config", {"model.vision_model.": "", "model.connector.": ""})


def describe(writer: GGUFWriter, checkpoint: HubCheckpoint) -> None:
    vision, preprocessor = encoder(checkpoint), checkpoint.json("preprocessor_config.json")
    vision.require(hidden_act="gelu_pytorch_tanh", num_channels=3)
    config = vision.config
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(checkpoint.config["text_config"]["hidden_size"])
    writer.add_vision_image_size(config["image_size"])
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config["intermediate_size"])
    writer.add_vision_block_count(config["num_hidden_layers"])
    writer.add_vision_head_count(config["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(config["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_projector_scale_factor(checkpoint.config["scale_factor"])
    writer.add_vision_image_mean(preprocessor["image_mean"])
    writer.add_vision_image_std(preprocessor["image_std"])
    writer.add_uint32("clip.vision.preproc_image_size", preprocessor["size"]["longest_edge"])


def tensors(checkpoint: HubCheckpoint) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in encoder(checkpoint).tensors():
        stem, _, suffix = name.rpartition(".")
        layer = re.fullmatch(r"encoder\.layers\.(\d+)\.(.*)", stem)
        if layer and layer[2] in _LAYER:
            yield f"v.blk.{layer[1]}.{_LAYER[layer[2]]}.{suffix}", tensor
        elif stem in _ENCODER:
            yield f"{_ENCODER[stem]}.{suffix}", tensor
        else:
            raise checkpoint.refusal(f"it has the unknown tensor {name}")
