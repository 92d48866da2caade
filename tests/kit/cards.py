"""Virtual graphics cards, for any program on llama.cpp. They say nothing of a real card's kernels.

As on a real card, host code that reads a device address crashes, an allocation past the free
memory fails, and an operation on weights in host memory moves to the card from 32 rows.
"""

import hashlib
import os
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from filelock import FileLock

from tests.kit.llama_source import fetched

MIB = 2**20
_SOURCE = Path(__file__).with_name("cards.cpp")
# Each backend's way to hide its devices. Metal has none, so these tests need Linux.
NO_REAL_CARDS = {
    "CORTEXLITE_DEVICE": "auto",
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1"),
    "GGML_VK_VISIBLE_DEVICES": "",
}
_ACCOUNT = struct.Struct("8Q")


class Account(NamedTuple):
    used: int = 0
    peak: int = 0
    refused: int = 0  # allocations
    uploaded: int = 0  # bytes, apart from the weights that stay
    downloaded: int = 0
    graphs: int = 0
    attentions: int = 0  # flash-attention nodes that were run
    weights: int = 0


class Cards:
    """Processes that have the same `env` share these cards."""

    def __init__(self, folder, *mib, instant=False, hidden=0, flash=True, threads=1):
        """`instant` cards compute nothing and invent logits, so only the host's time is left.

        Each card reports `hidden` MiB as free, and will not allocate them.
        """
        if sys.platform == "win32":
            pytest.skip("the virtual cards are loaded by LD_PRELOAD")
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self.env = {
            "LD_PRELOAD": str(module()),
            "CARDS": ",".join(map(str, mib)),
            **NO_REAL_CARDS,
            "CARDS_DIR": str(folder),
            "CARDS_INSTANT": "1" if instant else "",
            "CARDS_HIDDEN": str(hidden),
            "CARDS_NO_FLASH": "" if flash else "1",
            "CARDS_THREADS": str(threads),
        }

    def account(self, card="*"):
        """The sum over the processes that are alive, for one card or for all."""
        files = [f for f in self._folder.glob(f"*.{card}") if psutil.pid_exists(int(f.stem))]
        each = [_ACCOUNT.unpack(file.read_bytes()) for file in files]
        return Account(*map(sum, zip(*each, strict=True)))

    def occupy(self, card, mib):
        """Play another program, which holds this much of a card."""
        (self._folder / f"{os.getpid()}.{card}").write_bytes(_ACCOUNT.pack(*Account(mib * MIB)))


def module():
    """The compiled backend. It is built once for each version of its source."""
    source = fetched()
    digest = hashlib.sha256(_SOURCE.read_bytes() + source.name.encode()).hexdigest()[:12]
    built = Path(sys.prefix) / "share" / f"cards-{digest}.so"
    libraries = Path(find_spec("llama_cpp").origin).with_name("lib")
    with FileLock(f"{built}.lock"):
        if not built.exists():
            command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC"]
            command += ["-Wall", "-Wextra", "-Werror", _SOURCE, "-o", built]
            command += ["-isystem", source / "ggml/include", "-isystem", source / "ggml/src"]
            command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lggml", "-lggml-base"]
            subprocess.run(command, check=True)
    return built
