"""Decides whether a model runs on our kernels or on llama.cpp's."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.loading import Kernels, Load
from cortexlite.worker.kernels.amx import amx_is_faster
from cortexlite.worker.kernels.check import check
from cortexlite.worker.kernels.library import KernelLibrary, Unusable, runnable


@dataclass(frozen=True)
class KernelChoice:
    library: KernelLibrary | None = None  # None for llama.cpp's kernels
    fallback: str | None = None  # why ours do not run, when nobody turned them off

    @property
    def name(self) -> str:
        return self.library.name if self.library else "llama"

    def in_use(self) -> AbstractContextManager[None]:
        return self.library.in_use() if self.library else nullcontext()

    def yields_to_amx(self, load: Load) -> bool:
        """Whether this model's products go to llama.cpp's AMX kernels, which take no experts."""
        if not self.library or load.kernels != "auto" or load.sizes.experts:
            return False
        return amx_is_faster(self.library, load.weights, load.threads)


@cache  # the dry runs and the load share one self-check
def choose(wanted: Kernels) -> KernelChoice:
    """If ours cannot run, "auto" falls back to llama.cpp's, and a named set is an error."""
    if wanted == "llama":
        return KernelChoice()
    try:
        names = [name for name in runnable() if wanted in ("auto", name)]
        if not names:
            lacking = "avx2" if wanted == "auto" else wanted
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
