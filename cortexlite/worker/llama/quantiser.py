"""llama.cpp's own quantiser."""

import ctypes
import os
import re
from collections.abc import Callable

import llama_cpp

from cortexlite.ipc.errors import CortexliteError, InvalidInput, NoSpace
from cortexlite.ipc.loading import Quantise
from cortexlite.worker.llama.backend import recent_warnings, watch_log

_BUFFER_BYTES = 2**29  # llama.cpp's default is 8 GiB
_TENSOR_BEGUN = re.compile(r"\[ *(\d+)/ *(\d+)\]")


def quantise(order: Quantise, report: Callable[[int, int], None]) -> None:
    """`report` is given the tensors that are done, and all that there are."""

    def follow(line: str) -> None:  # only the log tells its progress
        if begun := _TENSOR_BEGUN.match(line):
            report(int(begun[1]) - 1, int(begun[2]))

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{order.kind}")
    params.allow_requantize, params.max_buf_size = True, _BUFFER_BYTES
    paths = os.fsencode(order.source), os.fsencode(order.target)
    with watch_log(follow):
        failed = llama_cpp.llama_model_quantize(*paths, ctypes.byref(params))
    if failed:
        raise _failure(order, recent_warnings[-1] if recent_warnings else "it gave no reason")


def _failure(order: Quantise, reason: str) -> CortexliteError:
    if "iostream" in reason:  # which is all that C++ says of a failed write
        return NoSpace(f"The disk is full: {order.target} could not be written.")
    return InvalidInput(f"llama.cpp could not quantise {order.source}: {reason}")
