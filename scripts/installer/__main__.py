"""The one program behind the scripts of these names, on every platform. `launch` starts it."""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.installer import checkout, install, release
from scripts.installer.basics import Failure, say

COMMANDS = {
    "install": lambda arguments: install.install(*arguments[:1]),
    "run": checkout.run,
    "test": checkout.test,
    "wheels": lambda _: print(release.wheels()),
    "bundle": lambda _: print(release.bundle()),
}

for stream in (sys.stdout, sys.stderr):  # on Windows a pipe would get the ANSI code page
    stream.reconfigure(encoding="utf-8", errors="backslashreplace")

try:
    COMMANDS[sys.argv[1]](sys.argv[2:])
except Failure as failure:
    say("The install failed. docs/troubleshooting.md#the-install-fails has the usual causes.")
    sys.exit(f"Error: {failure}")
except subprocess.CalledProcessError as error:
    program, *rest = map(str, error.cmd)
    sys.exit(f"Error: {' '.join([Path(program).stem, *rest])} failed, as it says above.")
except KeyboardInterrupt:
    sys.exit(130)
