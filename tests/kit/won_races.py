"""Records that our products won on the starters' types, so that no test hangs on a timing."""

from itertools import product

from cortexlite.ipc.loading import Race, Speeds
from cortexlite.pool import races
from cortexlite.pool.machine import default_threads


def remember():
    # These load llama.cpp, which most tests' own process can do without.
    from cortexlite.worker.kernels.choice import choose
    from cortexlite.worker.kernels.race import machine

    if library := choose("auto").library:
        for kind, threads in product(("Q8_0", "F16", "BF16", "F32"), {1, 2, default_threads()}):
            races.remember(Race(machine(library), kind, threads, None, Speeds(2, 2), Speeds(1, 1)))
