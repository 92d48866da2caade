"""Compiles llama-cpp-python for one backend, and keeps the wheel."""

import os
import platform
import re
import shutil
import subprocess
import time
from pathlib import Path

from cortexlite import graphics
from cortexlite.graphics import CMAKE_OPTIONS, Backend, Card
from scripts.installer import compiler
from scripts.installer.basics import CACHE, ROOT, Failure, build_folder, digest, say
from scripts.installer.environment import Environment

PIN = re.findall(r"llama-cpp-python==[\d.]+", (ROOT / "pyproject.toml").read_text("utf-8"))[0]
# RDMA would carry RPC traffic past an SSH tunnel.
_COMMON_FLAGS = "-DMTMD_VIDEO=OFF -DGGML_RPC=ON -DGGML_RPC_RDMA=OFF"
# Without these, Visual Studio compiles a library's files one at a time.
_MSBUILD = {"UseMultiToolTask": "true", "EnforceProcessCountAcrossBuilds": "true"}
# Accelerate would take each large batch from our kernels, and a seed's result would then vary.
_MACOS_FLAGS = "-DGGML_BLAS=OFF"
TITLES = {"cuda": "CUDA", "metal": "Metal", "rocm": "ROCm", "vulkan": "Vulkan", "cpu": "the CPU"}


class BuildFailed(Failure):
    """The message says why."""


class LlamaBuild:
    def __init__(self, pin: str, backend: Backend, cards: list[Card], flags: str = "") -> None:
        self.backend = backend
        self._pin = pin
        own = f"{flags} {os.environ.get('CMAKE_ARGS', '')}"
        if backend == "cpu":  # which may stand in for a backend that these turn on
            own = re.sub(rf"-D({'|'.join(CMAKE_OPTIONS.values())})(:BOOL)?=\S*", "", own)
        option = f"-D{CMAKE_OPTIONS[backend]}=ON" if backend in CMAKE_OPTIONS else ""
        common = f"{_COMMON_FLAGS} {_MACOS_FLAGS if platform.system() == 'Darwin' else ''}"
        self._flags = f"{common} -DCORTEXLITE_BACKEND={backend} {option} {own}".split()
        compiled_for = cards if backend in ("cuda", "rocm") else []
        compilers = os.environ.get("CC"), os.environ.get("CXX")
        machine = platform.system(), platform.machine()
        self.key = digest(pin, self._flags, compilers, machine, compiled_for)
        self._folder = CACHE / f"llama-{backend}-{self.key}"
        self.failure_note = self._folder / "failed.txt"

    def wheel(self, python: Path) -> Path:
        """It is compiled with this Python's pip, unless the cache has it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if not any(self._folder.glob("*.whl")):
            self._compile(python)
        return next(self._folder.glob("*.whl"))

    def install(self, environment: Environment) -> None:
        if reason := install_wheel(self.wheel(environment.python), environment):
            raise BuildFailed(f"It compiled, and does not load:\n  {reason}")
        self.failure_note.unlink(missing_ok=True)

    def _compile(self, python: Path) -> None:
        if lack := compiler.missing():
            raise BuildFailed(lack)
        log = self._folder / "build.log"
        say(self._announcement())
        with build_folder() as work, log.open("wb") as output:
            command = [python, "-I", "-m", "pip", "wheel", "--verbose", "--no-deps"]
            command += ["--no-cache-dir", "--no-binary", "llama-cpp-python", "--wheel-dir", work]
            # CMAKE_ARGS is split as a shell would: at a path's spaces, and without backslashes.
            command += [
                f"--config-settings=cmake.define.CMAKE_PROJECT_{project}_INCLUDE={file.as_posix()}"
                for project, file in self._includes().items()
            ]
            settings = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count())} | _MSBUILD
            flags = " ".join(self._flags).replace(os.sep, "/")
            env = settings | self._toolkit() | os.environ | {"CMAKE_ARGS": flags}
            command.append(self._pin)
            with subprocess.Popen(command, stdout=output, stderr=output, env=env) as build:
                _wait_aloud(build, log)
            if build.returncode:
                errors = first_errors(log.read_text("utf-8", errors="replace"))
                raise BuildFailed(f"It did not compile:\n{errors}\nThe whole log is {log}")
            shutil.move(next(Path(work).glob("*.whl")), self._folder)

    def _announcement(self) -> str:
        takes = "many minutes" if self.backend in ("cuda", "rocm") else "a few minutes"
        return f"Compiling llama.cpp for {TITLES[self.backend]}. It takes {takes}, once."

    def _includes(self) -> dict[str, Path]:
        """The file of ours that each of these CMake projects reads first."""
        return {"llama.cpp": Path(__file__).with_name("lean-build.cmake")}

    def _toolkit(self) -> dict[str, str]:
        """The variables by which CMake finds a toolkit that is not on the PATH."""
        if self.backend == "cuda" and (nvcc := graphics.toolchain("cuda")):
            return {"CUDACXX": nvcc, "CUDAToolkit_ROOT": str(Path(nvcc).resolve().parents[1])}
        if self.backend == "rocm" and (hipconfig := graphics.toolchain("rocm")):
            clang, root = (subprocess.getoutput(f'"{hipconfig}" {flag}') for flag in ("-l", "-R"))
            return {"HIPCXX": f"{clang}/clang", "HIP_PATH": root}
        return {}


# As the binding loads it, but without importing that, whose dependencies are not installed yet.
_LOAD = """
import ctypes, importlib.util, os, pathlib
folder = pathlib.Path(importlib.util.find_spec("llama_cpp").origin).with_name("lib")
os.environ["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])
ctypes.CDLL(str(min(folder.glob("*llama.*"))), winmode=0)
"""


def install_wheel(wheel: Path, environment: Environment) -> str | None:
    """Put the binding in an environment. Return why it does not load there, if it does not."""
    environment.pip("install", "--force-reinstall", "--no-deps", wheel)
    command = [environment.python, "-I", "-c", _LOAD]
    loaded = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if loaded.returncode == 0:
        return None
    return (loaded.stderr.splitlines() or [f"status {loaded.returncode}"])[-1]


def first_errors(log: str) -> str:
    """The first error of a build's log. Its end holds only pip's account of the failure."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    error = re.compile(r"CMake Error|\berror( \w+)?:|undefined reference|nvcc fatal|ERROR:|Killed")
    first = next((n for n, line in enumerate(lines) if error.search(line)), max(len(lines) - 4, 0))
    return "\n".join(f"  {line[:300]}" for line in lines[first : first + 4])


def _wait_aloud(build: subprocess.Popen[bytes], log: Path) -> None:
    started = time.monotonic()
    while build.poll() is None:
        try:
            build.wait(30)
        except subprocess.TimeoutExpired:
            say(f"  still compiling ({time.monotonic() - started:.0f} s); the log is {log}")
