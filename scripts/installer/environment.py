"""A Python environment, and the programs in it."""

import os
import subprocess
import sys
import venv
from pathlib import Path

from scripts.installer.basics import WINDOWS, Failure, say


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.programs = self.folder / ("Scripts" if WINDOWS else "bin")
        self.python = self.program("python")

    def program(self, name: str) -> Path:
        return self.programs / (f"{name}.exe" if WINDOWS else name)

    def make(self) -> None:
        """One that works is left as it is."""
        has_pip = [self.python, "-c", "import pip"]
        if self.python.exists() and subprocess.run(has_pip, check=False).returncode == 0:
            return
        say(f"Making a Python environment in {self.folder}")
        try:
            venv.create(self.folder, clear=True, symlinks=not WINDOWS, with_pip=True)
        except subprocess.CalledProcessError:
            raise Failure("That failed. On Debian and Ubuntu, install python3-venv.") from None

    def pip(self, *arguments: object, **variables: str) -> None:
        # Without -I, pip would take what is on PYTHONPATH for installed.
        command = [self.python, "-I", "-m", "pip", "--disable-pip-version-check", "-qq"]
        command += map(str, arguments)
        subprocess.run(command, stdout=sys.stderr, env=os.environ | variables, check=True)
