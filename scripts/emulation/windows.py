"""Windows on x86-64, under Debian's Wine 8. `windows_tests.py` chooses the tests."""

import os
import shutil
import subprocess
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from scripts.emulation.foreign import Foreign, run
from tests.kit.llama_source import fetched

_COMPILER = "x86_64-w64-mingw32-gcc-posix"
_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libgomp-1.dll", "libwinpthread-1.dll")
# Rust's standard library takes its random bytes from a library that Wine 8 lacks.
_PROCESS_PRNG = """
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* data, SIZE_T size) {
  return RtlGenRandom(data, size);
}
"""


def _in_wine(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


class Windows(Foreign):
    name = "windows"
    conda_platform = "win-64"
    uv_platform = "x86_64-pc-windows-msvc"
    site_packages = "Lib/site-packages"
    # A later numpy calls `crealf`, which Wine 8 lacks.
    packages = ("numpy==2.2.1", "anthropic", "ollama", "schemathesis", "soundfile")
    llama_flags = "-DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON"
    kernel_flags = ("-DSETS=avx2",)

    def command(self) -> list[str]:
        """A venv's, as a user has. There python.exe is a launcher, and the Python its child."""
        # With random addresses, a rare process finds its heap where Wine needs a fixed page.
        wine = 'setarch --addr-no-randomize wine "$0" "$@"'
        # Wine 8 gives a program no usable handle for output that goes to a file, so it gets a pipe.
        # What is left running in our prefix would hold that open, and is ended.
        piped = f"set -o pipefail; ({wine}; status=$?; wineserver -k; exit $status) 2>&1 | cat"
        return ["bash", "-c", piped, str(self.folder / "venv/Scripts/python.exe")]

    def variables(self) -> dict[str, str]:
        return {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEDEBUG": "-all",
            # No .NET, no browser and no menu entries. A crash ends its process, with no dialog.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d",
            "LC_ALL": "C.UTF-8",  # for file names. The ANSI code page is then 1252.
            "HF_HOME": _in_wine(Path(HF_HOME)),  # the models are fetched once
            # Wine 8 says that it has made a link, and makes none. Most Windows accounts may not.
            "HF_HUB_DISABLE_SYMLINKS": "1",
            "HF_HUB_ETAG_TIMEOUT": "300",  # the host's may be longer than Windows can wait
            "PYTHONPATH": "",
            "PYTEST_PLUGINS": "scripts.emulation.windows_tests",
            "PYTHONDONTWRITEBYTECODE": "",
            "OPENBLAS_NUM_THREADS": "1",
        }

    def adapt(self) -> None:
        for name in _RUNTIME:
            if not (self.python / name).exists():
                found = subprocess.check_output([_COMPILER, f"-print-file-name={name}"], text=True)
                shutil.copy(found.strip(), self.python)
        if not (shim := self.python / "bcryptprimitives.dll").exists():
            run(_COMPILER, "-shared", "-o", shim, "-xc", "-", input=_PROCESS_PRNG.encode())
        if not (venv := self.folder / "venv").exists():
            making = ["-m", "venv", "--system-site-packages", "--without-pip", _in_wine(venv)]
            command = ["wine", self.python / "python.exe", *making]
            subprocess.run(
                command, env=os.environ | self.variables(), capture_output=True, check=True
            )
        (venv / self.site_packages / "checkout.pth").write_text(_in_wine(self.checkout))
        # The tests would fetch llama.cpp's source with pip, which needs a compiler to read it.
        source = fetched()
        if not (link := venv / "share" / source.name).exists():
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(source)
