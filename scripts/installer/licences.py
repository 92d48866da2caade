"""The licences of system libraries that we ship. Only Debian's family says where those are."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple


class Licence(NamedTuple):
    package: str
    file: Path


def system_licence(library: str) -> Licence | None:
    if not shutil.which("dpkg"):
        return None
    owners = subprocess.run(
        ["dpkg", "-S", f"*-linux-gnu/{library}"], capture_output=True, text=True
    )
    for line in owners.stdout.splitlines():
        package = line.partition(":")[0]
        if (file := Path("/usr/share/doc", package, "copyright")).exists():
            return Licence(package, file)
    return None
