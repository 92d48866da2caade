"""What goes to machines that have no compiler: the wheels, and the bundle that is made of them."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from scripts.installer import prebuilt
from scripts.installer.basics import ROOT, Failure, say
from scripts.installer.environment import Environment
from scripts.installer.licences import system_licence
from scripts.installer.llama import BuildFailed
from scripts.installer.portable import PortableBuild, portable_backend

DIST = ROOT / "dist"
# A card's driver brings these, in the version that suits it.
_DRIVER_LIBRARIES = ("libvulkan.so.1", "libcuda.so.1")
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
_OLDEST_MACOS = "14.0"


def wheels() -> Path:
    """Our two, which suit any Python, and their dependencies for this one."""
    if sys.platform == "darwin":
        os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", _OLDEST_MACOS)
    build = PortableBuild(portable_backend())
    tools = Environment(DIST / "tools")
    tools.make()
    tools.pip("install", *_PROJECT["dependency-groups"]["wheels"])
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (made := work / "made").mkdir()
        cortexlite = _cortexlite_wheel(tools, work / "cortexlite")
        try:
            compiled = build.wheel(tools.python)
        except BuildFailed as failure:
            raise Failure(f"llama.cpp could not be built. {failure}") from None
        say("Packing the wheels")
        for wheel in (cortexlite, _trimmed(compiled, tools, work / "llama")):
            _finish(wheel, tools, made)
        say("Fetching their dependencies")
        tools.pip("wheel", "--prefer-binary", "--wheel-dir", made, *prebuilt.found_in(made))
        shutil.rmtree(DIST / "wheels", ignore_errors=True)
        return Path(shutil.move(made, DIST / "wheels"))


def bundle() -> Path:
    given = os.environ.get(prebuilt.VARIABLE)
    folder = Path(given) if given else wheels()
    ours = prebuilt.found_in(folder)
    say("Making the bundle")
    environment = Environment(DIST / "venv")
    shutil.rmtree(environment.folder, ignore_errors=True)  # all that it holds may be bundled
    environment.make()
    extra = _PROJECT["project"]["optional-dependencies"]["bundle"]
    environment.pip("install", "--no-compile", "--find-links", folder, *ours, *extra)
    options = ["--noconfirm", "--clean", "--log-level=WARN", "--distpath", DIST]
    spec = ROOT / "scripts/bundle.spec"
    _run(environment, "PyInstaller", *options, "--workpath", DIST / "work", spec)
    return DIST / "cortexlite"


def _cortexlite_wheel(tools: Environment, folder: Path) -> Path:
    say("Building cortexlite, with its CPU kernels")
    _run(tools, "hatchling", "build", "--target=wheel", "--directory", folder, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    require_kernels(wheel)
    return wheel


def require_kernels(wheel: Path) -> None:
    note = zipfile.Path(wheel, "cortexlite/worker/kernels/lib/unbuilt.txt")
    if note.exists():
        raise Failure(f"The wheel would have no CPU kernels, because {note.read_text('utf-8')}.")


def _trimmed(wheel: Path, tools: Environment, folder: Path) -> Path:
    """CMake's own install puts headers and a second copy of each library beside the package."""
    _run(tools, "wheel", "unpack", "--dest", folder, wheel)
    (unpacked,) = folder.iterdir()
    for entry in list(unpacked.iterdir()):
        if not entry.name.startswith("llama_cpp"):
            shutil.rmtree(entry)
    if sys.platform == "linux":  # auditwheel will add this library
        licence = system_licence("libgomp.so.1")
        if not licence:
            raise Failure("libgomp's licence was not found. Build on Debian or on Ubuntu.")
        (unpacked / "llama_cpp/licences/libgomp").mkdir()
        shutil.copy(licence.file, unpacked / "llama_cpp/licences/libgomp/LICENSE")
    _run(tools, "wheel", "pack", "--dest-dir", folder, unpacked)
    return next(folder.glob("*.whl"))


def _finish(wheel: Path, tools: Environment, folder: Path) -> None:
    """On Linux, add the libraries that a system may lack, and tag it with the glibc it needs."""
    if sys.platform != "linux":
        shutil.copy(wheel, folder)
        return
    left_out = [f"--exclude={name}" for name in _DRIVER_LIBRARIES]
    _run(tools, "auditwheel", "repair", *left_out, "--wheel-dir", folder, wheel)


def _run(environment: Environment, module: str, *arguments: object, **options) -> None:
    """Its output is shown only if it fails."""
    command = [environment.python, "-I", "-m", module, *map(str, arguments)]
    path = os.pathsep.join([str(environment.programs), *os.get_exec_path()])
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PATH": path}, check=False, **options
    )
    if done.returncode:
        sys.stderr.buffer.write(done.stdout + done.stderr)
        done.check_returncode()
