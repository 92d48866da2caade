"""ggml's devices: this machine's GPUs, and those that other machines lend over RPC."""

import ctypes
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from cortexlite.graphics import rebuild_command
from cortexlite.ipc.devices import Device
from cortexlite.ipc.errors import InvalidInput, Unavailable
from cortexlite.worker.llama.backend import ggml, ggml_text, has_module, recent_warnings

_GPU, _INTEGRATED_GPU = 1, 2  # ggml_backend_dev_type
_CONNECT_SECONDS = 5
_PING_SECONDS = 0.5
# ggml skips each of these modules, in silence, on a machine that lacks the driver's library.
_MODULES = {"cuda": "CUDA", "hip": "ROCm", "vulkan": "Vulkan"}

_lent: dict[str, tuple[c_void_p, str]] = {}  # by name: each device, and its lender


class _Properties(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("description", c_char_p), ("free", c_size_t), ("total", c_size_t)),
        *(("kind", c_int), ("bus_id", c_char_p), ("abilities", ctypes.c_bool * 16)),
    )


def backends() -> list[str]:
    """The names of those that this build has, such as CUDA, RPC and CPU."""
    count = ggml("backend_reg_count", result=c_size_t)
    found = (c_void_p(ggml("backend_reg_get", c_size_t(index))) for index in range(count))
    loaded = [ggml_text("backend_reg_name", backend) for backend in found]
    shipped = [name for module, name in _MODULES.items() if has_module(module)]
    return list(dict.fromkeys([*loaded, *shipped]))


def gpu_names() -> list[str]:
    """Lent ones come first, as in llama.cpp, so that the output stays on this machine."""
    kinds = {name: ggml("backend_dev_type", dev, result=c_int) for name, dev in _local().items()}
    return [*_lent, *(name for name, kind in kinds.items() if kind in (_GPU, _INTEGRATED_GPU))]


def handle(name: str) -> c_void_p:
    return _lent[name][0] if name in _lent else _local()[name]


def handles(names: Sequence[str]) -> "ctypes.Array[c_void_p]":
    """An array that ends in a null."""
    return (c_void_p * (len(names) + 1))(*map(handle, names))


def buffer_type_name(name: str) -> str:
    """What llama.cpp's log calls a device's memory."""
    return ggml_text("backend_buft_name", c_void_p(ggml("backend_dev_buffer_type", handle(name))))


def describe(names: Sequence[str]) -> list[Device]:
    """Asking a CUDA card for its free memory takes some of it, so name only those that matter.

    A card that two backends drive is listed once.
    """
    found: dict[bytes | str, Device] = {}
    for name in names:
        facts = _Properties()
        ggml("backend_dev_get_props", handle(name), ctypes.byref(facts))
        lender = _lent[name][1] if name in _lent else None
        device = Device(
            name=name,
            description=facts.description.decode(errors="replace").strip(),
            free=facts.free,
            total=facts.total,
            own_memory=bool(lender) or (facts.kind == _GPU and sys.platform != "darwin"),
            integrated=facts.kind == _INTEGRATED_GPU,
            lender=lender,
        )
        found.setdefault(facts.bus_id or name, device)
    return list(found.values())


@contextmanager
def borrowing(lenders: Sequence[str]) -> Iterator[None]:
    """Add these lenders' devices. The block keeps one connection to each open for all its calls."""
    with ExitStack() as connections:
        for lender in lenders:
            first = _add_lender(lender)
            if not (backend := ggml("backend_dev_init", first, None)):
                raise _unreachable(lender, "it closed the connection")
            connections.callback(ggml, "backend_free", c_void_p(backend))
        yield


def exit_with_lenders(names: Sequence[str]) -> None:
    """Keep asking the lent ones of these devices. ggml ends the process if one does not answer.

    So an idle model unloads when its lender goes, and not with the next request.
    """

    def ask_for_ever(lent: list[str]) -> None:
        while describe(lent):
            time.sleep(_PING_SECONDS)

    if lent := [name for name in names if name in _lent]:
        threading.Thread(target=ask_for_ever, args=(lent,), daemon=True).start()


def serve(names: Sequence[str], port: int, threads: int) -> None:
    """Lend these devices on a loopback port, to one client at a time. It returns only to fail."""
    start = _rpc_function("start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    start(f"127.0.0.1:{port}".encode(), None, threads, len(names), handles(names))


def rpc_backend() -> c_void_p:
    if backend := ggml("backend_reg_by_name", b"RPC"):
        return c_void_p(backend)
    raise InvalidInput(f"This build of llama.cpp has no RPC backend. Run: {rebuild_command()}")


def _local() -> dict[str, c_void_p]:
    count = ggml("backend_dev_count", result=c_size_t)
    found = (c_void_p(ggml("backend_dev_get", c_size_t(index))) for index in range(count))
    return {ggml_text("backend_dev_name", device): device for device in found}


def _add_lender(lender: str) -> c_void_p:
    """Return its first device."""
    add_server = _rpc_function("add_server", c_void_p, c_char_p)
    host, _, port = lender.partition(":")
    try:  # ggml would wait for minutes, and give no reason
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise _unreachable(lender, (error.strerror or str(error)).lower()) from None
    recent_warnings.clear()
    if not (server := c_void_p(add_server(lender.encode()))):
        other = any("version mismatch" in line for line in recent_warnings)
        raise _unreachable(lender, "it has another llama.cpp" if other else "it offers no device")
    count = ggml("backend_reg_dev_count", server, result=c_size_t)
    devices = [c_void_p(ggml("backend_reg_dev_get", server, c_size_t(n))) for n in range(count)]
    _lent.update({ggml_text("backend_dev_name", device): (device, lender) for device in devices})
    return devices[0]


def _unreachable(lender: str, why: str) -> Unavailable:
    return Unavailable(
        f"The lender at {lender} cannot be used: {why}. Run 'cortexlite lend' there.",
        code="lender_unavailable",
    )


def _rpc_function(name: str, result: Any, *arguments: Any) -> Any:
    symbol = f"ggml_backend_rpc_{name}".encode()
    address = ggml("backend_reg_get_proc_address", rpc_backend(), symbol)
    return ctypes.CFUNCTYPE(result, *arguments)(address)
