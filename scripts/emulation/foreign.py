"""What is common to every other platform: a Python, its packages, llama.cpp and our kernels."""

import filecmp
import os
import shutil
import subprocess
import sys
import tomllib
from abc import ABC, abstractmethod
from pathlib import Path

from filelock import FileLock

from scripts.installer.basics import CACHE, ROOT, digest, say
from scripts.installer.llama import PIN, LlamaBuild

KERNELS = Path("cortexlite/worker/kernels")
# llama.cpp's backends are modules, as in the wheels, but there is one for the CPU. Nothing is timed
# under an emulator, so its C++ is optimised less, which compiles sooner.
_LLAMA_FLAGS = (
    "-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DCMAKE_INSTALL_BINDIR=llama_cpp/lib "
    "-DCMAKE_CXX_FLAGS_RELEASE=-O1"
)
# Of the tests' tools, those that every platform gets.
_TEST_PACKAGES = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "openai", "jsonschema")


def run(*command: object, **options) -> None:
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True, **options)


class Foreign(ABC):
    name: str  # also of its CMake toolchain file, in this folder
    conda_platform: str
    uv_platform: str
    site_packages: str  # within the Python's folder
    packages: tuple[str, ...] = ()  # beside the project's own
    llama_flags = ""
    kernel_flags: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.toolchain = Path(__file__).with_name(f"{self.name}.cmake")
        self.python = CACHE / f"{self.name}-python"
        self.site = self.python / self.site_packages
        self.folder = CACHE / f"{self.name}-{digest(ROOT)}"  # each checkout has its own
        self.checkout = self.folder / "checkout"

    @abstractmethod
    def command(self) -> list[str]:
        """That starts its Python."""

    @abstractmethod
    def variables(self) -> dict[str, str]:
        """That the command needs."""

    @abstractmethod
    def adapt(self) -> None:
        """The last step of `prepare`, for what the emulator needs."""

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.python}.lock"):
            self._install_python()
            self._copy_checkout()
            self._build_kernels()
            self.adapt()

    def cross_flag(self) -> str:
        """It names a copy of the toolchain file, so that every checkout shares the builds."""
        toolchain = CACHE / f"{self.name}-{digest(self.toolchain.read_bytes())}.cmake"
        shutil.copyfile(self.toolchain, toolchain)
        return f"-DCMAKE_TOOLCHAIN_FILE={toolchain}"

    def _install_python(self) -> None:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        wanted = [*project["dependencies"], *_TEST_PACKAGES, *self.packages]
        wanted[wanted.index(PIN)] = "diskcache"  # the binding's one other dependency
        llama = LlamaBuild(PIN, "cpu", [], f"{self.cross_flag()} {_LLAMA_FLAGS} {self.llama_flags}")
        record = self.python / f"installed-{digest(wanted, llama.key)}"
        if record.exists():
            return
        say(f"Installing a Python for {self.name}")
        shutil.rmtree(self.python, ignore_errors=True)
        conda = ["--channel=conda-forge", f"--platform={self.conda_platform}", "--no-pyc"]
        run("micromamba", "create", "-y", "-q", *conda, "--prefix", self.python, "python=3.11")
        uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--only-binary=:all:"]
        target = ["--python-version=3.11", f"--python-platform={self.uv_platform}"]
        run(*uv, *target, "--target", self.site, *wanted)
        shutil.unpack_archive(llama.wheel(Path(sys.executable)), self.site, "zip")
        # An emulator compiles bytecode slowly, and it is the same for every platform.
        if sys.version_info[:2] == (3, 11):
            compile_all = [sys.executable, "-m", "compileall", "-qq", "-j0", self.site.parent]
            subprocess.run(compile_all, check=False)  # some packages hold files for other versions
        record.touch()

    def _copy_checkout(self) -> None:
        """Files that are unchanged stay, and so keep their bytecode and objects."""
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        listed = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
        names = {name for name in listed if (ROOT / name).is_file()}
        record = self.folder / "copied.txt"
        before = record.read_text("utf-8").splitlines() if record.exists() else []
        for name in set(before) - names:
            (self.checkout / name).unlink(missing_ok=True)
        for name in names:
            copy = self.checkout / name
            if not copy.exists() or not filecmp.cmp(ROOT / name, copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, copy)
        record.write_text("\n".join(names), "utf-8")

    def _build_kernels(self) -> None:
        work, cmake = self.folder / "kernels", [sys.executable, "-m", "cmake"]
        flags = [f"--toolchain={self.toolchain}", "-DCMAKE_BUILD_TYPE=Release", *self.kernel_flags]
        for arguments in (
            ["-S", ROOT / KERNELS, "-B", work, *flags],
            ["--build", work, "--parallel", str(os.cpu_count())],
            ["--install", work, "--prefix", self.checkout / KERNELS / "lib"],
        ):
            strict = os.environ | {"KERNELS_WERROR": "1"}
            done = subprocess.run([*cmake, *arguments], capture_output=True, text=True, env=strict)
            if done.returncode:
                sys.exit(f"{done.stdout}{done.stderr}Error: The kernels did not compile.")
