"""The graphics cards that the system has, whether or not llama.cpp was built for them.

The installer uses this before any dependency is there, so it needs only the standard library.
"""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

Vendor = Literal["NVIDIA", "AMD", "Intel", "Apple"]
Backend = Literal["cuda", "metal", "rocm", "vulkan", "cpu"]

_NEEDS: dict[Backend, str] = {
    "cuda": "NVIDIA's driver and the CUDA toolkit",
    "metal": "Xcode's command line tools",
    "rocm": "ROCm 6.3 or newer",
    "vulkan": "the Vulkan SDK",
    "cpu": "a C++ compiler",
}
CMAKE_OPTIONS: dict[Backend, str] = {
    "cuda": "GGML_CUDA",
    "metal": "GGML_METAL",
    "rocm": "GGML_HIP",
    "vulkan": "GGML_VULKAN",
}

# How ggml's names start, for the backends that can drive each vendor's cards, and their devices.
_DRIVERS: dict[Vendor, tuple[str, ...]] = {
    "NVIDIA": ("CUDA", "Vulkan"),
    "AMD": ("ROCm", "Vulkan"),
    "Intel": ("SYCL", "Vulkan"),
    "Apple": ("MTL", "Vulkan"),
}
_DRM, _DEVICE_FILES = Path("/sys/class/drm"), Path("/dev/dri")
_PCI_VENDORS: dict[str, Vendor] = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}
_INTEL_INTEGRATED = "0000:00:02.0"  # its address on the PCI bus
_DISPLAY_CLASS = uuid.UUID("4d36e968-e325-11ce-bfc1-08002be10318")  # of Windows's devices


class Card(NamedTuple):
    vendor: Vendor
    name: str


def cards() -> list[Card]:
    """Intel's integrated graphics is left out, and with it an Intel Mac's."""
    if platform.system() == "Darwin":
        return [Card("Apple", "Apple silicon's GPU")] if platform.machine() == "arm64" else []
    nvidia = _from_nvidia_smi()
    on_the_bus = _from_windows() if sys.platform == "win32" else _from_linux()
    return nvidia + [card for card in on_the_bus if card.vendor != "NVIDIA" or not nvidia]


def needs(backend: Backend) -> str:
    """What a backend's build cannot do without."""
    if backend == "vulkan" and sys.platform == "linux":
        return f"{_NEEDS[backend]} (on Debian and Ubuntu: glslc, libvulkan-dev and spirv-headers)"
    return _NEEDS[backend]


def toolchain(backend: Backend) -> str | None:
    """The path of the program that a backend's build cannot do without, if it is installed."""
    program, variable, usual = {
        "cuda": ("nvcc", "CUDA_PATH", "/usr/local/cuda"),
        "rocm": ("hipconfig", "ROCM_PATH", "/opt/rocm"),
        "vulkan": ("glslc", "VULKAN_SDK", "/usr"),
    }[backend]
    folder = Path(os.environ.get(variable, usual), "bin")
    return shutil.which(program) or shutil.which(program, path=folder)


def backend_for(card: Card) -> Backend:
    """The vendor's own if its toolkit is installed, and else Vulkan, which drives them all."""
    if card.vendor == "Apple":
        return "metal"
    if card.vendor == "NVIDIA" and toolchain("cuda"):
        return "cuda"
    # Visual Studio, which builds on Windows, cannot compile for ROCm.
    if card.vendor == "AMD" and sys.platform != "win32" and toolchain("rocm"):
        return "rocm"
    return "vulkan"


def rebuild_command(backend: Backend | None = None) -> str:
    """The command that builds llama.cpp again, in a checkout or in an installed package."""
    if (Path(__file__).parents[1] / "scripts/install").exists():
        script = str(Path("scripts/install"))
        return _with_variable("CORTEXLITE_BACKEND", backend, script) if backend else script
    backend = backend or next(map(backend_for, cards()), "cpu")
    option = f" -D{CMAKE_OPTIONS[backend]}=on" if backend in CMAKE_OPTIONS else ""
    pip = "pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python==0.3.38"
    return _with_variable("CMAKE_ARGS", f"-DGGML_RPC=on{option}", pip)


def _with_variable(name: str, value: str, command: str) -> str:
    if sys.platform == "win32":  # for PowerShell, which would keep it for every later command
        return f'$env:{name}="{value}"; {command}; $env:{name}=$null'
    return f'{name}="{value}" {command}' if " " in value else f"{name}={value} {command}"


def how_to_use(card: Card) -> str:
    if getattr(sys, "frozen", False):
        return f"This bundle cannot use {card.name}. An install from the source can."
    backend = backend_for(card)
    return (
        f"This build of llama.cpp cannot use {card.name}. With {needs(backend)} installed, "
        f"run: {rebuild_command(backend)}"
    )


def unused_cards(backends: list[str], devices: list[str]) -> list[str]:
    """Advice on each card that llama.cpp misses, given the names of its backends and devices."""
    advice = []
    for card in dict.fromkeys(cards()):
        drivers = _DRIVERS[card.vendor]
        if any(device.startswith(drivers) for device in devices):
            continue
        if built := [backend for backend in backends if backend.startswith(drivers)]:
            advice.append(
                f"llama.cpp was built for {built[0]}, which does not find {card.name}. "
                f"Install or update its driver{_with_the_driver(built[0])}."
            )
        elif any(not device.startswith("RPC") for device in devices):
            advice.append(f"{how_to_use(card)} (That replaces the backend that is in use.)")
        else:
            advice.append(how_to_use(card))
    return advice


def why_no_gpu(backends: list[str]) -> str:
    """For a machine on which neither llama.cpp nor `cards` finds one."""
    said = "This build of llama.cpp sees no GPU."
    drivers = tuple(name for names in _DRIVERS.values() for name in names)
    if built := [backend for backend in backends if backend.startswith(drivers)]:
        driver = f"driver{_with_the_driver(built[0])}"
        return f"{said} It was built for {built[0]}, so a card needs only its {driver}."
    if getattr(sys, "frozen", False):
        return f"{said} This bundle is for the CPU alone."
    return f"{said} For NVIDIA, install the driver and run: {rebuild_command('cuda')}"


def _with_the_driver(backend: str) -> str:
    """On Linux a driver may come without Vulkan."""
    if backend != "Vulkan" or sys.platform != "linux":
        return ""
    return (
        ", with Vulkan's loader (on Debian and Ubuntu: libvulkan1, and mesa-vulkan-drivers for "
        "AMD and Intel)"
    )


def _from_nvidia_smi() -> list[Card]:
    """It knows the names, and also finds a card under WSL, which has no /sys entry for it."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20)
        return [Card("NVIDIA", name.strip()) for name in answer.stdout.splitlines() if name.strip()]
    return []


def _from_linux() -> list[Card]:
    """A container lists its host's cards in /sys, and has device files only for its own."""
    found = []
    for node in sorted(_DRM.glob("renderD*")):
        device = (node / "device").resolve()
        with suppress(OSError, KeyError):
            vendor, model = ((device / f).read_text().strip()[2:] for f in ("vendor", "device"))
            maker = _PCI_VENDORS[vendor]
            integrated = maker == "Intel" and device.name == _INTEL_INTEGRATED
            if (_DEVICE_FILES / node.name).exists() and not integrated:
                found.append(Card(maker, f"the {maker} card {vendor}:{model}"))
    return found


def _from_windows() -> list[Card]:
    found = []
    for hardware, location in _windows_adapters():
        ids = re.match(r"pci\\ven_(\w{4})&dev_(\w{4})", hardware.lower())
        if not ids or ids[1] not in _PCI_VENDORS:
            continue
        maker = _PCI_VENDORS[ids[1]]
        # "PCI bus 0, device 2, function 0", in the user's language.
        integrated = maker == "Intel" and re.findall(r"\d+", location) == ["0", "2", "0"]
        if not integrated:
            found.append(Card(maker, f"the {maker} card {ids[1]}:{ids[2]}"))
    return found


class _DeviceInfo(ctypes.Structure):  # SP_DEVINFO_DATA
    _fields_ = (
        *(("size", ctypes.c_uint32), ("kind", ctypes.c_ubyte * 16)),
        *(("instance", ctypes.c_uint32), ("reserved", ctypes.c_void_p)),
    )


def _windows_adapters() -> Iterator[tuple[str, str]]:
    """The hardware id and the location of each display adapter that is plugged in."""
    if sys.platform != "win32":
        return
    only_present, hardware_id, location = 0x2, 0x1, 0xD  # DIGCF_PRESENT, and two of SPDRP_*
    setup = ctypes.WinDLL("setupapi")
    setup.SetupDiGetClassDevsW.restype = ctypes.c_void_p
    listed = setup.SetupDiGetClassDevsW(_DISPLAY_CLASS.bytes_le, None, None, only_present)
    devices = ctypes.c_void_p(listed)
    device = ctypes.byref(_DeviceInfo(size=ctypes.sizeof(_DeviceInfo)))

    def read(fact: int) -> str:
        text = ctypes.create_unicode_buffer(2048)
        size = ctypes.sizeof(text)
        setup.SetupDiGetDeviceRegistryPropertyW(devices, device, fact, None, text, size, None)
        return text.value

    index = 0
    while setup.SetupDiEnumDeviceInfo(devices, index, device):
        yield read(hardware_id), read(location)
        index += 1
    setup.SetupDiDestroyDeviceInfoList(devices)
