"""Builds and computes small ggml graphs on the CPU, to compare our kernels with llama.cpp's."""

import ctypes
from contextlib import ExitStack
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cortexlite.worker.llama.backend import cpu_device, cpu_function, ggml, ggml_text

Tensor = ctypes.c_void_p
_GRAPH_BYTES = 2**17


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@cache
def type_id(name: str) -> int:
    """ggml's number for a type such as "Q4_K"."""
    spelled = (ggml("type_name", index, result=ctypes.c_char_p) for index in range(2**8))
    return next(index for index, text in enumerate(spelled) if text.upper() == name.encode())


def repacked_layouts() -> dict[str, ctypes.c_void_p]:
    """The buffer types that llama.cpp may copy weights into on this processor, by name."""
    pointer = ctypes.c_void_p
    listed = cpu_function("backend_dev_get_extra_bufts", ctypes.POINTER(pointer), pointer)
    found = map(pointer, takewhile(bool, listed(cpu_device())))
    return {ggml_text("backend_buft_name", layout): layout for layout in found}


def layout_for(kind: str) -> str | None:
    """The one of those that llama.cpp's loader would choose for a large matrix of this type."""
    for layout in repacked_layouts():
        with Graph() as graph:
            weights = graph.empty_in(layout, (64, 256), kind)
            product = graph.op("mul_mat", weights, graph.empty((8, 256), "F32"))
            if ggml("backend_dev_supports_op", cpu_device(), product, result=ctypes.c_bool):
                return layout
    return None


def row_bytes(kind: str, width: int) -> int:
    return int(ggml("row_size", type_id(kind), ctypes.c_int64(width), result=ctypes.c_size_t))


def quantise(values: NDArray[Any], kind: str) -> NDArray[np.uint8]:
    """The bytes of each row, as a GGUF file would hold them."""
    values = np.ascontiguousarray(values, np.float32)
    width = ctypes.c_int64(values.shape[-1])
    data = np.empty((*values.shape[:-1], row_bytes(kind, width.value)), np.uint8)
    rows = ctypes.c_int64(values.size // width.value)
    start = ctypes.c_int64(0)
    ggml("quantize_chunk", type_id(kind), values.ctypes, data.ctypes, start, rows, width, None)
    return data


class Graph(ExitStack):
    """Owns a CPU backend and tensors. Shapes are numpy's, which are ggml's in reverse."""

    def __init__(self, threads: int = 1) -> None:
        super().__init__()
        self._backend = self._own("backend_free", ggml("backend_dev_init", cpu_device(), None))
        set_threads = cpu_function("backend_set_n_threads", None, ctypes.c_void_p, ctypes.c_int)
        set_threads(self._backend, threads)

    def empty(self, shape: tuple[int, ...], kind: str) -> Tensor:
        sizes = (ctypes.c_int64 * len(shape))(*reversed(shape))
        return self.op("new_tensor", type_id(kind), len(shape), sizes)

    def tensor(self, values: NDArray[Any], kind: str = "F32") -> Tensor:
        integer = {"I32": np.int32, "I64": np.int64}.get(kind)
        data = np.ascontiguousarray(values, integer) if integer else quantise(values, kind)
        return self.holding(data, values.shape, kind)

    def holding(self, data: NDArray[Any], shape: tuple[int, ...], kind: str) -> Tensor:
        """A tensor of these bytes, which are already of that type."""
        tensor = self.empty(shape, kind)
        ctypes.memmove(ggml("get_data", tensor), data.ctypes.data, data.nbytes)
        return tensor

    def empty_in(self, layout: str, shape: tuple[int, int], kind: str) -> Tensor:
        """A matrix in one of llama.cpp's `repacked_layouts`."""
        context, (rows, width) = self._ggml_context(4096), map(ctypes.c_int64, shape)
        tensor = Tensor(ggml("new_tensor_2d", context, type_id(kind), width, rows))
        buffer = ggml("backend_alloc_ctx_tensors_from_buft", context, repacked_layouts()[layout])
        self._own("backend_buffer_free", buffer)
        return tensor

    def repacked(
        self, data: NDArray[Any], shape: tuple[int, int], kind: str, layout: str
    ) -> Tensor:
        """Such a matrix of these bytes."""
        tensor = self.empty_in(layout, shape, kind)
        span = map(ctypes.c_size_t, (0, data.nbytes))
        ggml("backend_tensor_set", tensor, data.ctypes, *span)
        return tensor

    def op(self, name: str, *arguments: Any) -> Tensor:
        """Call `ggml_NAME`. Each result is its own allocation, so a sanitizer sees overruns."""
        context = self._ggml_context(4096)
        given = [ctypes.c_float(a) if isinstance(a, float) else a for a in arguments]
        tensor = Tensor(ggml(name, context, *given))
        self._own("backend_buffer_free", ggml("backend_alloc_ctx_tensors", context, self._backend))
        return tensor

    def run(self, *results: Tensor) -> None:
        graph = Tensor(ggml("new_graph", self._ggml_context(_GRAPH_BYTES)))
        for result in results:
            ggml("build_forward_expand", graph, result)
        if status := ggml("backend_graph_compute", self._backend, graph, result=ctypes.c_int):
            raise MemoryError(f"ggml failed with status {status}")

    def compute(self, *results: Tensor) -> list[NDArray[np.float32]]:
        """The values of these F32 tensors, flat."""
        self.run(*results)
        sizes = (ggml("nbytes", result, result=ctypes.c_size_t) for result in results)
        return [
            np.frombuffer(ctypes.string_at(ggml("get_data", result), size), np.float32)
            for result, size in zip(results, sizes, strict=True)
        ]

    def _ggml_context(self, size: int) -> ctypes.c_void_p:
        return self._own("free", ggml("init", _InitParams(size, None, True)))

    def _own(self, free: str, address: int | None) -> ctypes.c_void_p:
        """A handle that is passed to `ggml_FREE` when this graph closes."""
        handle = ctypes.c_void_p(address)
        self.callback(ggml, free, handle)
        return handle
