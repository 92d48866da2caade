"""The build hook that compiles the CPU kernels. An install that cannot have them goes on without.

Run as a program, it rebuilds them in the checkout. Its arguments go to CMake. Each result is kept
in the cache, under a digest of the sources, the compiler and the flags.

KERNELS_WERROR makes warnings errors. KERNELS_WHEEL names a wheel of cortexlite, whose kernels are
taken if it was built from the same sources.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.installer.basics import CACHE, ROOT, WINDOWS, WINDOWS_ON_ARM, build_folder, digest
from scripts.installer.compiler import visual_studio_has

PACKAGE = "cortexlite/worker/kernels"
SOURCE = ROOT / PACKAGE
_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")
# The lines of CMake's own records that say which compiler it found, and how it will call it.
_COMPILER = re.compile(r"^set\(CMAKE_CXX_COMPILER(?:_ID|_VERSION|_ARCHITECTURE_ID)? .*", re.M)
_FLAGS = re.compile(r"^CMAKE_(?:CXX_FLAGS|MODULE_LINKER_FLAGS|OSX_).*", re.M)


class Unbuilt(Exception):
    """Why there are no kernels. The message follows "because"."""


def build(target, options=()):
    """Fill `target` with the libraries, or with a note of why there are none. Return that note."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True, exist_ok=True)
    try:
        if not _take_from_wheel(target):
            _compile(target, options)
    except Unbuilt as reason:
        (target / "unbuilt.txt").write_text(str(reason), "utf-8")
        return str(reason)
    return None


def _sources(folder):
    """`folder` is on disk, or in a wheel."""
    files = [folder / "CMakeLists.txt", *(folder / "src").iterdir()]
    return sorted((file.name, file.read_bytes()) for file in files)


def _take_from_wheel(target):
    if not (wheel := os.environ.get("KERNELS_WHEEL")):
        return False
    with zipfile.ZipFile(wheel) as archive:
        packed = zipfile.Path(archive, f"{PACKAGE}/")
        if _sources(packed) != _sources(SOURCE):
            return False
        for file in (packed / "lib").iterdir():
            (target / file.name).write_bytes(file.read_bytes())
    return True


def _compile(target, options):
    if platform.machine().lower() not in _MACHINES:
        raise Unbuilt(f"they are for x86-64 and 64-bit Arm, and this is {platform.machine()}")
    with build_folder() as work:
        _cmake("-S", SOURCE, "-B", work, "-DCMAKE_BUILD_TYPE=Release", *_target(), *options)
        key = digest(_sources(SOURCE), _settings(Path(work)), list(options))
        strict, lenient = CACHE / f"kernels-{key}-strict", CACHE / f"kernels-{key}"
        kept = strict if "KERNELS_WERROR" in os.environ or strict.exists() else lenient
        if kept.exists():
            shutil.copytree(kept, target, dirs_exist_ok=True)
            return
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
        _cmake("--build", work, "--config", "Release", "--parallel", jobs)
        _cmake("--install", work, "--config", "Release", "--prefix", target)
    with suppress(OSError):  # the cache may be read-only, or another build may have been first
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as partial:
            shutil.copytree(target, Path(partial, "lib")).rename(kept)


def _target():
    """Visual Studio would build for the machine's processor, which may not be this Python's."""
    if not WINDOWS or "CMAKE_GENERATOR" in os.environ:
        return []
    target = ["-A", "ARM64" if WINDOWS_ON_ARM else "x64"]
    # Its own compiler does not unroll our loops, and cannot build the kernels for Arm.
    return [*target, "-T", "ClangCL"] if visual_studio_has("Llvm.ClangToolset") else target


def _settings(work):
    (compiler,) = work.glob("CMakeFiles/*/CMakeCXXCompiler.cmake")
    toolchain = os.environ.get("CMAKE_TOOLCHAIN_FILE")
    return (
        platform.machine(),
        _COMPILER.findall(compiler.read_text("utf-8", "replace")),
        _FLAGS.findall((work / "CMakeCache.txt").read_text("utf-8", "replace")),
        toolchain and Path(toolchain).read_bytes(),
    )


def _cmake(*arguments):
    command = [sys.executable, "-m", "cmake", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        print(result.stdout, result.stderr, file=sys.stderr)
        raise Unbuilt("they did not compile, which takes a C++20 compiler (gcc 11 or clang 16)")


def _platform_tag():
    if sys.platform == "darwin":  # Python's own tag may claim two processors, and an older system
        oldest = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or platform.mac_ver()[0]
        return f"macosx_{oldest.partition('.')[0]}_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


class Kernels(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "editable":
            target = SOURCE / "lib"
        else:
            self._folder = tempfile.TemporaryDirectory()
            target = Path(self._folder.name) / "lib"
            build_data["force_include"][str(target)] = f"{PACKAGE}/lib"
        if reason := build(target):
            self.app.display_warning(f"cortexlite is built without its CPU kernels: {reason}.")
        else:  # they do not link to Python, so one wheel serves every version
            build_data |= {"pure_python": False, "tag": f"py3-none-{_platform_tag()}"}


if __name__ == "__main__":
    sys.exit(build(SOURCE / "lib", sys.argv[1:]))
