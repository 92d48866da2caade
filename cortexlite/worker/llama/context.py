"""A llama.cpp context: one batch in, logits or pooled vectors out, and the KV cache's edits."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from cortexlite.ipc.devices import OUT_OF_MEMORY
from cortexlite.ipc.errors import ModelFailure, Unservable
from cortexlite.ipc.loading import Load
from cortexlite.worker.llama.adapter import Adapter
from cortexlite.worker.llama.backend import recent_warnings
from cortexlite.worker.llama.model import LlamaModel, explain_failure
from cortexlite.worker.llama.threads import Threads

Floats = NDArray[np.float32]
State = NDArray[np.uint8]

# A saved state is the size of the `CellPositions` table, that table, and then llama.cpp's state.
_TABLE_SIZE = struct.Struct("<Q")
_INTS = ctypes.POINTER(ctypes.c_int32)
_ANY = -1  # llama.cpp's open end, in a range of positions
_NO_KV_SLOT = 1  # llama_decode's status when the cache has no room

BATCH_ROWS = 2048  # n_batch
MICRO_BATCH_ROWS = 512  # n_ubatch, unless the profile has a larger one
OFFLOAD_ROWS = 32  # from this many, a batch uploads the weights in host memory to a card
MAX_OUTPUTS = 128
"""Rows of logits in one batch. Each costs four bytes for every token of the vocabulary."""

_KV_TYPES = {
    "f16": llama_cpp.GGML_TYPE_F16,
    "q8_0": llama_cpp.GGML_TYPE_Q8_0,
    "q4_0": llama_cpp.GGML_TYPE_Q4_0,
}


class Run(NamedTuple):
    """Consecutive tokens of one sequence. Logits come back for the last `outputs` of them."""

    slot: int  # llama.cpp's sequence id
    position: int  # of the first token
    tokens: Sequence[int]
    outputs: int


class MediaRows(NamedTuple):
    """An encoded slice of an image or a clip, with a row for each of its KV cells.

    Placed at `start`, its cells have the positions `origin + shift * start`. Those have one axis,
    or four with M-RoPE.
    """

    embeddings: Floats
    origin: NDArray[np.int32]
    shift: NDArray[np.int32]
    causal: bool

    def part(self, start: int, end: int) -> "MediaRows":
        rows = slice(start, end)
        return MediaRows(
            self.embeddings[rows], self.origin[:, rows], self.shift[:, rows], self.causal
        )


class CacheFull(Exception):
    """llama.cpp found no cells for a batch, and has changed nothing."""


class ContextShape(NamedTuple):
    cells: int
    slots: int
    micro_batch: int = MICRO_BATCH_ROWS
    outputs: int = MAX_OUTPUTS
    force_flash_attention: bool = False  # else llama.cpp decides, by a probe
    op_offload: bool = True  # whether large batches take weights in host memory to a card
    head: bool = False  # it runs the model's multi-token-prediction head, and none of its layers


class CellPositions(Protocol):
    """Our kernels' table of each KV cell's position. It is saved and restored with the cells."""

    def export(self) -> bytes: ...

    def adopt(self, table: bytes) -> None: ...


class Context:
    def __init__(
        self, model: LlamaModel, load: Load, slots: int, shape: ContextShape | None = None
    ) -> None:
        """Without a `shape`, it has that of the load's profile."""
        self._max_length = min(load.context, model.trained_context or load.context)
        self.cells = shape.cells if shape else max(self._max_length, load.cells)
        self.slots = slots
        self.vocabulary_size = model.vocabulary.size
        self.hidden_width = model.dimensions
        self._model = model
        if not shape and (plan := load.profile):
            batches = plan.micro_batch, plan.outputs, plan.force_flash_attention
            shape = ContextShape(self.cells, slots, *batches)
        shape = shape or ContextShape(self.cells, slots)
        self.max_outputs = shape.outputs
        self._is_head = shape.head
        self._keeps_every_row = False
        self._handle = open_context(model, load, shape)
        # Every graph wakes all the threads, which have no work if the cards hold every weight.
        on_cards = load.profile and load.profile.cards and not load.profile.streams_weights
        self._threads = None if on_cards else Threads(self._handle, load.threads)
        if load.task != "generation" and llama_cpp.llama_pooling_type(self._handle) <= 0:
            raise Unservable(
                f"{model.path} does not say how to pool its tokens into one vector. "
                "Use a GGUF file that has a pooling_type."
            )
        # Only flash attention skips other sequences' cells. llama.cpp warns if it turns that off.
        # Even with it, CUDA converts every cell of a quantised cache for a batch.
        converts = bool(model.placement.cards) and load.kv_type != "f16"
        self.skips_idle_cells = not converts and not any(
            "not supported, set to disabled" in line for line in recent_warnings
        )
        self.places: CellPositions | None = None  # the owner sets it, if our kernels run
        # For DeepSeek 4, llama.cpp puts off a copy of a sequence until the next batch. By then the
        # copy would overwrite a restored checkpoint.
        architecture = model.metadata("general.architecture") or ""
        self._defers_copies = architecture.startswith("deepseek4")
        # For PLaMo 2, it mixes up the tokens and the states of a batch's sequences.
        self._mixes_sequences = architecture == "plamo2"
        self._adapter: Adapter | None = None
        self._memory: Any = llama_cpp.llama_get_memory(self._handle)  # None for an encoder
        self._max_rows = llama_cpp.llama_n_batch(self._handle)
        self._batch = _Batch(self._max_rows, slots)

    def decode(self, runs: Sequence[Run], hidden: Floats | None = None) -> Floats:
        """Decode the runs. The logits, a row for each output, are valid until the next call.

        A head also takes a `hidden` state for each token, or else zeros.
        """
        outputs = sum(run.outputs for run in runs)
        if outputs > self.max_outputs:
            raise ValueError(f"{outputs} outputs in one batch")
        if self._mixes_sequences and len(runs) > 1:
            return np.concatenate([self.decode([run]).copy() for run in runs])
        if self._is_head:
            expected = (sum(len(run.tokens) for run in runs), self.hidden_width)
            hidden = np.zeros(expected, np.float32) if hidden is None else hidden
            if hidden.shape != expected:
                raise ValueError(f"hidden states of shape {hidden.shape}")
        self._process(runs, hidden)
        shape = (outputs, self.vocabulary_size)
        if not outputs:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), shape)

    def keep_hidden(self, *, every_row: bool) -> None:
        """Keep the last layer's states: of the outputs, or of every row. A change is slow."""
        self._keeps_every_row = every_row
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, not every_row)

    def hidden(self, runs: Sequence[Run]) -> list[Floats]:
        """The states kept of each run of the last batch. They are valid until the next one."""
        counts = [len(run.tokens) if self._keeps_every_row else run.outputs for run in runs]
        shape = (sum(counts), self.hidden_width)
        states = np.empty(shape, np.float32)
        if any(counts):
            states = np.ctypeslib.as_array(
                llama_cpp.llama_get_embeddings_nextn(self._handle), shape
            )
        return np.split(states, np.cumsum(counts[:-1], dtype=int))

    def decode_media(self, slot: int, position: int, rows: MediaRows) -> None:
        positions = np.ascontiguousarray(rows.origin + rows.shift * position, np.int32)
        llama_cpp.llama_set_causal_attn(self._handle, rows.causal)
        try:
            run = Run(slot, position, [0] * len(rows.embeddings), outputs=0)  # the ids are unused
            self._process([run], rows.embeddings, positions)
        finally:
            llama_cpp.llama_set_causal_attn(self._handle, True)

    def wait(self) -> None:
        """A card works in the background, and only a batch with outputs waits for it."""
        llama_cpp.llama_synchronize(self._handle)

    def use(self, adapter: Adapter | None) -> None:
        """Apply this adapter, or none, to all that is decoded from now on."""
        if adapter != self._adapter:
            self._adapter = adapter
            chosen = [adapter] if adapter else []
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
        if any(len(tokens) > self._max_length for tokens in inputs):
            raise ValueError("an input is longer than the context")
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        self._process([Run(slot, 0, ids, len(ids)) for slot, ids in enumerate(inputs)], rows)
        vectors = (llama_cpp.llama_get_embeddings_seq(self._handle, s) for s in range(len(inputs)))
        return np.array([np.ctypeslib.as_array(vector, (width,)) for vector in vectors])

    def fork(self, source: int, target: int) -> None:
        """Copy all of slot `source` to `target`. Some kinds of cache abort on a partial copy."""
        if self._defers_copies:
            state = self.save(source, partial=False)
            if state is None or not self.restore(target, state, partial=False):
                raise ModelFailure("llama.cpp failed to copy a sequence.")
        else:
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, _ANY, _ANY)

    def state_size(self, slot: int, flags: int = 0) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._handle, slot, flags))

    def save(
        self, slot: int, *, partial: bool, on_card: bool = False, into: State | None = None
    ) -> State | None:
        """A slot's state, or None if llama.cpp fails. It is put `into` a buffer that can hold it.

        A partial state has only what cannot be truncated: a recurrent state or a sliding window.
        With `on_card` its tensors stay on the cards, until the slot is next saved that way.
        """
        flags = _state_flags(partial=partial, on_card=on_card)
        size = self.state_size(slot, flags)
        has_cells = self._model.window or not partial
        table = self.places.export() if self.places and has_cells else b""
        start = _TABLE_SIZE.size + len(table)
        if into is None or len(into) < start + size:
            into = np.empty(start + size, np.uint8)
        state = into[: start + size]
        state[:start] = np.frombuffer(_TABLE_SIZE.pack(len(table)) + table, np.uint8)
        data = state[start:].ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        written = llama_cpp.llama_state_seq_get_data_ext(self._handle, data, size, slot, flags)
        return state if written == size else None

    def restore(self, slot: int, state: State, *, partial: bool, on_card: bool = False) -> bool:
        """Load a saved state. False if there was no room: the caller must then empty the slot."""
        (table_size,) = _TABLE_SIZE.unpack_from(state.data)
        start = _TABLE_SIZE.size + table_size
        data = state[start:].ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        read = llama_cpp.llama_state_seq_set_data_ext(
            self._handle,
            data,
            len(state) - start,
            slot,
            _state_flags(partial=partial, on_card=on_card),
        )
        if self.places and table_size:
            self.places.adopt(state[_TABLE_SIZE.size : start].tobytes())
        return bool(read)

    def truncate(self, slot: int, length: int) -> None:
        """Keep a slot's first `length` positions."""
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length or _ANY, _ANY):
            raise ValueError("this model cannot drop part of a sequence")

    def first_position(self, slot: int) -> int:
        """The earliest position still held. Only a sliding window moves it past 0."""
        return int(llama_cpp.llama_memory_seq_pos_min(self._memory, slot))

    def _process(
        self, runs: Sequence[Run], rows: Floats | None, positions: NDArray[np.int32] | None = None
    ) -> None:
        count = sum(len(run.tokens) for run in runs)
        if not 0 < count <= self._max_rows:
            raise ValueError(f"{count} rows in one batch")
        if not all(0 <= run.slot < self.slots for run in runs):
            raise ValueError("a sequence id is out of range")
        batch: Any = self._batch.fill(runs, rows, positions)
        if rows is not None and not self._is_head:
            batch.token = None  # the rows stand in for the tokens
        if self._threads:
            self._threads.attach()
        with self._model.lock:
            status = llama_cpp.llama_decode(self._handle, batch)
        if status == _NO_KV_SLOT:
            raise CacheFull
        if status:
            reason = recent_warnings[-1] if recent_warnings else f"status {status}"
            # Metal runs out of memory only when it computes.
            code = "out_of_memory" if OUT_OF_MEMORY.search(" ".join(recent_warnings)) else None
            raise ModelFailure(f"llama.cpp failed to decode a batch: {reason}", code=code)


def _state_flags(*, partial: bool, on_card: bool) -> int:
    flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
    return flags | llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE if on_card else flags


def open_context(model: LlamaModel, load: Load, shape: ContextShape) -> llama_cpp.llama_context_p:
    recent_warnings.clear()
    if handle := llama_cpp.llama_init_from_model(model.handle, _params(load, shape)):
        return cast("llama_cpp.llama_context_p", handle)
    raise explain_failure(model.path)


def _params(load: Load, shape: ContextShape) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_seq_max = shape.slots
    params.op_offload = shape.op_offload
    if shape.head:
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    if shape.force_flash_attention:
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    params.n_threads = params.n_threads_batch = load.threads
    params.kv_unified = True
    params.swa_full = False  # sliding layers hold a window for each slot, plus a micro-batch
    params.no_perf = True
    # llama.cpp clips the batch to the context, and aborts if the outputs then outnumber it.
    params.n_ctx = max(shape.cells, 256)
    if load.task == "generation":
        params.n_batch, params.n_ubatch = BATCH_ROWS, shape.micro_batch
        params.n_outputs_max = shape.outputs
        params.type_k = params.type_v = _KV_TYPES[load.kv_type]
    else:
        params.embeddings = True
        params.n_batch = params.n_ubatch = params.n_ctx  # an input must not span two micro-batches
        if load.task == "rerank":
            params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
    return params


class _Batch:
    """A llama_batch over numpy arrays.

    The newer llama_batch_ext takes three calls for each token, and every call would release the
    GIL to a busy intake thread.
    """

    def __init__(self, capacity: int, slots: int) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._slot_pointers = np.zeros(capacity, np.uintp)
        self._ones = np.ones(capacity, np.int32)  # each token is in one sequence
        self._slot_ids = np.arange(slots, dtype=np.int32)
        self._slot_addresses = [self._slot_ids[slot:].ctypes.data for slot in range(slots)]
        self._of_tokens = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(_INTS),
            pos=self._positions.ctypes.data_as(_INTS),
            n_seq_id=self._ones.ctypes.data_as(_INTS),
            seq_id=self._slot_pointers.ctypes.data_as(ctypes.POINTER(_INTS)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(
        self, runs: Sequence[Run], rows: Floats | None, positions: NDArray[np.int32] | None
    ) -> llama_cpp.llama_batch:
        """If given, `rows` has one for each token, and `positions` replaces the runs' own."""
        tokens: list[int] = []
        own_positions: list[int] = []
        slots: list[int] = []
        wanted: list[bool] = []
        for run in runs:
            count = len(run.tokens)
            tokens += run.tokens
            own_positions += range(run.position, run.position + count)
            slots += [self._slot_addresses[run.slot]] * count
            wanted += [False] * (count - run.outputs) + [True] * run.outputs
        end = len(tokens)
        self._tokens[:end], self._positions[:end] = tokens, own_positions
        self._slot_pointers[:end], self._outputs[:end] = slots, wanted
        batch: Any = llama_cpp.llama_batch.from_buffer_copy(self._of_tokens)
        batch.n_tokens = end
        if rows is not None:
            batch.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        if positions is not None:
            batch.pos = positions.ctypes.data_as(_INTS)
        return cast("llama_cpp.llama_batch", batch)
