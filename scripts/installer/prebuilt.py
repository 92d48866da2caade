"""The wheels that a checkout installs in place of compiling. Its environment keeps a copy."""

import filecmp
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from scripts.installer.basics import Failure, digest
from scripts.installer.environment import Environment
from scripts.installer.llama import PIN

VARIABLE = "CORTEXLITE_WHEELS"
_COPIES = "wheels"


class Wheels(NamedTuple):
    llama: Path
    cortexlite: Path

    @property
    def key(self) -> str:
        return digest([(file.name, file.stat().st_size, file.stat().st_mtime) for file in self])


def found_in(folder: Path) -> Wheels:
    binding = PIN.replace("-", "_").replace("==", "-")
    return Wheels(_only(folder, f"{binding}-*.whl"), _only(folder, "cortexlite-*.whl"))


def kept(environment: Environment) -> Wheels | None:
    """Those that the variable names, or that it named last."""
    copies = environment.folder / _COPIES
    if given := os.environ.get(VARIABLE):
        wheels = found_in(Path(given))
        if not all(_same(file, copies / file.name) for file in wheels):
            forget(environment)
            copies.mkdir()
            for file in wheels:
                shutil.copy2(file, copies)
    return found_in(copies) if copies.exists() else None


def forget(environment: Environment) -> None:
    shutil.rmtree(environment.folder / _COPIES, ignore_errors=True)


def _same(file: Path, copy: Path) -> bool:
    return copy.exists() and filecmp.cmp(file, copy)


def _only(folder: Path, pattern: str) -> Path:
    files = list(folder.glob(pattern))
    if len(files) != 1:
        raise Failure(
            f"{folder} should hold one {pattern}, and holds {len(files)}. Set {VARIABLE} to a "
            "folder that scripts/wheels made, or CORTEXLITE_BACKEND to auto, which compiles."
        )
    return files[0]
