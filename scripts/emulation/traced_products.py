"""The emulated half of `count.py`. It runs products, and prints where each lies in qemu's log."""

import json
import os
import sys
from pathlib import Path

import numpy as np

from cortexlite.worker.kernels.check import sample_rows
from cortexlite.worker.kernels.library import KernelLibrary
from cortexlite.worker.llama.backend import features
from cortexlite.worker.llama.graph import Graph, layout_for

ROWS = 24


def log_span(
    graph: Graph, kind: str, layout: str | None, rows: int, depth: int, columns: int
) -> list[int]:
    random, log = np.random.default_rng(0), Path(os.environ["QEMU_LOG_FILENAME"])
    given = np.tile(sample_rows(kind, random.normal(size=depth)), (rows, 1)), (rows, depth), kind
    weights = graph.repacked(*given, layout) if layout else graph.holding(*given)
    product = graph.op("mul_mat", weights, graph.tensor(random.normal(size=(columns, depth))))
    start = log.stat().st_size
    graph.run(product)
    return [start, log.stat().st_size]


def main(*cases: str) -> None:
    """Each case is TYPE:DEPTH:COLUMNS. Our set matches the module that llama.cpp has loaded."""
    library = KernelLibrary("i8mm" if "MATMUL_INT8" in features() else "dotprod")
    mapped = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    names = ("libggml-cpu", "libggml-base", f"{library.name}.so")
    code = [row[0] for row in mapped if "x" in row[1] and Path(row[-1]).name.startswith(names)]
    with library.in_use():
        ours = Graph()
    spans = {}
    with ours, Graph() as theirs:
        for case in cases:
            kind, *sizes = case.split(":")
            spans[case] = [
                [log_span(graph, kind, layout, rows, *map(int, sizes)) for rows in (ROWS, 2 * ROWS)]
                for graph, layout in [(ours, None), (theirs, layout_for(kind))]
            ]
    print(json.dumps({"set": library.name, "code": code, "rows": ROWS, "spans": spans}))


if __name__ == "__main__":
    main(*sys.argv[1:])
