import os
from pathlib import Path

import gguf
import numpy as np
import pytest

from cortexlite.worker.kernels.check import sample_rows
from cortexlite.worker.kernels.library import FOLDER, KernelLibrary, runnable
from cortexlite.worker.llama.graph import Graph

BUILD = Path(os.environ.get("TEST_KERNELS", FOLDER))  # another build, such as a sanitized one


@pytest.fixture(scope="session", params=runnable(BUILD))
def library(request):
    """Each instruction set that this processor has."""
    return KernelLibrary(request.param, BUILD)


@pytest.fixture
def ours(library):
    """Compute what `build(graph)` returns, and require that our kernels took `nodes` nodes."""

    def compute(build, threads=1, nodes=1):
        with library.in_use(), Graph(threads) as graph:
            results = build(graph)
            before = library.nodes
            values = graph.compute(*results) if type(results) is list else graph.compute(results)[0]
            assert library.nodes - before == nodes
            return values

    return compute


@pytest.fixture(scope="session")
def stored():
    """Values as a type holds them, in float64, by the gguf package's own dequantisers."""
    return lambda values, kind: gguf.dequantize(
        sample_rows(kind, values), gguf.GGMLQuantizationType[kind]
    ).astype(np.float64)
