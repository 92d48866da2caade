"""Turns one checkpoint into one GGUF file."""

import errno
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as TensorType

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.gguf.convert import bert, idefics, llama, lora
from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint, Tensor
from cortexlite.models.gguf.header import Header
from cortexlite.models.progress import Progress, Report
from cortexlite.models.weight_types import WEIGHT_TYPES

FORMAT = 1
"""Stored in each file as `cortexlite.format`."""

_IDEFICS3 = "Idefics3ForConditionalGeneration"
# transformers' class -> GGUF's architecture, its module, and the default weight type
_ARCHITECTURES = {
    "LlamaForCausalLM": ("llama", llama, "Q8_0"),
    _IDEFICS3: ("llama", llama, "Q8_0"),
    "BertModel": ("bert", bert, "F16"),
    "BertForSequenceClassification": ("bert", bert, "F16"),
}
_FILE_TYPES = {kind.name.partition("_")[2]: kind for kind in gguf.LlamaFileType}
_ALWAYS_F32 = ("position_embd.", "token_types.", "cls.", "v.patch_embd.", "v.position_embd.")


def weight_type(checkpoint: HubCheckpoint, wanted: str | None) -> str:
    """The type to convert to. It needs only config.json, so a refusal costs no download."""
    declared = (checkpoint.config.get("architectures") or ["not stated"])[0]
    if declared not in _ARCHITECTURES:
        raise checkpoint.refusal(f"its architecture is {declared}, not Llama, SmolVLM or BERT")
    _, _, default = _ARCHITECTURES[declared]
    chosen = (wanted or default).upper()
    if chosen not in WEIGHT_TYPES:
        raise InvalidInput(
            f"{checkpoint.name} has no GGUF files. It can be converted to "
            f"{', '.join(WEIGHT_TYPES)}, but not to {wanted}."
        )
    return chosen


def estimated_size(checkpoint: HubCheckpoint, kind: str) -> int:
    return int(checkpoint.parameters() * WEIGHT_TYPES[kind] / 8)


def loaded_share(checkpoint: HubCheckpoint, kind: str) -> float:
    """The converted size, for each byte of the checkpoint."""
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "float32"
    return WEIGHT_TYPES[kind] / (16 if "16" in str(stored) else 32)


def has_projector(checkpoint: HubCheckpoint) -> bool:
    return bool(checkpoint.config["architectures"][0] == _IDEFICS3)


def expected_header(checkpoint: HubCheckpoint, kind: str) -> Header:
    """As much of its conversion's header as a listing needs. It reads no weights."""
    architecture, module, _ = _ARCHITECTURES[checkpoint.config["architectures"][0]]
    config = (idefics.text_model(checkpoint) if has_projector(checkpoint) else checkpoint).config
    metadata = {
        "general.architecture": architecture,
        "general.file_type": int(_FILE_TYPES[kind]),
        f"{architecture}.block_count": config["num_hidden_layers"],
        f"{architecture}.context_length": config["max_position_embeddings"],
        f"{architecture}.embedding_length": config["hidden_size"],
    }
    if module is bert:
        metadata["bert.pooling_type"] = int(bert.pooling(checkpoint))
    elif template := checkpoint.chat_template:
        metadata["tokenizer.chat_template"] = template
    weights = {int(TensorType[re.sub("_[SML]$", "", kind)]): checkpoint.parameters()}
    return Header(metadata, tensors={}, weights=weights, fills_middle=False, shapes={})


def write_gguf(checkpoint: HubCheckpoint, kind: str, target: Path, report: Report) -> None:
    architecture, module, _ = _ARCHITECTURES[checkpoint.config["architectures"][0]]
    with _writer(checkpoint, architecture, kind, target) as writer:
        if has_projector(checkpoint):
            checkpoint = idefics.text_model(checkpoint)
        config = checkpoint.config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        module.describe(writer, checkpoint)
        _add_tensors(writer, module.tensors(checkpoint), kind, checkpoint, report)


def write_projector(checkpoint: HubCheckpoint, target: Path, report: Report) -> None:
    with _writer(checkpoint, "clip", "F16", target) as writer:
        idefics.describe(writer, checkpoint)
        _add_tensors(
            writer, idefics.tensors(checkpoint), "F16", idefics.encoder(checkpoint), report
        )


def write_adapter(folder: Path, base: Header, target: Path, report: Report) -> None:
    adapter = HubCheckpoint(folder, str(folder))
    adapter.config = {}  # the folder may also hold its base
    with _writer(adapter, base.architecture, "F32", target) as writer:
        lora.describe(writer, adapter, base)
        _add_tensors(writer, lora.tensors(adapter, base), "F32", adapter, report)


@contextmanager
def _writer(
    checkpoint: HubCheckpoint, architecture: str, kind: str, target: Path
) -> Iterator[gguf.GGUFWriter]:
    writer = gguf.GGUFWriter(target, architecture, use_temp_file=True)
    # Tensors are spooled beside the target, since the system's temporary folder may be in RAM.
    with (
        tempfile.SpooledTemporaryFile(max_size=1, dir=str(target.parent)) as writer.temp_file,
        checkpoint.refusing_odd_settings(),
    ):
        try:
            yield writer
            writer.add_name(checkpoint.name)
            writer.add_uint32("cortexlite.format", FORMAT)
            writer.add_file_type(_FILE_TYPES[kind])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        except OSError as error:
            error.errno = error.errno or errno.ENOSPC  # numpy reports a short write without one
            raise
        finally:
            writer.close()


def _add_tensors(
    writer: gguf.GGUFWriter,
    tensors: Iterable[tuple[str, Tensor]],
    kind: str,
    source: HubCheckpoint,
    report: Report,
) -> None:
    done, total = 0, source.parameters()
    for name, tensor in tensors:
        stored = _tensor_type(name, tensor, TensorType[kind])
        writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
        done += tensor.size
        report(Progress("converting", source.name, min(done, total), total))


def _tensor_type(name: str, tensor: Tensor, wanted: TensorType) -> TensorType:
    if tensor.ndim == 1 or name.startswith(_ALWAYS_F32):
        return TensorType.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return TensorType.F16 if tensor.shape[-1] % block else wanted
