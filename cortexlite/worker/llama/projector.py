"""Turns an image or an audio clip into embeddings, with a projector (mmproj) and llama.cpp's mtmd.

mtmd splits each into chunks: slices of it, and the text tokens that go around them.
"""

import ctypes
import os
import re
import weakref
from typing import Any, NamedTuple, cast

import llama_cpp
import numpy as np

from cortexlite.ipc.errors import ModelFailure, Unservable
from cortexlite.worker.llama import devices
from cortexlite.worker.llama.backend import log_callback, recent_warnings
from cortexlite.worker.llama.context import BATCH_ROWS, MICRO_BATCH_ROWS, MediaRows
from cortexlite.worker.llama.model import LlamaModel

_TEXT_CHUNK, _AUDIO_CHUNK = 0, 2


class Extent(NamedTuple):
    """What one slice takes. With M-RoPE it has fewer positions than KV cells."""

    cells: int
    positions: int


class Projector:
    def __init__(self, path: str, model: LlamaModel, threads: int) -> None:
        try:
            from llama_cpp import mtmd_cpp
        except (OSError, RuntimeError):
            raise ModelFailure(
                "This llama-cpp-python was built without mtmd, which images and audio need. "
                "Build it again without -DLLAVA_BUILD=OFF."
            ) from None
        self._mtmd = mtmd = cast(Any, mtmd_cpp)
        mtmd.mtmd_log_set(log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.print_timings = threads, False
        card = model.placement.companions
        params.use_gpu, params.device = bool(card), devices.handle(card) if card else None
        recent_warnings.clear()
        self._handle = mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        if not self._handle:
            reason = re.sub(r"^.*error: ", "", " ".join(" ".join(recent_warnings).split()))
            raise Unservable(f"{path} is not a projector for {model.path}: {reason[:300]}")
        self._width = llama_cpp.llama_model_n_embd_inp(model.handle)
        self._axes = 4 if mtmd.mtmd_decode_use_mrope(self._handle) else 1
        self._causal = not mtmd.mtmd_decode_use_non_causal(self._handle, None)
        # Without causal attention, a slice must fit in one micro-batch.
        self.largest_slice = BATCH_ROWS if self._causal else MICRO_BATCH_ROWS

    def split(self, size: tuple[int, int], pixels: bytes | None = None) -> "Split":
        """An image's chunks. Without its RGB pixels, they can be counted but not encoded."""
        bitmap = self._mtmd.mtmd_bitmap_init(*size, pixels and _pointer(pixels))
        return self._split(bitmap, f"an image of {size[0]} by {size[1]}")

    def audio_seconds(self, file: bytes) -> float | None:
        """A clip's length, from its header. None if that cannot be read."""
        mtmd = self._mtmd
        facts, options = mtmd.mtmd_helper_media_meta(), mtmd.mtmd_helper_init_opt_default()
        if mtmd.mtmd_helper_get_media_meta(_pointer(file), len(file), options, ctypes.byref(facts)):
            return None
        return float(facts.duration)

    def split_audio(self, file: bytes) -> "Split | None":
        """A clip's chunks, in mono and at the encoder's rate. None if it cannot be decoded."""
        decode = self._mtmd.mtmd_helper_bitmap_init_from_buf
        bitmap = decode(self._handle, _pointer(file), len(file), False)
        return self._split(bitmap, "this audio") if bitmap else None

    def _split(self, bitmap: Any, described: str) -> "Split":
        mtmd = self._mtmd
        split, marker = Split(mtmd), mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        failed = mtmd.mtmd_tokenize(self._handle, split.handle, ctypes.byref(text), bitmaps, 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise ModelFailure(f"The projector cannot take {described}.")
        return split

    def encode(self, split: "Split", index: int) -> MediaRows:
        mtmd, chunk = self._mtmd, split.chunk(index)
        if mtmd.mtmd_encode_chunk(self._handle, chunk):
            raise ModelFailure("The projector failed to encode its input. Memory may be short.")
        cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._handle), (cells, self._width))
        if mtmd.mtmd_input_chunk_get_type(chunk) == _AUDIO_CHUNK:  # its cells lie as text's do
            in_turn = np.tile(np.arange(cells, dtype=np.int32), (self._axes, 1))
            return MediaRows(rows.copy(), in_turn, np.ones_like(in_turn), causal=True)
        # Positions are linear in where the slice starts, so those for starts 0 and 1 give them all.
        tables = np.empty((2, cells, 4), np.int32)
        for start, table in enumerate(tables):
            into = table.ctypes.data_as(ctypes.POINTER(mtmd.mtmd_decoder_pos))
            image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
            mtmd.mtmd_helper_image_get_decoder_pos(image, start, into)
        # mtmd gives t, x, y and z, and a batch takes y before x.
        from_0, from_1 = tables.transpose(0, 2, 1)[:, [0, 2, 1, 3][: self._axes]]
        return MediaRows(rows.copy(), from_0, from_1 - from_0, self._causal)


def _pointer(data: bytes) -> Any:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_uint8))


class Split:
    """One image's or clip's chunks: an mtmd_input_chunks."""

    def __init__(self, mtmd: Any) -> None:
        self._mtmd = mtmd
        self.handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self.handle)

    def chunk(self, index: int) -> Any:
        return self._mtmd.mtmd_input_chunks_get(self.handle, index)

    def layout(self) -> list[list[int] | Extent]:
        """For each chunk, its tokens if it is text, and its size if it is a slice."""
        mtmd = self._mtmd
        parts: list[list[int] | Extent] = []
        for chunk in map(self.chunk, range(mtmd.mtmd_input_chunks_size(self.handle))):
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == _TEXT_CHUNK:
                unused = ctypes.byref(ctypes.c_size_t())
                parts.append(mtmd.mtmd_input_chunk_get_tokens_text(chunk, unused)[:count])
            else:
                parts.append(Extent(count, mtmd.mtmd_input_chunk_get_n_pos(chunk)))
        return parts
