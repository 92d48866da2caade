"""Where the checkout and the cache of builds are, and how the installer speaks and fails."""

import hashlib
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WINDOWS = sys.platform == "win32"
WINDOWS_ON_ARM = sysconfig.get_platform() == "win-arm64"  # not an x86-64 Python that it emulates


def _cache() -> Path:
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen, "cortexlite")
    if WINDOWS:  # the folder `cortexlite` there holds the user's models
        return Path(os.environ["LOCALAPPDATA"], "cortexlite-cache")
    return Path.home() / ".cache/cortexlite"


CACHE = _cache()


class Failure(Exception):
    """The message says why, and what to do."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def build_folder() -> tempfile.TemporaryDirectory[str]:
    """Visual Studio's helpers outlive a build, and may keep its folder from being deleted."""
    os.environ["MSBUILDDISABLENODEREUSE"] = "1"
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
