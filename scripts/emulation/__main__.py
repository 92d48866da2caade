"""Runs a Python of another platform in a copy of the checkout, with all that it needs built.

    python -m scripts.emulation arm -m cortexlite doctor
    python -m scripts.emulation windows -m pytest tests/cli

`scripts/platforms` installs the compilers and emulators. Builds are kept in the cache.
"""

import os
import sys

from scripts.emulation.arm import Arm
from scripts.emulation.windows import Windows

PLATFORMS = {"arm": Arm, "windows": Windows}

if len(sys.argv) < 2 or sys.argv[1] not in PLATFORMS:
    sys.exit(__doc__)
platform = PLATFORMS[sys.argv[1]]()
platform.prepare()
command = [*platform.command(), *sys.argv[2:]]
os.chdir(platform.checkout)
os.execvpe(command[0], command, os.environ | platform.variables())
