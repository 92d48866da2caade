"""Makes the environment, and installs whichever of llama.cpp and cortexlite has changed."""

import json
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from cortexlite import graphics
from scripts.installer import prebuilt
from scripts.installer.basics import ROOT, Failure, digest, say
from scripts.installer.choice import VARIABLE, choose
from scripts.installer.environment import Environment
from scripts.installer.llama import PIN, TITLES, BuildFailed, LlamaBuild, install_wheel

KERNELS = ROOT / "cortexlite/worker/kernels"
_RECORD = "installed.json"


@dataclass
class Installed:
    wanted: str = "auto"  # the backend, which holds until the variable is set again
    llama: str | None = None
    project: str | None = None
    extra: str = ""

    def save(self, environment: Environment) -> None:
        (environment.folder / _RECORD).write_text(json.dumps(asdict(self)))


def install(extra: str = "") -> Environment:
    environment = Environment(Path(os.environ.get("VENV") or ROOT / ".venv"))
    record = environment.folder / _RECORD
    usable = environment.python.exists() and record.exists()
    installed = Installed(**json.loads(record.read_text())) if usable else Installed()
    asked = os.environ.get(VARIABLE, "").strip().lower()
    choose(asked or "auto", cards=[])  # a misspelt backend fails before anything is changed
    installed.wanted = asked or installed.wanted
    if not usable:
        environment.make()
    if asked:  # to compile
        prebuilt.forget(environment)
        wheels = None
    else:
        wheels = prebuilt.kept(environment)
    if wheels:
        _update_llama_from(wheels, installed, environment)
    else:
        _update_llama(installed, environment, try_again=bool(asked))
    _update_project(extra, wheels, installed, environment)
    installed.save(environment)
    return environment


def _update_llama_from(
    wheels: prebuilt.Wheels, installed: Installed, environment: Environment
) -> None:
    if installed.llama == wheels.key:
        return
    installed.llama = None
    installed.save(environment)
    say(f"Installing {wheels.llama.name}")
    try:
        reason = install_wheel(wheels.llama, environment)
    except subprocess.CalledProcessError:
        reason = "pip refused it, as it says above."
    if reason:
        prebuilt.forget(environment)
        raise Failure(f"{wheels.llama.name} does not suit this machine:\n  {reason}")
    installed.llama = wheels.key


def _update_llama(installed: Installed, environment: Environment, *, try_again: bool) -> None:
    cards = graphics.cards()
    backend, advice = choose(installed.wanted, cards)
    build, for_cpu = LlamaBuild(PIN, backend, cards), LlamaBuild(PIN, "cpu", cards)
    if build.failure_note.exists() and not try_again:
        build, advice = for_cpu, build.failure_note.read_text("utf-8")
    if installed.llama == build.key:
        return
    installed.llama = None
    installed.save(environment)
    installed.llama = _install_llama(build, for_cpu, environment).key
    if advice:
        say(advice)


def _install_llama(build: LlamaBuild, for_cpu: LlamaBuild, environment: Environment) -> LlamaBuild:
    """Install `build` or, if that is for a GPU and fails, `for_cpu`. Return the one that is in."""
    try:
        build.install(environment)
        return build
    except BuildFailed as failure:
        if build.backend == "cpu":
            raise Failure(f"llama.cpp could not be built. {failure}") from None
        note = (
            f"llama.cpp could not be built for {TITLES[build.backend]}. {failure}\n"
            f"Models will run on the CPU. That build needs {graphics.needs(build.backend)}.\n"
            f"To try again: {graphics.rebuild_command(build.backend)}"
        )
    build.failure_note.write_text(note, "utf-8")
    say(note)
    return _install_llama(for_cpu, for_cpu, environment)


def _update_project(
    extra: str, wheels: prebuilt.Wheels | None, installed: Installed, environment: Environment
) -> None:
    sources = [ROOT / "pyproject.toml", KERNELS / "CMakeLists.txt", *sorted(KERNELS.glob("src/*"))]
    project = digest(str(ROOT), [file.read_bytes() for file in sources], wheels and wheels.key)
    if installed.project == project and extra in ("", installed.extra):
        return
    installed.save(environment)
    install_project(extra, wheels, environment)
    installed.project, installed.extra = project, extra


def path_line(folder: Path) -> str:
    """For a .pth file, which Pythons before 3.12.4 read in the locale's encoding, not in UTF-8."""
    return f"import sys; sys.path.append({str(folder)!a})\n"


def install_project(extra: str, wheels: prebuilt.Wheels | None, environment: Environment) -> None:
    tools = f" and its {extra} tools" if extra else ""
    kernels = (
        "" if wheels else ", and compiling its CPU kernels. The first time, that takes minutes."
    )
    say(f"Installing cortexlite{tools}{kernels}")
    variables = {}  # for scripts/build_kernels.py
    if extra == "test":
        variables["KERNELS_WERROR"] = "1"
    if wheels:
        variables["KERNELS_WHEEL"] = str(wheels.cortexlite)
    environment.pip("install", "--editable", f"{ROOT}[{extra}]" if extra else ROOT, **variables)
    if not str(ROOT).isascii():
        for file in environment.folder.glob("[Ll]ib/**/_editable_impl_cortexlite.pth"):
            file.write_text(path_line(ROOT))
    # An editable install gets no bytecode, and PYTHONDONTWRITEBYTECODE would leave it so.
    python = environment.python
    subprocess.run([python, "-m", "compileall", "-q", ROOT / "cortexlite"], check=True)
    if extra == "test":
        subprocess.run([python, "-m", "tests.kit.llama_source"], cwd=ROOT, check=True)
    if (unbuilt := KERNELS / "lib/unbuilt.txt").exists():
        reason = unbuilt.read_text("utf-8")
        say(f"llama.cpp's CPU kernels will run in place of ours, because {reason}.")
