"""Makes the environment, and installs whichever of llama.cpp and cortexlite has changed."""

import json
import os
import subprocess
import sys
import venv
from dataclasses import asdict, dataclass
from pathlib import Path

from cortexlite import graphics
from scripts.installer.choice import VARIABLE, choose
from scripts.installer.llama import PIN, ROOT, TITLES, BuildFailed, LlamaBuild, digest, pip, say

KERNELS = ROOT / "cortexlite/worker/kernels"
VENV = Path(os.environ.get("VENV") or ROOT / ".venv").absolute()
PYTHON = VENV / "bin/python"
RECORD = VENV / "installed.json"


@dataclass
class Installed:
    wanted: str = "auto"  # the backend, which holds until the variable is set again
    llama: str | None = None
    project: str | None = None
    extra: str = ""

    def save(self) -> None:
        RECORD.write_text(json.dumps(asdict(self)))


def main(extra: str = "") -> None:
    usable = PYTHON.exists() and RECORD.exists()
    installed = Installed(**json.loads(RECORD.read_text())) if usable else Installed()
    asked = os.environ.get(VARIABLE, "").strip().lower()
    installed.wanted = asked or installed.wanted
    cards = graphics.cards()
    try:
        backend, advice = choose(installed.wanted, cards)
    except ValueError as error:
        sys.exit(f"Error: {error}")
    if not usable:
        make_environment()
    build, for_cpu = LlamaBuild(PIN, backend, cards), LlamaBuild(PIN, "cpu", cards)
    if build.failure_note.exists() and not asked:  # a failed build is tried again only on request
        build, advice = for_cpu, build.failure_note.read_text("utf-8")
    if installed.llama != build.key:
        installed.llama = None
        installed.save()
        installed.llama = install_llama(build, for_cpu).key
        if advice:
            say(advice)
    sources = [ROOT / "pyproject.toml", KERNELS / "CMakeLists.txt", *sorted(KERNELS.glob("src/*"))]
    project = digest(str(ROOT), [file.read_bytes() for file in sources])
    if installed.project != project or extra not in ("", installed.extra):
        installed.save()
        install_project(extra)
        installed.project, installed.extra = project, extra
    installed.save()


def make_environment() -> None:
    if PYTHON.exists() and not subprocess.run([PYTHON, "-c", "import pip"], check=False).returncode:
        return
    say(f"Making a Python environment in {VENV}")
    try:
        venv.create(VENV, clear=True, symlinks=True, with_pip=True)
    except subprocess.CalledProcessError:
        sys.exit("Error: That failed. On Debian and Ubuntu, install python3-venv.")


def install_llama(build: LlamaBuild, for_cpu: LlamaBuild) -> LlamaBuild:
    """Install `build` or, if that is for a GPU and fails, `for_cpu`. Return the one that is in."""
    try:
        build.install(PYTHON)
        return build
    except BuildFailed as failure:
        if build.backend == "cpu":
            sys.exit(f"Error: llama.cpp could not be built. {failure}")
        note = (
            f"llama.cpp could not be built for {TITLES[build.backend]}. {failure}\n"
            f"Models will run on the CPU. That build needs {graphics.NEEDS[build.backend]}.\n"
            f"To try again: {VARIABLE}={build.backend} scripts/install"
        )
    build.failure_note.write_text(note, "utf-8")
    say(note)
    return install_llama(for_cpu, for_cpu)


def install_project(extra: str) -> None:
    tools = f" and its {extra} tools" if extra else ""
    say(f"Installing cortexlite{tools}, and compiling its CPU kernels")
    if extra == "test":
        os.environ["KERNELS_WERROR"] = "1"
    pip(PYTHON, "install", "--editable", f"{ROOT}[{extra}]" if extra else ROOT)
    # An editable install gets no bytecode, and PYTHONDONTWRITEBYTECODE would leave it so.
    subprocess.run([PYTHON, "-m", "compileall", "-q", ROOT / "cortexlite"], check=True)
    if extra == "test":
        subprocess.run([PYTHON, "-m", "tests.kit.llama_source"], cwd=ROOT, check=True)
    if (unbuilt := KERNELS / "lib/unbuilt.txt").exists():
        say(f"llama.cpp's CPU kernels will run in place of ours, because {unbuilt.read_text()}.")


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)  # it served to find this package, and builds must not see it
    try:
        main(*sys.argv[1:2])
    except subprocess.CalledProcessError as error:
        sys.exit(f"Error: {' '.join(map(str, error.cmd[1:]))} failed, as it says above.")
    except KeyboardInterrupt:
        sys.exit(130)
