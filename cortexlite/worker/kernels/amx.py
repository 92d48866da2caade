"""Times llama.cpp's AMX products against ours, since we have no set for those instructions."""

import time
from collections.abc import Mapping

import numpy as np

from cortexlite.worker.kernels.library import KernelLibrary
from cortexlite.worker.llama.graph import Graph, Tensor, quantise, repacked_layouts, type_id

LAYOUT = "AMX"
_TYPES = ("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")  # that it takes
_ROWS, _DEPTH, _TOKENS, _ROUNDS = 2048, 2048, 128, 5
_CLEARLY = 1.1  # a tie goes to ours, which keep a seed's result under load


def amx_is_faster(library: KernelLibrary, weights: Mapping[int, int], threads: int) -> bool:
    """At a prefill, on the type that most of these weights have."""
    if LAYOUT not in repacked_layouts():
        return False
    commonest = max(weights, key=weights.__getitem__, default=None)
    kinds = [kind for kind in _TYPES if type_id(kind) == commonest]
    if not kinds:
        return False
    ours, theirs = seconds(library, kinds[0], threads)
    return theirs * _CLEARLY < ours


def seconds(library: KernelLibrary, kind: str, threads: int) -> tuple[float, float]:
    """The best times of our product and of llama.cpp's, over a few interleaved rounds."""
    row = np.sin(np.arange(_DEPTH))
    data, shape = np.tile(quantise(row, kind), (_ROWS, 1)), (_ROWS, _DEPTH)
    with library.in_use():
        ours = Graph(threads)
    with ours, Graph(threads) as theirs:
        x = ours.tensor(np.tile(row, (_TOKENS, 1)))
        own = ours.op("mul_mat", ours.holding(data, shape, kind), x)
        other = theirs.op("mul_mat", theirs.repacked(data, shape, kind, LAYOUT), x)
        rounds = [(_time(ours, own), _time(theirs, other)) for _ in range(_ROUNDS)]
    return min(own for own, _ in rounds), min(other for _, other in rounds)


def _time(graph: Graph, result: Tensor) -> float:
    began = time.perf_counter()
    graph.run(result)
    return time.perf_counter() - began
