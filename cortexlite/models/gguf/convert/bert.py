"""BERT's settings and tensors in GGUF's terms, as an embedder or as a reranker."""

from collections.abc import Iterator

from gguf import MODEL_ARCH, GGUFWriter, PoolingType, get_tensor_name_map

from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint, Tensor
from cortexlite.models.gguf.convert.tokenizer import write_wordpiece

_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
}
# A reranker's score is classifier(tanh(pooler(CLS))), which is llama.cpp's rank pooling.
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def describe(writer: GGUFWriter, checkpoint: HubCheckpoint) -> None:
    checkpoint.require(hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    writer.add_layer_norm_eps(checkpoint.config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(pooling(checkpoint))
    writer.add_token_type_count(checkpoint.config["type_vocab_size"])
    write_wordpiece(writer, checkpoint)


def tensors(checkpoint: HubCheckpoint) -> Iterator[tuple[str, Tensor]]:
    names = get_tensor_name_map(MODEL_ARCH.BERT, checkpoint.config["num_hidden_layers"])
    for name, tensor in checkpoint.tensors():
        stem, _, suffix = name.removeprefix("bert.").rpartition(".")
        if stem in _HEAD:
            if _is_reranker(checkpoint):
                yield f"{_HEAD[stem]}.{suffix}", tensor
        elif suffix not in ("position_ids", "token_type_ids"):
            renamed = names.get_name(stem)
            if renamed is None or suffix not in ("weight", "bias"):
                raise checkpoint.refusal(f"it has the unknown tensor {name}")
            yield f"{renamed}.{suffix}", tensor


def _is_reranker(checkpoint: HubCheckpoint) -> bool:
    return bool(checkpoint.config["architectures"] == ["BertForSequenceClassification"])


def pooling(checkpoint: HubCheckpoint) -> PoolingType:
    if _is_reranker(checkpoint):
        if len(checkpoint.config.get("id2label", ())) != 1:
            raise checkpoint.refusal("it is a classifier with several labels, not a reranker")
        return PoolingType.RANK
    for module in checkpoint.json("modules.json"):
        if module["type"].rpartition(".")[2] not in ("Transformer", "Pooling", "Normalize"):
            raise checkpoint.refusal(f"it has the module {module['type']}")
    settings = checkpoint.json("1_Pooling/config.json")
    modes = [
        value if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in settings.items()
        if key.startswith("pooling_mode") and value
    ]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise checkpoint.refusal(f"its pooling is {modes or 'not stated'}, not mean or CLS")
    return _POOLINGS[modes[0]]
