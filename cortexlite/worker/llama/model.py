"""Loads a model's weights, and explains a load that fails."""

import ctypes
import os
import re
import threading
from collections.abc import Mapping
from typing import Any

import llama_cpp

from cortexlite.ipc.devices import OUT_OF_MEMORY, Placement
from cortexlite.ipc.errors import CortexliteError, NoSpace, Unservable, see
from cortexlite.worker.llama import devices
from cortexlite.worker.llama.backend import ggml, recent_warnings
from cortexlite.worker.llama.vocabulary import Vocabulary

ON_THE_CPU = Placement()


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class LlamaModel:
    """A llama_model. Only a dry run is ever closed, since a worker unloads by exiting."""

    def __init__(
        self,
        path: str,
        placement: Placement = ON_THE_CPU,
        *,
        repack: bool = True,
        vocabulary_only: bool = False,
        dry_run: bool = False,
        head: bool = False,
        metadata: Mapping[str, int | str] | None = None,
    ) -> None:
        """A `dry_run` model and its contexts take no memory. `metadata` overrides the file's.

        With `head` it also loads the blocks that predict further tokens.
        """
        params = llama_cpp.llama_model_default_params()
        self._place(params, placement)
        params.use_extra_bufts = repack
        params.vocab_only = vocabulary_only
        params.load_mtp = head
        params.kv_overrides = _metadata_overrides(metadata or {})
        if dry_run:
            params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        recent_warnings.clear()
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise explain_failure(path)
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        assert vocabulary is not None
        self.path = path
        self.placement = placement
        self.lock = threading.Lock()  # held while a batch decodes or an adapter loads
        self.handle = handle
        self.vocabulary = Vocabulary(vocabulary)
        self.trained_context = llama_cpp.llama_model_n_ctx_train(handle)
        self.window = llama_cpp.llama_model_n_swa(handle)  # of sliding-window attention, or 0
        self.dimensions = llama_cpp.llama_model_n_embd_out(handle)  # of an embedder's vectors
        self.labels = llama_cpp.llama_model_n_cls_out(handle)  # a reranker's outputs for each pair
        hybrid = llama_cpp.llama_model_is_hybrid(handle)
        self.recurrent = hybrid or llama_cpp.llama_model_is_recurrent(handle)
        self.autoregressive = not (
            llama_cpp.llama_model_has_encoder(handle) or llama_cpp.llama_model_is_diffusion(handle)
        )

    def _place(self, params: Any, placement: Placement) -> None:
        """The arrays are kept, since the model goes on pointing at them."""
        # Even an empty list is given. Without one, large batches would go to any GPU.
        self._devices = devices.handles([name for name, _ in placement.cards])
        self._split = (ctypes.c_float * llama_cpp.llama_max_devices())(
            *(count for _, count in placement.cards)
        )
        params.devices = ctypes.addressof(self._devices)
        params.tensor_split = self._split
        params.n_gpu_layers = placement.layers
        if placement.host_tensors:
            names = rf"^({'|'.join(map(re.escape, placement.host_tensors))})\.".encode()
            # As --override-tensor does. The array's second entry stays null, and ends it.
            self._overrides = (_BufferOverride * 2)(
                _BufferOverride(names, ggml("backend_cpu_buffer_type"))
            )
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)

    def dry_run_on(self, placement: Placement, *, head: bool = False) -> "LlamaModel":
        """It has no tokenizer, which is most of a dry run's time and no part of its sizes."""
        key, size = f"{self.metadata('general.architecture')}.vocab_size", self.vocabulary.size
        no_tokenizer: dict[str, int | str] = {"tokenizer.ggml.model": "none", key: size}
        padded = self.metadata(key) not in (None, str(size))  # then its tensors go by that key
        metadata = None if padded else no_tokenizer
        return LlamaModel(
            self.path, placement, repack=False, dry_run=True, head=head, metadata=metadata
        )

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)

    def template(self, name: str | None = None) -> str | None:
        source = llama_cpp.llama_model_chat_template(self.handle, name.encode() if name else None)
        return source.decode(errors="replace") if source else None

    def metadata(self, key: str) -> str | None:
        """A short metadata value, as text."""
        buffer = ctypes.create_string_buffer(256)
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if size >= 0 else None


def _metadata_overrides(metadata: Mapping[str, int | str]) -> Any:
    """The array's last entry keeps an empty key, which ends it."""
    overrides = (llama_cpp.llama_model_kv_override * (len(metadata) + 1))()
    for override, (key, value) in zip(overrides, metadata.items(), strict=False):
        override.key = key.encode()
        if isinstance(value, str):
            override.tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR
            override.value.val_str = value.encode()
        else:
            override.tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT
            override.value.val_i64 = value
    return overrides


def explain_failure(path: str) -> CortexliteError:
    """Make an error of llama.cpp's log, which is the only account of why a load failed."""
    log = " ".join(recent_warnings)
    if found := re.search(r"unknown model architecture: '(.*?)'", log):
        return Unservable(
            f"{path} has the architecture '{found[1]}', which this llama.cpp does not know. "
            "Use another model, or a newer cortexlite."
        )
    if "not within the file bounds" in log:
        return Unservable(f"{path} is cut short. Download it again.")
    if OUT_OF_MEMORY.search(log):
        return NoSpace(
            f"There is not enough memory to load {path}. "
            f"Lower --context or --gpu-layers, or choose a smaller quantisation. {see('memory')}",
            code="out_of_memory",
        )
    reason = next(
        (" ".join(line.split()) for line in recent_warnings if "error" in line or "failed" in line),
        "llama.cpp gave no reason",
    )
    return Unservable(f"{path} could not be loaded: {reason}")
