"""Compiles llama-cpp-python for one backend, and keeps the wheel."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cortexlite import graphics
from cortexlite.graphics import CMAKE_OPTIONS, Backend, Card

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cortexlite"
PIN = re.findall(r"llama-cpp-python==[\d.]+", (ROOT / "pyproject.toml").read_text("utf-8"))[0]
_LEAN_BUILD = Path(__file__).with_name("lean-build.cmake")
# RDMA would carry RPC traffic past an SSH tunnel.
_COMMON_FLAGS = "-DMTMD_VIDEO=OFF -DGGML_RPC=ON -DGGML_RPC_RDMA=OFF"
TITLES = {"cuda": "CUDA", "metal": "Metal", "rocm": "ROCm", "vulkan": "Vulkan", "cpu": "the CPU"}


class BuildFailed(Exception):
    """The message says why."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class LlamaBuild:
    def __init__(self, pin: str, backend: Backend, cards: list[Card], flags: str = "") -> None:
        self.backend = backend
        self._pin = pin
        own = f"{flags} {os.environ.get('CMAKE_ARGS', '')}"
        if backend == "cpu":  # which may stand in for a backend that these turn on
            own = re.sub(rf"-D({'|'.join(CMAKE_OPTIONS.values())})(:BOOL)?=\S*", "", own)
        option = f"-D{CMAKE_OPTIONS[backend]}=ON" if backend in CMAKE_OPTIONS else ""
        self._flags = f"{_COMMON_FLAGS} -DCORTEXLITE_BACKEND={backend} {option} {own}".split()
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

    def install(self, python: Path) -> None:
        """Put it in an environment, and check that it loads there."""
        pip(python, "install", "--force-reinstall", "--no-deps", self.wheel(python))
        loaded = subprocess.run([python, "-c", _LOAD], capture_output=True, text=True)
        if loaded.returncode:
            reason = (loaded.stderr.splitlines() or [f"status {loaded.returncode}"])[-1]
            raise BuildFailed(f"It compiled, and does not load:\n  {reason}")
        self.failure_note.unlink(missing_ok=True)

    def _compile(self, python: Path) -> None:
        compiler = os.environ.get("CXX") or "c++"
        if not shutil.which(compiler.split()[0]):
            raise BuildFailed(
                f"It needs a C++ compiler, and '{compiler}' was not found. Install build-essential "
                "(Debian, Ubuntu), gcc-c++ (Fedora), or run xcode-select --install (macOS)."
            )
        log = self._folder / "build.log"
        takes = "many minutes" if self.backend in ("cuda", "rocm") else "a few minutes"
        say(f"Compiling llama.cpp for {TITLES[self.backend]}. It takes {takes}, once.")
        with tempfile.TemporaryDirectory() as work, log.open("wb") as output:
            # CMAKE_ARGS is split at spaces, which a checkout's path may have.
            include = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={shutil.copy(_LEAN_BUILD, work)}"
            settings = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count()), **self._toolkit()}
            command = [python, "-m", "pip", "wheel", "--verbose", "--no-deps", "--no-cache-dir"]
            command += ["--no-binary", "llama-cpp-python", "--wheel-dir", work, self._pin]
            env = settings | os.environ | {"CMAKE_ARGS": " ".join([include, *self._flags])}
            with subprocess.Popen(command, stdout=output, stderr=output, env=env) as build:
                _wait_aloud(build, log)
            if build.returncode:
                errors = first_errors(log.read_text("utf-8", errors="replace"))
                raise BuildFailed(f"It did not compile:\n{errors}\nThe whole log is {log}")
            shutil.move(next(Path(work).glob("*.whl")), self._folder)

    def _toolkit(self) -> dict[str, str]:
        """The variables by which CMake finds a toolkit that is not on the PATH."""
        if self.backend == "cuda" and (nvcc := graphics.toolchain("cuda")):
            return {"CUDACXX": nvcc, "CUDAToolkit_ROOT": str(Path(nvcc).resolve().parents[1])}
        if self.backend == "rocm" and (hipconfig := graphics.toolchain("rocm")):
            clang, root = (subprocess.getoutput(f"'{hipconfig}' {flag}") for flag in ("-l", "-R"))
            return {"HIPCXX": f"{clang}/clang", "HIP_PATH": root}
        return {}


# Without importing the binding, whose own dependencies are not installed yet.
_LOAD = """
import ctypes, importlib.util, pathlib
folder = pathlib.Path(importlib.util.find_spec("llama_cpp").origin).with_name("lib")
ctypes.CDLL(str(min(folder.glob("*llama.*"))))
"""


def pip(python: Path, *arguments: object) -> None:
    command = [python, "-m", "pip", "--disable-pip-version-check", "-qq", *map(str, arguments)]
    subprocess.run(command, stdout=sys.stderr, check=True)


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
