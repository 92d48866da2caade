"""Decides whether a model runs on our kernels or on llama.cpp's."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.loading import Kernels
from cortexlite.worker.kernels.check import WEIGHT_TYPES, check
from cortexlite.worker.kernels.library import KernelLibrary, Unusable, runnable
from cortexlite.worker.llama.graph import type_id

# The types that llama.cpp repacks on x86, and that our kernels do not take.
_FASTER_REPACKED = ("Q2_K", "IQ4_NL")


@dataclass(frozen=True)
class KernelChoice:
    library: KernelLibrary | None = None  # None for llama.cpp's kernels
    fallback: str | None = None  # why ours do not run, when nobody turned them off

    @property
    def name(self) -> str:
        return self.library.name if self.library else "llama"

    def in_use(self) -> AbstractContextManager[None]:
        return self.library.in_use() if self.library else nullcontext()

    def repacks(self, weights: Mapping[int, int]) -> bool:
        """Whether llama.cpp should copy weights into its own layout, which ours cannot read.

        It is one setting for a whole model, so it goes by how many weights have each type.
        """
        theirs, ours = (
            sum(weights.get(type_id(name), 0) for name in names)
            for names in (_FASTER_REPACKED, WEIGHT_TYPES)
        )
        return not self.library or theirs > ours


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
