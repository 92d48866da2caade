"""The graphics cards that the system has, whether or not llama.cpp was built for them.

The installer uses this before any dependency is there, so it needs only the standard library.
"""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

Vendor = Literal["NVIDIA", "AMD", "Intel", "Apple"]
Backend = Literal["cuda", "metal", "rocm", "vulkan", "cpu"]

NEEDS: dict[Backend, str] = {
    "cuda": "NVIDIA's driver and the CUDA toolkit",
    "metal": "Xcode's command line tools",
    "rocm": "ROCm 6.3 or newer",
    "vulkan": "the Vulkan SDK (on Debian and Ubuntu: glslc, libvulkan-dev and spirv-headers)",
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


class Card(NamedTuple):
    vendor: Vendor
    name: str


def cards() -> list[Card]:
    """Intel's integrated graphics is left out, and with it an Intel Mac's."""
    if platform.system() == "Darwin":
        return [Card("Apple", "Apple silicon's GPU")] if platform.machine() == "arm64" else []
    nvidia = _from_nvidia_smi()
    return nvidia + [card for card in _from_linux() if card.vendor != "NVIDIA" or not nvidia]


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
    if card.vendor == "AMD" and toolchain("rocm"):
        return "rocm"
    return "vulkan"


def rebuild_command(backend: Backend | None = None) -> str:
    """The command that builds llama.cpp again, in a checkout or in an installed package."""
    if (Path(__file__).parents[1] / "scripts/install").exists():
        return f"CORTEXLITE_BACKEND={backend} scripts/install" if backend else "scripts/install"
    backend = backend or next(map(backend_for, cards()), "cpu")
    option = f" -D{CMAKE_OPTIONS[backend]}=on" if backend in CMAKE_OPTIONS else ""
    return (
        f'CMAKE_ARGS="-DGGML_RPC=on{option}" pip install --force-reinstall --no-cache-dir '
        "--no-deps llama-cpp-python==0.3.38"
    )


def how_to_use(card: Card) -> str:
    if getattr(sys, "frozen", False):
        return f"This bundle cannot use {card.name}. An install from the source can."
    backend = backend_for(card)
    return (
        f"This build of llama.cpp cannot use {card.name}. With {NEEDS[backend]} installed, "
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
                "Install or update its driver."
            )
        elif any(not device.startswith("RPC") for device in devices):
            advice.append(f"{how_to_use(card)} (That replaces the backend that is in use.)")
        else:
            advice.append(how_to_use(card))
    return advice


def _from_nvidia_smi() -> list[Card]:
    """This also finds a card on Windows and under WSL, which have no /sys entry for it."""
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
