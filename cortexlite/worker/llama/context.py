"""A llama.cpp context: one batch in, logits or pooled vectors out, and the KV cache's edits."""

import ctypes
import re
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.loading import Load
from cortexlite.worker.llama.adapter import Adapter
from cortexlite.worker.llama.backend import capture_log, recent_warnings
from cortexlite.worker.llama.model import LlamaModel, explain_failure

Floats = NDArray[np.float32]
State = NDArray[np.uint8]

_COUNT = struct.Struct("<Q")  # a state opens with this many bytes of `CellPositions`

BATCH_ROWS = 2048
MICRO_BATCH_ROWS = 512
MAX_OUTPUTS = 128
"""Rows of logits in one batch. Each costs four bytes for every token of the vocabulary."""

_KV_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}


class Run(NamedTuple):
    """Consecutive tokens of one sequence. Logits come back for the last `outputs` of them."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int


class ImageRows(NamedTuple):
    """An encoded slice. Its cells' positions are `origin + shift * start`, on one axis or four."""

    embeddings: Floats
    origin: NDArray[np.int32]
    shift: NDArray[np.int32]
    causal: bool


class CacheFull(Exception):
    """llama.cpp found no cells for a batch, and has changed nothing."""


class ContextMemory(NamedTuple):
    """A context's memory, in bytes."""

    cache: int
    compute: int


class CellPositions(Protocol):
    """What our kernels know of each cell's position, which must travel with the cell."""

    def export(self) -> bytes: ...

    def adopt(self, table: bytes) -> None: ...


def measure(dry_run: LlamaModel, load: Load, cells: int, slots: int) -> ContextMemory:
    """llama.cpp gives these sizes only to C++ and to its log."""
    with capture_log() as log:
        llama_cpp.llama_free(_open(dry_run, load, cells, slots))

    def total(pattern: str) -> int:
        found = (re.search(pattern + r" size = +([\d.]+) MiB", line) for line in log)
        return round(2**20 * sum(float(size[1]) for size in found if size))

    return ContextMemory(total("[:,]"), total("compute buffer"))


class Context:
    def __init__(self, model: LlamaModel, load: Load, slots: int) -> None:
        self._longest = min(load.context, model.trained_context or load.context)
        self.cells = max(self._longest, load.cells)
        handle = _open(model, load, self.cells, slots)
        if load.task != "generation" and llama_cpp.llama_pooling_type(handle) <= 0:
            raise ModelFailure(
                f"{model.path} does not say how to pool its tokens into one vector. "
                "Use a GGUF file that has a pooling_type."
            )
        self.places: CellPositions | None = None
        # Its own copy waits for the next batch, and would then undo a restored checkpoint.
        self._copies_late = (model.metadata("general.architecture") or "").startswith("deepseek4")
        self._windowed = bool(model.window)
        self._adapter: Adapter | None = None
        self.slots = slots
        self.skips_idle_cells = not any(
            "not supported, set to disabled" in c for c in recent_warnings
        )
        self._handle = handle
        self._lock = model.lock
        self._memory = llama_cpp.llama_get_memory(handle)
        self._vocabulary_size = model.vocabulary.size
        self._max_rows = llama_cpp.llama_n_batch(handle)
        self._batch = _Batch(self._max_rows, slots)

    def decode(self, runs: Sequence[Run]) -> Floats:
        """Decode the runs. The logits, a row for each output, are valid until the next call."""
        outputs = sum(run.outputs for run in runs)
        if outputs > MAX_OUTPUTS:
            raise ValueError(f"{outputs} outputs in one batch")
        self._process(runs, None)
        if not outputs:
            return np.empty((0, self._vocabulary_size), np.float32)
        logits = llama_cpp.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(logits, (outputs, self._vocabulary_size))

    def decode_image(self, slot: int, position: int, rows: ImageRows) -> None:
        positions = np.ascontiguousarray(rows.origin + rows.shift * position, np.int32)
        llama_cpp.llama_set_causal_attn(self._handle, rows.causal)
        try:
            run = Run(slot, position, [0] * len(rows.embeddings), 0)
            self._process([run], rows.embeddings, positions)
        finally:
            llama_cpp.llama_set_causal_attn(self._handle, True)

    def use(self, adapter: Adapter | None) -> None:
        """Apply this adapter, or none, to all that is decoded from now on."""
        if adapter is not self._adapter:
            self._adapter, chosen = adapter, [adapter] if adapter else []
            weights = (ctypes.c_void_p * 1)(*(one.weights for one in chosen))
            scales = (ctypes.c_float * 1)(*(one.scale for one in chosen))
            pointer: Any = ctypes.cast(
                weights, ctypes.POINTER(llama_cpp.llama_adapter_lora_p_ctypes)
            )
            llama_cpp.llama_set_adapters_lora(self._handle, pointer, len(chosen), scales)

    def pool(
        self, inputs: Sequence[Sequence[int]], width: int, rows: Floats | None = None
    ) -> Floats:
        """One pooled vector for each input. `rows` stands in for the tokens' own embeddings."""
        if any(len(tokens) > self._longest for tokens in inputs):
            raise ValueError("an input is longer than the context")
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        self._process([Run(slot, 0, ids, len(ids)) for slot, ids in enumerate(inputs)], rows)
        vectors = (llama_cpp.llama_get_embeddings_seq(self._handle, s) for s in range(len(inputs)))
        return np.array([np.ctypeslib.as_array(vector, (width,)) for vector in vectors])

    def fork(self, source: int, target: int) -> None:
        """Give `target` all of `source`. Some kinds of memory abort if asked for a part."""
        assert self._memory
        if not self._copies_late:
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
            return
        state = self.save(source, partial=False)
        if state is None or not self.restore(target, state, partial=False):
            raise ModelFailure("llama.cpp failed to copy a sequence.")

    def save(self, slot: int, *, partial: bool, limit: int = sys.maxsize) -> State | None:
        """A slot's state, if within the limit. The partial one is what cannot be cut short."""
        size = llama_cpp.llama_state_seq_get_size_ext(self._handle, slot, partial)
        if size > limit:
            return None
        table = self.places.export() if self.places and (self._windowed or not partial) else b""
        state = np.empty(_COUNT.size + len(table) + size, np.uint8)
        state[: len(state) - size] = np.frombuffer(_COUNT.pack(len(table)) + table, np.uint8)
        own = state[len(state) - size :].ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        written = llama_cpp.llama_state_seq_get_data_ext(self._handle, own, size, slot, partial)
        return state if written == size else None

    def restore(self, slot: int, state: State, *, partial: bool) -> bool:
        """False if there was no room, and then the slot must be emptied."""
        start = _COUNT.size + _COUNT.unpack_from(state.data)[0]
        own = state[start:].ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        size = len(state) - start
        read = llama_cpp.llama_state_seq_set_data_ext(self._handle, own, size, slot, partial)
        if self.places and start > _COUNT.size:
            self.places.adopt(state[_COUNT.size : start].tobytes())
        return bool(read)

    def truncate(self, slot: int, length: int) -> None:
        assert self._memory
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length or -1, -1):
            raise ValueError("this model cannot drop part of a sequence")

    def first_position(self, slot: int) -> int:
        """The earliest position still held. Only a sliding window moves it past 0."""
        assert self._memory
        return int(llama_cpp.llama_memory_seq_pos_min(self._memory, slot))

    def _process(
        self, runs: Sequence[Run], rows: Floats | None, positions: NDArray[np.int32] | None = None
    ) -> None:
        count = sum(len(run.tokens) for run in runs)
        if not 0 < count <= self._max_rows:
            raise ValueError(f"{count} rows in one batch")
        if not all(0 <= run.slot < self.slots for run in runs):
            raise ValueError("a sequence id is out of range")
        batch = self._batch.fill(runs, rows)
        if positions is not None:
            batch.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))  # type: ignore[assignment]
        with self._lock:
            status = llama_cpp.llama_decode(self._handle, batch)
        if status:
            if status == 1:
                raise CacheFull
            reason = recent_warnings[-1] if recent_warnings else f"status {status}"
            raise ModelFailure(f"llama.cpp failed to decode a batch: {reason}")


def _open(model: LlamaModel, load: Load, cells: int, slots: int) -> llama_cpp.llama_context_p:
    recent_warnings.clear()
    if handle := llama_cpp.llama_init_from_model(model.handle, _params(load, cells, slots)):
        return cast("llama_cpp.llama_context_p", handle)
    raise explain_failure(model.path)


def _params(load: Load, cells: int, slots: int) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_seq_max = slots
    params.n_threads = params.n_threads_batch = load.threads
    params.kv_unified = True
    params.swa_full = False  # a window for each slot, and one micro-batch
    params.no_perf = True
    # llama.cpp clips the batch to the context, and aborts if the outputs then outnumber it.
    params.n_ctx = max(cells, 256)
    if load.task == "generation":
        params.n_batch, params.n_ubatch = BATCH_ROWS, MICRO_BATCH_ROWS
        params.n_outputs_max = MAX_OUTPUTS
        params.type_k = params.type_v = _KV_TYPES[load.kv_type]
    else:
        params.embeddings = True
        params.n_batch = params.n_ubatch = params.n_ctx  # an input must not span two micro-batches
        if load.task == "rerank":
            params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
    return params


class _Batch:
    """A llama_batch over numpy arrays.

    Its successor, llama_batch_ext, takes three calls for each token, and every call gives up the
    GIL to whatever the intake thread is doing.
    """

    def __init__(self, capacity: int, slots: int) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._wanted = np.zeros(capacity, np.int8)
        self._slot_pointers = np.zeros(capacity, np.uintp)
        self._ones = np.ones(capacity, np.int32)
        self._slot_ids = np.arange(slots, dtype=np.int32)
        self._first_slot = self._slot_ids.ctypes.data
        ints = ctypes.POINTER(ctypes.c_int32)
        self._struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(ints),
            pos=self._positions.ctypes.data_as(ints),
            n_seq_id=self._ones.ctypes.data_as(ints),
            seq_id=self._slot_pointers.ctypes.data_as(ctypes.POINTER(ints)),
            logits=self._wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, runs: Sequence[Run], rows: Floats | None) -> llama_cpp.llama_batch:
        end = 0
        for slot, position, tokens, outputs in runs:
            start, end = end, end + len(tokens)
            self._tokens[start:end] = tokens
            self._positions[start:end] = np.arange(position, position + len(tokens))
            self._slot_pointers[start:end] = self._first_slot + slot * self._slot_ids.itemsize
            self._wanted[start:end] = 0
            self._wanted[end - outputs : end] = 1
        batch = llama_cpp.llama_batch.from_buffer_copy(self._struct)
        batch.n_tokens = end
        if rows is not None:
            batch.token = None  # type: ignore[assignment]
            batch.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))  # type: ignore[assignment]
        return batch
