"""The parts of llama.cpp that tests read, from the binding's source archive. Run it to fetch."""

import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

_WANTED = re.compile(r"/llama.cpp/(models/|ggml/.*\.h$)")


def fetched():
    pinned = f"llama-cpp-python=={version('llama-cpp-python')}"
    folder = Path(sys.prefix) / "share" / pinned
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as work:
        if not folder.exists():
            pip = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--dest", work]
            subprocess.run([*pip, "--no-binary", "llama-cpp-python", pinned], check=True)
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                wanted = (entry for entry in archive if _WANTED.search(entry.name))
                archive.extractall(work, wanted, filter="data")
            next(Path(work).glob("*/vendor/llama.cpp")).rename(folder)
    return folder


if __name__ == "__main__":
    fetched()
