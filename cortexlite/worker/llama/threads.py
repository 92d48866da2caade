"""Keeps llama.cpp's threads alive between graphs. Without OpenMP it would start them for each."""

import ctypes
import threading
from functools import cache

import llama_cpp

from cortexlite.worker.llama.backend import cpu_function


class _Params(ctypes.Structure):  # ggml_threadpool_params
    _fields_ = (
        ("cpumask", ctypes.c_bool * 512),
        ("n_threads", ctypes.c_int),
        ("prio", ctypes.c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )


_POLL = 1  # idle threads spin for a few milliseconds at most, and not for ggml's fifty times that


class Threads:
    """A context's threads. Contexts that take turns share them, since idle ones spin."""

    def __init__(self, context: llama_cpp.llama_context_p, count: int) -> None:
        self._context, self._count = ctypes.c_void_p(context), count
        self._caller: int | None = None

    def attach(self) -> None:
        """Called before each batch, by the thread that decodes it."""
        if self._caller != threading.get_ident():
            self._caller = threading.get_ident()
            pool = _pool(self._caller, self._count)
            llama_cpp.llama_cpp._lib.llama_attach_threadpool(self._context, pool, pool)


@cache
def _pool(_caller: int, count: int) -> ctypes.c_void_p:
    params = ctypes.byref(_Params(n_threads=count, poll=_POLL))
    return ctypes.c_void_p(cpu_function("threadpool_new", ctypes.c_void_p, ctypes.c_void_p)(params))
