"""A quick comparison of our kernels with llama.cpp's, which catches a bad build or processor."""

import numpy as np
from numpy.typing import NDArray

from cortexlite.worker.kernels.library import KernelLibrary, Unusable
from cortexlite.worker.llama.graph import Graph, Tensor, quantise, row_bytes

# The types that our kernels take. __init__.py says how to add one.
CODED_TYPES = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
WEIGHT_TYPES = (
    *("Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "Q5_0", "MXFP4", "F16", "BF16", "F32"),
    *("Q2_K", "Q3_K", "Q4_1", "Q5_1", "IQ4_NL", "IQ4_XS", *CODED_TYPES),
)
CACHE_TYPES = ("F16", "Q8_0")
_ROW_NODES = 3  # in `_rows`
_TOLERANCE = 0.03  # each side rounds activations to eight bits in its own way


def check(library: KernelLibrary) -> None:
    with library.in_use():
        ours = Graph()
    with ours, Graph() as theirs:
        x = ours.tensor(_noise(11, 256))
        products = {kind: ours.op("mul_mat", _weights(kind, ours), x) for kind in WEIGHT_TYPES}
        cases = {
            **{f"a {kind} product": product for kind, product in products.items()},
            **{f"attention over {kind}": _attention(kind, ours) for kind in CACHE_TYPES},
            "a norm, RoPE and an activation": _rows(ours),
        }
        before = library.nodes
        results = ours.compute(*cases.values())
        if library.nodes - before < len(WEIGHT_TYPES) + len(CACHE_TYPES) + _ROW_NODES:
            raise Unusable(f"the {library.name} kernels did not run in their self-check")
        for name, got, wanted in zip(cases, results, theirs.compute(*cases.values()), strict=True):
            if not np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
                raise Unusable(f"the {library.name} kernels failed their self-check on {name}")


def sample_rows(kind: str, values: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Rows as a file holds them. A codebook takes seconds to search, so its rows are just noise."""
    if kind not in CODED_TYPES:
        return quantise(values, kind)
    noise = (values.ravel() * 1e6).astype(np.int64).astype(np.uint8)
    records = noise.reshape(-1, 256)[:, : row_bytes(kind, 256)].copy()
    records[:, 1] = 0x10  # the high byte of the F16 scale, which makes that about 0.0005
    return records.reshape(*values.shape[:-1], -1)


def _weights(kind: str, graph: Graph) -> Tensor:
    return graph.holding(np.tile(sample_rows(kind, _noise(3, 256)), (11, 1)), (33, 256), kind)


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
