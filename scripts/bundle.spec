"""What PyInstaller puts in the bundle. `scripts/bundle` runs it."""

import shutil
import subprocess
import sysconfig
from importlib.metadata import distribution, distributions
from pathlib import Path

from PyInstaller.building.api import COLLECT, EXE, PYZ
from PyInstaller.building.build_main import Analysis
from PyInstaller.utils.hooks import collect_submodules, copy_metadata

ROOT = Path(SPECPATH).parent  # noqa: F821
PACKAGE = ROOT / "cortexlite"
LLAMA = Path(distribution("llama-cpp-python").locate_file("llama_cpp"))


def python_licences():
    yield "cortexlite", ROOT / "LICENSE"
    yield "Python", Path(sysconfig.get_path("stdlib")) / "LICENSE.txt"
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
    """Of the system's libraries that came along. Only Debian's family says where those are."""
    for _, source, _ in binaries if shutil.which("dpkg") else ():
        if source.startswith(("/lib", "/usr/lib")):
            pattern = f"*/{Path(source).resolve().name}"
            owner = subprocess.run(
                ["dpkg", "-S", pattern], capture_output=True, text=True
            ).stdout.partition(":")[0]
            if (file := Path("/usr/share/doc", owner, "copyright")).exists():
                yield owner, file


analysis = Analysis(
    [PACKAGE / "__main__.py"],
    pathex=[str(ROOT)],
    binaries=[
        *((str(file), "llama_cpp/lib") for file in (LLAMA / "lib").glob("*.so")),
        *((str(file), "llama_cpp/lib") for file in (LLAMA / "lib").glob("*.so.?")),
        (str(PACKAGE / "worker/kernels/lib"), "cortexlite/worker/kernels/lib"),
    ],
    datas=[
        (str(ROOT / "models.toml"), "cortexlite"),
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
program = EXE(
    PYZ(analysis.pure),
    analysis.scripts,
    [("X utf8", None, "OPTION")],  # whatever the locale is, or if there is none
    exclude_binaries=True,
    name="cortexlite",
)
folder = Path(COLLECT(program, analysis.binaries, analysis.datas, name="cortexlite").name)
for record in folder.rglob("direct_url.json"):  # it names the folder that this was built in
    record.unlink()
for name, file in (*python_licences(), *system_licences(analysis.binaries)):
    (folder / "licences" / name).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, folder / "licences" / name / file.name)
