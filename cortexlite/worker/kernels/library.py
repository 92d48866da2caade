"""Finds the compiled kernels that this processor runs, and hooks them into llama.cpp."""

import ctypes
import hashlib
import platform
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cortexlite.worker.llama.backend import cpu_device, ggml_function, versions
from cortexlite.worker.llama.graph import type_id

FOLDER = Path(__file__).with_name("lib")
# A Python for x86-64 loads x86-64 libraries, even where Windows or a Mac emulates it on Arm.
_ARM = (
    sysconfig.get_platform().endswith("arm64")
    if sys.platform == "win32"
    else platform.machine() in ("aarch64", "arm64")
)
# Best first.
INSTRUCTION_SETS = ("i8mm", "dotprod") if _ARM else ("avx512", "avx512bw", "avxvnni", "avx2")
PINNED_BINDING, PINNED_COMMIT = "0.3.38", "f5e6915"
"""src/ggml.h copies private structs of this llama.cpp, so no other version will do."""

_SUFFIX = ".dll" if sys.platform == "win32" else ".so"


class Unusable(Exception):
    """Why our kernels cannot run. The message follows "because"."""


class KernelLibrary:
    def __init__(self, name: str, folder: Path = FOLDER) -> None:
        binding, commit = versions()
        # A build on a machine without git does not know its commit.
        if binding != PINNED_BINDING or not commit.startswith((PINNED_COMMIT, "unknown")):
            raise Unusable(
                f"they need llama-cpp-python {PINNED_BINDING} with llama.cpp {PINNED_COMMIT}, "
                f"and this is {binding} with {commit}"
            )
        self.name = name
        self._file = folder / f"{name}{_SUFFIX}"
        self.native = _open(folder, name)
        self.native.count_nodes.restype = self.native.count_batch_dependent.restype = ctypes.c_int64
        self.native.learn_codebooks(ggml_function("get_type_traits"))

    @property
    def digest(self) -> str:
        """It changes with each release of the kernels, since their last bits may."""
        return hashlib.sha256(self._file.read_bytes()).hexdigest()

    @property
    def nodes(self) -> int:
        """How many graph nodes our kernels have computed."""
        return int(self.native.count_nodes())

    @property
    def batch_dependent_nodes(self) -> int:
        """How many, in the graphs planned on this thread, may give other bits in another batch."""
        return int(self.native.count_batch_dependent())

    @contextmanager
    def in_use(self, but_for: str | None = None) -> Iterator[None]:
        """A context that this thread makes inside the block uses these kernels all its life.

        Products with weights of the type `but_for` are left to llama.cpp.
        """
        left = ctypes.byref(ctypes.c_int32(type_id(but_for))) if but_for else None
        self.native.wrap_backends(cpu_device(), True, left)
        try:
            yield
        finally:
            self.native.wrap_backends(cpu_device(), False, None)


class KernelPositions:
    """The `CellPositions` of the context that this thread made last. See src/keys.h."""

    def __init__(self, library: KernelLibrary) -> None:
        self._native = native = library.native
        native.newest_backend.restype = native.export_places.restype = ctypes.c_void_p
        self._backend = ctypes.c_void_p(native.newest_backend())

    def export(self) -> bytes:
        size = ctypes.c_size_t()
        table = self._native.export_places(self._backend, ctypes.byref(size))
        return ctypes.string_at(table, size.value)

    def adopt(self, table: bytes) -> None:
        self._native.adopt_places(self._backend, table, ctypes.c_size_t(len(table)))


def runnable(folder: Path = FOLDER) -> list[str]:
    """The instruction sets that were built and that this processor has, best first."""
    if (note := folder / "unbuilt.txt").exists():
        raise Unusable(note.read_text("utf-8"))
    processor = _open(folder, "processor")
    predicate = ctypes.CFUNCTYPE(ctypes.c_bool)  # the type of each `runs_NAME` in processor.cpp
    built = [name for name in INSTRUCTION_SETS if (folder / f"{name}{_SUFFIX}").exists()]
    return [name for name in built if predicate((f"runs_{name}", processor))()]


def _open(folder: Path, name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(folder / f"{name}{_SUFFIX}"))
    except OSError as error:
        raise Unusable(f"they cannot be loaded: {error}") from None
