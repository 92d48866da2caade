"""A quick comparison of our kernels with llama.cpp's, which catches a bad build or processor."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cortexlite.worker.kernels.library import KernelLibrary, Unusable
from cortexlite.worker.llama.graph import Graph, Tensor

# The types that our kernels take. __init__.py says how to add one.
WEIGHT_TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "Q5_0", "MXFP4", "F16", "BF16", "F32")
CACHE_TYPES = ("F16", "Q8_0")
_TOLERANCE = 0.03  # each side rounds activations to eight bits in its own way


def check(library: KernelLibrary) -> None:
    cases: dict[str, Callable[[Graph], Tensor]] = {
        **{f"a {kind} product": partial(_product, kind) for kind in WEIGHT_TYPES},
        **{f"attention over {kind}": partial(_attention, kind) for kind in CACHE_TYPES},
        "a norm, RoPE and an activation": _rows,
    }
    with library.in_use():
        ours = Graph()
    with ours, Graph() as theirs:
        for name, build in cases.items():
            before = library.nodes
            (got,) = ours.compute(build(ours))
            (wanted,) = theirs.compute(build(theirs))
            close = np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted)
            if library.nodes == before or not close:  # ours did not run, or were wrong
                raise Unusable(f"the {library.name} kernels failed their self-check on {name}")


def _product(kind: str, graph: Graph) -> Tensor:
    return graph.op("mul_mat", graph.tensor(_noise(33, 256), kind), graph.tensor(_noise(11, 256)))


def _attention(kind: str, graph: Graph) -> Tensor:
    mask = np.triu(np.full((5, 70), -np.inf), 66)
    keys, values = (graph.tensor(part, kind) for part in _noise(2, 1, 70, 64))
    queries = graph.tensor(_noise(3, 5, 64))
    return graph.op(
        "flash_attn_ext", queries, keys, values, graph.tensor(mask, "F16"), 0.25, 0.0, 0.0
    )


def _rows(graph: Graph) -> Tensor:
    x = graph.op("rms_norm", graph.tensor(_noise(5, 3, 64)), 1e-5)
    rotated = graph.op("rope", x, graph.tensor(np.arange(5) * 99, "I32"), 64, 0)
    return graph.op("swiglu_split", x, rotated)


def _noise(*shape: int) -> NDArray[np.float64]:
    """Values with no pattern. Importing numpy.random would take longer than the whole check."""
    return np.sin(np.arange(np.prod(shape), dtype=np.float64) ** 2).reshape(shape)
