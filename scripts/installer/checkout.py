"""The two commands of a checkout: `scripts/run` and `scripts/test`."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from scripts.installer.basics import ROOT, WINDOWS, say
from scripts.installer.environment import Environment
from scripts.installer.install import install

_KERNELS = Path("cortexlite/worker/kernels")
_BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def run(arguments: list[str]) -> NoReturn:
    environment = install()
    os.environ.setdefault("CORTEXLITE_MODELS", "smollm2-360m all-minilm @installed")
    _become(environment.program("cortexlite"), "serve", *arguments)


def test(arguments: list[str]) -> NoReturn:
    os.chdir(ROOT)
    _install_system_programs()
    environment = install("test")
    os.environ["PATH"] = f"{environment.programs}{os.pathsep}{os.environ['PATH']}"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start hundreds of processes
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy's threads would spin on other tests' cores
    _lint(environment)
    spread = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
    _become(environment.program("pytest"), *spread, "--no-loadscope-reorder", *arguments)


def _install_system_programs() -> None:
    """The page's tests drive Chromium, and the desktop example runs on Node."""
    missing = []
    if not shutil.which("node"):
        missing.append("nodejs")
    if not os.environ.get("CHROMIUM") and not any(map(shutil.which, _BROWSERS)):
        missing.append("chromium")
    if not missing:
        return
    if not shutil.which("apt-get") or os.geteuid() != 0:
        names = " ".join(missing)
        say(f"Some tests will fail until you install: {names} (CHROMIUM may name a browser)")
        return
    say(f"Installing {' '.join(missing)}")
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    subprocess.run(
        ["apt-get", "install", "-y", "-qq", *missing],
        env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
        stdout=subprocess.DEVNULL,
        check=True,
    )


def _lint(environment: Environment) -> None:
    def check(name: str, *arguments: str | Path) -> None:
        subprocess.run([environment.program(name), *arguments], check=True)

    other = "linux" if WINDOWS else "win32"
    for_other = [environment.program("mypy"), f"--platform={other}"]
    with subprocess.Popen([*for_other, f"--cache-dir=.mypy_cache/{other}"]) as beside:
        check("ruff", "check")
        check("ruff", "format", "--check")
        style = ["--dry-run", "--Werror", f"--style=file:{_KERNELS / '.clang-format'}"]
        check("clang-format", *style, *_KERNELS.glob("src/*"), *Path("tests").rglob("*.cpp"))
        check("mypy")
        check("lint-imports", "--no-logo")
    if beside.returncode:
        raise subprocess.CalledProcessError(beside.returncode, for_other)


def _become(program: Path, *arguments: str) -> NoReturn:
    """Windows has no exec. There the program gets the console's Ctrl-C too, and we wait for it."""
    if not WINDOWS:
        os.execv(program, [program, *arguments])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit(subprocess.run([program, *arguments], check=False).returncode)
