"""What PyInstaller puts in the bundle. `scripts/bundle` runs it where the wheels are installed."""

import runpy
import shutil
import sys
import sysconfig
from importlib.metadata import distribution, distributions
from pathlib import Path

from PyInstaller.building.api import COLLECT, EXE, PYZ
from PyInstaller.building.build_main import Analysis
from PyInstaller.utils.hooks import collect_submodules, copy_metadata

PACKAGE = Path(distribution("cortexlite").locate_file("cortexlite"))
LLAMA = Path(distribution("llama-cpp-python").locate_file("llama_cpp"))
system_licence = runpy.run_path(f"{SPECPATH}/installer/licences.py")["system_licence"]  # noqa: F821
# The system's own must load. A card's driver is built against them, and may need newer ones.
LEFT_OUT = ("libvulkan.so.1", "vulkan-1.dll", "libcuda.so.1", "libstdc++.so.6", "libgcc_s.so.1")


def python_licences():
    folder = sys.base_prefix if sys.platform == "win32" else sysconfig.get_path("stdlib")
    yield "Python", Path(folder, "LICENSE.txt")
    for file in (LLAMA / "licences").rglob("LICENSE*"):
        yield f"llama.cpp/{file.parent.relative_to(LLAMA / 'licences')}", file
    for package in distributions():
        for file in package.files or ():
            if ".dist-info" in file.parts[0] and (
                file.name == "METADATA"
                or file.parts[1] == "licenses"
                or file.name.startswith(("LICEN", "COPYING", "NOTICE"))
            ):
                yield "/".join([package.name, *file.parts[1:-1]]), Path(file.locate())


def system_licences(binaries):
    for _, source, _ in binaries:
        if not source.startswith(("/lib", "/usr/lib")):
            continue
        if licence := system_licence(Path(source).resolve().name):
            yield licence


analysis = Analysis(
    [PACKAGE / "__main__.py"],
    binaries=[
        (str(LLAMA / "lib"), "llama_cpp/lib"),
        (str(PACKAGE / "worker/kernels/lib"), "cortexlite/worker/kernels/lib"),
    ],
    datas=[
        (str(PACKAGE / "models.toml"), "cortexlite"),
        (str(PACKAGE / "troubleshooting.md"), "cortexlite"),
        (str(PACKAGE / "server/web"), "cortexlite/server/web"),
        (str(PACKAGE / "server/*.toml"), "cortexlite/server"),
        *copy_metadata("cortexlite", recursive=True),
    ],
    hiddenimports=[
        "readline",
        *collect_submodules("tiktoken_ext"),
        *collect_submodules("huggingface_hub"),
        *collect_submodules("shellingham"),
    ],
    excludes=[
        "tkinter",
        "hf_xet",
        "faker",
        "setuptools",
        "pip",
        "PIL._avif",
        "PIL._imagingft",
        "PIL._imagingtk",
    ],
)
binaries = [entry for entry in analysis.binaries if entry[0] not in LEFT_OUT]
program = EXE(
    PYZ(analysis.pure),
    analysis.scripts,
    [("X utf8", None, "OPTION")],  # whatever the locale is, or if there is none
    exclude_binaries=True,
    name="cortexlite",
)
folder = Path(COLLECT(program, binaries, analysis.datas, name="cortexlite").name)
for record in folder.rglob("direct_url.json"):  # it names the folder that this was built in
    record.unlink()
for name, file in (*python_licences(), *system_licences(binaries)):
    (folder / "licences" / name).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, folder / "licences" / name / file.name)
