"""Says what is missing before a compile, since a build's own error would be hard to read."""

import os
import shutil
import subprocess
from pathlib import Path

from scripts.installer.basics import WINDOWS, WINDOWS_ON_ARM

_WITHOUT_ONE = "Or set CORTEXLITE_WHEELS to a folder of prebuilt wheels: see docs/install.md."


def missing() -> str | None:
    """What this machine lacks to compile llama.cpp, and how to get it."""
    lack = _on_windows() if WINDOWS else _on_posix()
    return lack and f"{lack}\n{_WITHOUT_ONE}"


def _on_posix() -> str | None:
    compiler = os.environ.get("CXX") or "c++"
    if shutil.which(compiler.split()[0]):
        return None
    return (
        f"It needs a C++ compiler, and '{compiler}' was not found. Install build-essential "
        "(Debian, Ubuntu), gcc-c++ (Fedora), or run xcode-select --install (macOS)."
    )


def _on_windows() -> str | None:
    tools = "Tools.ARM64" if WINDOWS_ON_ARM else "Tools.x86.x64"
    if not os.environ.get("CXX") and not shutil.which("cl") and not visual_studio_has(tools):
        return (
            "It needs a C++ compiler. Install Visual Studio's Build Tools, 2022 or newer, with "
            "'Desktop development with C++'."
        )
    if not _has_long_paths():
        return (
            "Its source has paths of over 260 characters, which this Windows refuses. As an "
            r"administrator, run: reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem "
            "/v LongPathsEnabled /t REG_DWORD /d 1 /f"
        )
    return None


def visual_studio_has(component: str) -> bool:
    """CMake finds Visual Studio by itself, so it need not be on the PATH."""
    programs = os.environ.get("PROGRAMFILES(X86)", r"C:\Program Files (x86)")
    finder = Path(programs, "Microsoft Visual Studio/Installer/vswhere.exe")
    wanted = ["-products", "*", "-requires", f"Microsoft.VisualStudio.Component.VC.{component}"]
    command = [finder, *wanted, "-property", "installationPath"]
    return finder.exists() and bool(subprocess.check_output(command).strip())


def _has_long_paths() -> bool:
    import winreg

    settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            return winreg.QueryValueEx(key, "LongPathsEnabled")[0] == 1
    except FileNotFoundError:
        return False
