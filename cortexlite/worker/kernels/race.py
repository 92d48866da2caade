"""Times our products against llama.cpp's, since few processors have been measured in advance."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from cortexlite.ipc.loading import Load, Race, Speeds
from cortexlite.worker.kernels.check import WEIGHT_TYPES, sample_rows
from cortexlite.worker.kernels.library import KernelLibrary
from cortexlite.worker.llama.backend import features
from cortexlite.worker.llama.graph import Graph, Tensor, layout_for, row_bytes, type_id

_DEPTH, _PREFILL_ROWS, _PREFILL_TOKENS = 2048, 2048, 128
_DECODE_BYTES = 32 << 20  # on each side, so that the weights come from memory and not from a cache
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 2, 5, 0.5
_LONGEST_WAIT = 6  # seconds. The server would take a worker that is idle for ten to be hung.


def machine(library: KernelLibrary) -> str:
    """It changes with the processor's features, and with either side's build."""
    return hashlib.sha256(repr((features(), os.cpu_count(), library.digest)).encode()).hexdigest()


def race_for(library: KernelLibrary, load: Load) -> Race | None:
    """On the type that most of the model's weights have, unless that is not ours, or it is tiny."""
    if sum(load.weights.values()) < _DEPTH * _PREFILL_ROWS:
        return None
    commonest = max(load.weights, key=load.weights.__getitem__)
    kind = next((kind for kind in WEIGHT_TYPES if type_id(kind) == commonest), None)
    if kind is None:
        return None
    wanted = machine(library), kind, load.threads
    if known := [race for race in load.races if race.key == wanted]:
        return known[0]
    with _in_turn(load.race_lock):
        return run(library, kind, load.threads)


@contextmanager
def _in_turn(lock: str | None) -> Iterator[None]:
    from filelock import FileLock

    with ExitStack() as held:
        if lock:
            with suppress(OSError):  # a timeout, or a home that cannot be written
                held.enter_context(FileLock(lock, timeout=_LONGEST_WAIT))
        yield


def run(library: KernelLibrary, kind: str, threads: int) -> Race:
    layout = layout_for(kind)

    def rates(rows: int, tokens: int) -> tuple[float, float]:
        row = np.sin(np.arange(_DEPTH))
        data, shape = np.tile(sample_rows(kind, row), (rows, 1)), (rows, _DEPTH)
        with library.in_use():
            ours = Graph(threads)
        with ours, Graph(threads) as theirs:
            x = ours.tensor(np.tile(row, (tokens, 1)))
            own = ours.op("mul_mat", ours.holding(data, shape, kind), x)
            weights = (
                theirs.repacked(data, shape, kind, layout)
                if layout
                else theirs.holding(data, shape, kind)
            )
            seconds = _best_times((ours, own), (theirs, theirs.op("mul_mat", weights, x)))
        work = rows * _DEPTH * tokens
        return work / seconds[0], work / seconds[1]

    prefill = rates(max(_PREFILL_ROWS, 512 * threads), _PREFILL_TOKENS)
    decode = rates(_DECODE_BYTES // row_bytes(kind, _DEPTH) // 64 * 64, 1)
    return Race(
        machine(library),
        kind,
        threads,
        layout,
        ours=Speeds(prefill[0], decode[0]),
        theirs=Speeds(prefill[1], decode[1]),
    )


def _best_times(*sides: tuple[Graph, Tensor]) -> list[float]:
    """The sides take turns, so that other work on the machine slows them alike."""
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS:
        rounds.append([_time(*side) for side in sides])
        if len(rounds) >= _FEWEST_ROUNDS and sum(map(sum, rounds)) > _SECONDS:
            break
    return [min(times) for times in zip(*rounds, strict=True)]


def _time(graph: Graph, result: Tensor) -> float:
    began = time.perf_counter()
    graph.run(result)
    return time.perf_counter() - began
