"""Loads a model's LoRA adapters."""

import ctypes
import os
from typing import NamedTuple

import llama_cpp

from cortexlite.ipc.errors import Unservable
from cortexlite.ipc.loading import Companion
from cortexlite.worker.llama.backend import recent_warnings
from cortexlite.worker.llama.model import LlamaModel


class Adapter(NamedTuple):
    """One adapter at one strength."""

    weights: int  # the address of its llama_adapter_lora
    scale: float


class Adapters:
    """Each file is loaded once, on first use, and lasts as long as the model."""

    def __init__(self, model: LlamaModel) -> None:
        self._model = model
        self._weights: dict[Companion, int] = {}

    def get(self, file: Companion, scale: float) -> Adapter:
        if file not in self._weights:
            # A decode reads the model's list of adapters, which a load changes. Another intake
            # thread may load the same file while this one waits for the lock.
            with self._model.lock:
                self._weights[file] = self._weights.get(file) or self._load(file.path)
        return Adapter(self._weights[file], scale)

    def _load(self, path: str) -> int:
        recent_warnings.clear()
        handle = llama_cpp.llama_adapter_lora_init(self._model.handle, os.fsencode(path))
        if not handle:
            reason = " ".join(recent_warnings).rpartition("lora adapter: ")[2]
            raise Unservable(f"{path} is not an adapter for {self._model.path}: {reason}")
        return ctypes.cast(handle, ctypes.c_void_p).value or 0
