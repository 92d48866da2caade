"""--cache-dir: saved prefixes as files, which outlive the worker.

A file is a line of JSON, the keys, each state, and a CRC-32 of all that. It is only a cache, so
one that is damaged, or is of another version, is deleted.
"""

import hashlib
import os
import sys
import tempfile
import time
import zlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from msgspec import Struct

from cortexlite.ipc.errors import InvalidInput
from cortexlite.worker.engine.kv.checkpoints import Checkpoint, SavedPrefix
from cortexlite.worker.engine.kv.keys import Keys

VERSION = 2
_FILES = "[0-9a-f]" * 16 + "-*.kv*"
_ABANDONED_SECONDS = 3600
_MOST_PENDING = 2  # writes. Each holds its states in memory, beyond --cache-memory.
_DAMAGED = (ValueError, msgspec.MsgspecError)


class _Head(Struct):
    version: int
    key: str
    states: list[tuple[int, int]]  # tokens and bytes: the whole entry's, then each checkpoint's


class CacheFolder:
    def __init__(self, folder: Path, size: int, settings: str) -> None:
        """`settings` is all that shapes a state. Other settings and models may share the folder."""
        self.size = size
        self._folder = folder
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._key = hashlib.sha256(settings.encode()).hexdigest()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InvalidInput(
                f"--cache-dir {folder} cannot be written: {error.strerror}."
            ) from None

    def entries(self) -> list[SavedPrefix]:
        self.wait()
        found = []
        for _, _, path in self._trim():
            if path.match(f"{self._key[:16]}-*.kv"):
                with suppress(OSError):
                    try:
                        with path.open("rb") as file:
                            _, head, keys = self._read_head(file)
                    except _DAMAGED:
                        path.unlink()
                        continue
                    lengths = tuple(length for length, _ in head.states[1:])
                    found.append(SavedPrefix(keys, Checkpoint(len(keys), None), [], path, lengths))
        return found

    def write(self, entry: SavedPrefix) -> None:
        """Start writing it, on another thread, so that the steps go on meanwhile."""
        kept = [
            (c.length, c.state) for c in (entry.whole, *entry.checkpoints) if c.state is not None
        ]
        while kept and sum(len(state) for _, state in kept) + entry.keys.nbytes > self.size:
            kept.pop(1 if len(kept) > 1 else 0)  # checkpoints go first, and the whole state last
        if not kept:
            return
        head = _Head(VERSION, self._key, [(length, len(state)) for length, state in kept])
        parts = [
            memoryview(msgspec.json.encode(head) + b"\n"),
            entry.keys.data,
            *(s.data for _, s in kept),
        ]
        name = f"{self._key[:16]}-{hashlib.sha256(entry.keys.data).hexdigest()[:32]}"
        entry.file = self._folder / f"{name}.kv"
        entry.lengths_on_disk = tuple(length for length, _ in kept[1:])
        self.wait(leaving=_MOST_PENDING - 1)
        self._pending.append(self._writer.submit(self._store, parts, entry.file))

    def delete(self, file: Path) -> None:
        """After any write of it that is still to come."""
        self._writer.submit(file.unlink, missing_ok=True)

    def wait(self, leaving: int = 0) -> None:
        """Until no more than this many writes are unfinished."""
        while len(self._pending) > leaving:
            self._pending.popleft().result()

    def _store(self, parts: list[memoryview], path: Path) -> None:
        partial = None
        try:
            self._trim(sum(part.nbytes for part in parts) + 4)
            handle, partial = tempfile.mkstemp(".kv.part", path.stem, self._folder)  # mode 0600
            with os.fdopen(handle, "wb") as file:
                check = 0
                for part in parts:
                    file.write(part)
                    check = zlib.crc32(part, check)
                file.write(check.to_bytes(4))
            Path(partial).replace(path)
        except OSError as error:
            print(f"A prefix was not saved in {self._folder}: {error.strerror}", file=sys.stderr)
            if partial:
                Path(partial).unlink(missing_ok=True)

    def read(self, entry: SavedPrefix) -> SavedPrefix | None:
        assert entry.file
        self.wait()
        with suppress(OSError):
            with suppress(*_DAMAGED), entry.file.open("rb") as file:
                check, head, keys = self._read_head(file)
                states = [np.fromfile(file, np.uint8, size) for _, size in head.states]
                for state in states:
                    check = zlib.crc32(state.data, check)
                if file.read() == check.to_bytes(4) and np.array_equal(keys, entry.keys):
                    os.utime(entry.file)
                    whole, *rest = map(Checkpoint, (length for length, _ in head.states), states)
                    return SavedPrefix(keys, whole, rest)
            entry.file.unlink()
        return None

    def _read_head(self, file: BinaryIO) -> tuple[int, _Head, Keys]:
        """The CRC-32 so far, the head and the keys. Raises ValueError if they are unusable."""
        line = file.readline(2**20)
        head = msgspec.json.decode(line, type=_Head)
        sizes = [8 * length for length, _ in head.states[:1]] + [size for _, size in head.states]
        complete = min(sizes) > 0 and len(line) + sum(sizes) + 4 == os.fstat(file.fileno()).st_size
        if (head.version, head.key) != (VERSION, self._key) or not complete:
            raise ValueError
        keys = file.read(sizes[0])
        return zlib.crc32(line + keys), head, np.frombuffer(keys, np.int64)

    def _trim(self, room: int = 0) -> list[tuple[float, int, Path]]:
        """Delete the oldest files until `room` more bytes fit. Return the rest, oldest first."""
        files = []
        for path in self._folder.glob(_FILES):
            with suppress(OSError):
                status = path.stat()
                if path.suffix == ".part" and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
                else:
                    files.append((status.st_mtime, status.st_size, path))
        files.sort()
        while files and sum(size for _, size, _ in files) + room > self.size:
            with suppress(OSError):
                files.pop(0)[2].unlink()
        return files
