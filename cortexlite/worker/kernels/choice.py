"""Decides whether a model runs on our kernels or on llama.cpp's."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.loading import Kernels
from cortexlite.worker.kernels.check import check
from cortexlite.worker.kernels.library import INSTRUCTION_SETS, KernelLibrary, Unusable, runnable


@dataclass(frozen=True)
class KernelChoice:
    library: KernelLibrary | None = None  # None for llama.cpp's kernels
    fallback: str | None = None  # why ours do not run, when nobody turned them off

    @property
    def name(self) -> str:
        return self.library.name if self.library else "llama"

    def in_use(self, but_for: str | None = None) -> AbstractContextManager[None]:
        return self.library.in_use(but_for) if self.library else nullcontext()


@cache  # the dry runs and the load share one self-check
def choose(wanted: Kernels) -> KernelChoice:
    """If ours cannot run, "auto" falls back to llama.cpp's, and a named set is an error."""
    if wanted == "llama":
        return KernelChoice()
    try:
        names = [name for name in runnable() if wanted in ("auto", name)]
        if not names:
            lacking = INSTRUCTION_SETS[-1] if wanted == "auto" else wanted
            raise Unusable(f"this processor or build lacks {lacking}")
        library = KernelLibrary(names[0])
        check(library)
    except Unusable as reason:
        if wanted != "auto":
            raise InvalidInput(
                f"The {wanted} kernels cannot run, because {reason}. Leave --kernels out."
            ) from None
        return KernelChoice(fallback=str(reason))
    return KernelChoice(library)
