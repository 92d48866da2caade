"""A worker that lends its devices, in place of loading a model."""

from collections.abc import Callable

from cortexlite.ipc.errors import ModelFailure
from cortexlite.ipc.loading import Build, Lend
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.llama import devices
from cortexlite.worker.llama.backend import features, recent_warnings
from cortexlite.worker.load.cards import named, usable


def lend(order: Lend, answer: Callable[[Build], None]) -> None:
    """It never returns: the worker exits when its pipe closes."""
    devices.rpc_backend()  # raises if the build has none
    if order.devices:
        lent = devices.describe(named(order.devices, [*devices.gpu_names(), "CPU"]))
    else:
        lent = usable(devices.describe(devices.gpu_names() or ["CPU"]))
    kernels = choose("auto")
    answer(Build(features(), lent, [], kernels.name, kernels.fallback))
    with kernels.in_use():
        devices.serve([device.name for device in lent], order.port, order.threads)
    raise ModelFailure(f"llama.cpp's RPC server stopped: {' '.join(recent_warnings)}")
