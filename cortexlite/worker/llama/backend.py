"""The llama.cpp library itself: its log, and raw calls into ggml."""

import ctypes
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llama_cpp

_WARNING, _ERROR = 3, 4  # ggml_log_level
_CPU = 0  # ggml_backend_dev_type

recent_warnings: deque[str] = deque(maxlen=50)
"""llama.cpp's latest warnings and errors. A failed call gives its reason nowhere else."""


_watchers: list[Callable[[str], None]] = []


@contextmanager
def watch_log(watcher: Callable[[str], None]) -> Iterator[None]:
    """Pass on all that llama.cpp logs inside this block, at any level."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


@contextmanager
def capture_log() -> Iterator[list[str]]:
    lines: list[str] = []
    with watch_log(lines.append):
        yield lines


def _record(level: int, text: bytes, _: object) -> None:
    if _watchers:
        _watchers[-1](text.decode(errors="replace"))
    if level in (_WARNING, _ERROR):
        recent_warnings.append(text.decode(errors="replace").strip())


log_callback = llama_cpp.llama_log_callback(_record)
llama_cpp.llama_log_set(log_callback, ctypes.c_void_p(0))


def _explain_abort(message: bytes) -> None:
    """The server shows the last line of stderr. A GPU backend gives its reason only in the log."""
    said = re.sub(r"^\S+:\d+: ", "", message.decode(errors="replace"))
    earlier = [line for line in recent_warnings if "error" in line.lower()][-2:]
    os.write(2, f"{' '.join(' '.join([said, *earlier]).split())}\n".encode())


def features() -> str:
    return str(llama_cpp.llama_print_system_info().decode().strip(" |"))


def cpu_device() -> ctypes.c_void_p:
    return ctypes.c_void_p(ggml("backend_dev_by_type", _CPU))


def cpu_function(name: str, result: Any, *parameters: Any) -> Any:
    """`ggml_NAME` of the CPU backend, which gives out its functions only by their address."""
    registry = ctypes.c_void_p(ggml("backend_dev_backend_reg", cpu_device()))
    address = ggml("backend_reg_get_proc_address", registry, f"ggml_{name}".encode())
    return ctypes.CFUNCTYPE(result, *parameters)(address)


def has_module(name: str) -> bool:
    """Whether a portable build has this backend, which may have failed to load."""
    return _PORTABLE and any(llama_cpp.llama_cpp._base_path.glob(f"*ggml-{name}.*"))


def versions() -> tuple[str, str]:
    """The binding's version, and the commit of the llama.cpp that it has loaded."""
    return llama_cpp.__version__, ggml_text("commit")


def ggml(name: str, *arguments: Any, result: Any = ctypes.c_void_p) -> Any:
    """Call `ggml_NAME`. The binding does not wrap ggml."""
    return _function(f"ggml_{name}", result)(*arguments)


def ggml_text(name: str, *arguments: Any) -> str:
    return str(ggml(name, *arguments, result=ctypes.c_char_p).decode())


def ggml_function(name: str) -> Any:
    """`ggml_NAME` itself, to pass to native code."""
    return _function(f"ggml_{name}", ctypes.c_void_p)


@cache
def _function(name: str, result: Any) -> Any:
    # A wheel may have several copies of each library. On POSIX, a lookup in libllama also searches
    # the copies that it has loaded, so it goes first. Windows needs each library by name.
    libraries = map(_library, ("llama", "ggml-base", "ggml"))
    function = next(library[name] for library in libraries if hasattr(library, name))
    function.restype = result
    return function


@cache
def _library(name: str) -> Any:
    binding: Any = llama_cpp.llama_cpp
    return binding.load_shared_library(name, binding._base_path)


_abort_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_explain_abort)
ggml("set_abort_callback", _abort_callback)
_PORTABLE = not cpu_device()  # such a build has a module for each kind of processor and of card
if _PORTABLE:
    ggml("backend_load_all_from_path", os.fsencode(llama_cpp.llama_cpp._base_path))
llama_cpp.llama_backend_init()
