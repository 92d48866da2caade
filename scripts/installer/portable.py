"""The build of llama.cpp for other machines. Each backend is a module, loaded if it can run."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from cortexlite.graphics import Backend
from scripts.installer.basics import CACHE, WINDOWS, WINDOWS_ON_ARM, Failure, digest, say
from scripts.installer.choice import VARIABLE, choose
from scripts.installer.llama import PIN, TITLES, LlamaBuild

_INCLUDE = Path(__file__).with_name("portable-build.cmake")
_MODULES = (
    "-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DCMAKE_INSTALL_BINDIR=llama_cpp/lib "
    "-DLLAMA_ALL_WARNINGS=OFF"
)
# A distribution's glslc may be too old for the shaders that use a card's matrix units.
# The versions must be of one age: a newer glslang makes code that an older spirv-tools refuses.
_SDK_PACKAGES = (
    *("shaderc=2026.2", "glslang=16.3", "spirv-tools=2026.2", "spirv-headers=1.4.350"),
    *("libvulkan-headers=1.4.341", "libvulkan-loader=1.4.341"),
)
_NO_SDK = (
    "The module for GPUs needs the Vulkan SDK. Set VULKAN_SDK to its folder, or install "
    "micromamba, which will fetch it."
)


class PortableBuild(LlamaBuild):
    def __init__(self, backend: Backend) -> None:
        # The last two are not options. They make the cache compile again when they change.
        flags = [_MODULES, _system_flags()]
        flags.append(f"-DCORTEXLITE_PORTABLE={digest(_INCLUDE.read_text('utf-8'))}")
        if backend == "vulkan":
            flags.append(f"-DCORTEXLITE_GLSLC={digest(_shader_compiler_version())}")
        super().__init__(PIN, backend, [], " ".join(flags))

    def _announcement(self) -> str:
        return (
            f"Compiling llama.cpp for {TITLES[self.backend]}, for other machines. "
            "It takes many minutes, once."
        )

    def _includes(self) -> dict[str, Path]:
        return super()._includes() | {"llama_cpp": _INCLUDE}

    def _toolkit(self) -> dict[str, str]:
        return (
            {"VULKAN_SDK": str(_vulkan_sdk())} if self.backend == "vulkan" else super()._toolkit()
        )


def _system_flags() -> str:
    """Only on Linux does OpenMP's library come with the compiler and go into the wheel."""
    if sys.platform == "linux":
        return "-DGGML_CPU_ALL_VARIANTS=ON"
    if WINDOWS_ON_ARM:
        # ggml has no variants here, and MSVC builds it only for the machine that it runs on.
        return "-TClangCL -DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16 -DGGML_OPENMP=OFF"
    flags = "-DGGML_CPU_ALL_VARIANTS=ON -DGGML_OPENMP=OFF"
    if oldest := os.environ.get("MACOSX_DEPLOYMENT_TARGET"):
        return f"{flags} -DCMAKE_OSX_DEPLOYMENT_TARGET={oldest}"
    return flags


def portable_backend() -> Backend:
    """The one that was asked for, or else the one that drives any card of this platform."""
    wanted = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    backend = choose(wanted, cards=[]).backend
    if wanted != "auto" or backend != "cpu":
        return backend
    if platform.system() == "Darwin":
        return "metal" if platform.machine() == "arm64" else "cpu"
    if os.environ.get("VULKAN_SDK") or shutil.which("micromamba"):
        return "vulkan"
    say(f"This build will use only the CPU. {_NO_SDK}")
    return "cpu"


def _vulkan_sdk() -> Path:
    if chosen := os.environ.get("VULKAN_SDK"):
        return Path(chosen)
    prefix = CACHE / f"vulkan-sdk-{digest(_SDK_PACKAGES)}"
    sdk = prefix / "Library" if WINDOWS else prefix
    if not shutil.which("glslc", path=sdk / "bin"):
        if not (micromamba := shutil.which("micromamba")):
            raise Failure(_NO_SDK)
        say("Fetching the Vulkan SDK from conda-forge")
        command = [micromamba, "create", "--yes", "--quiet", "--channel=conda-forge"]
        subprocess.run(
            [*command, "--prefix", prefix, *_SDK_PACKAGES], stdout=sys.stderr, check=True
        )
    return sdk


def _shader_compiler_version() -> str:
    folder = _vulkan_sdk() / "bin"
    if not (glslc := shutil.which("glslc", path=folder)):
        raise Failure(f"There is no glslc in {folder}. {_NO_SDK}")
    return subprocess.check_output([glslc, "--version"], text=True)
