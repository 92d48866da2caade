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
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from msgspec import Struct

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.events import WARNING
from cortexlite.worker.engine.kv.checkpoints import Checkpoint, SavedPrefix
from cortexlite.worker.engine.kv.keys import Keys

VERSION = 3
_FILES = "[0-9a-f]" * 16 + "-*.kv*"
_ABANDONED_SECONDS = 3600
_PENDING_BYTES = 2**30  # of the writes still to come. Those are in memory, beyond --cache-memory.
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
        self._pending: dict[Future[None], int] = {}  # each write's bytes
        self._key = hashlib.sha256(settings.encode()).hexdigest()
        try:
            self._make_folder()
            # Not tempfile, which on Windows tries name after name in a folder that refuses it.
            (trial := folder / f"{self._key[:16]}-{os.getpid()}.kv.part").touch()
            trial.unlink(missing_ok=True)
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
        """Start writing it, on another thread. If the disk is too far behind, it is left out."""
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
        size = sum(part.nbytes for part in parts) + 4
        self._pending = {write: n for write, n in self._pending.items() if not write.done()}
        if self._pending and sum(self._pending.values()) + size > _PENDING_BYTES:
            self._warn("the disk is still busy with earlier ones")
            return
        name = f"{self._key[:16]}-{hashlib.sha256(entry.keys.data).hexdigest()[:32]}"
        entry.file = self._folder / f"{name}.kv"
        entry.lengths_on_disk = tuple(length for length, _ in kept[1:])
        self._pending[self._writer.submit(self._store, parts, size, entry.file)] = size

    def delete(self, file: Path) -> None:
        """After any write of it that is still to come."""
        self._writer.submit(file.unlink, missing_ok=True)

    def wait(self) -> None:
        """Until all that has been asked for so far is on the disk."""
        self._writer.submit(lambda: None).result()

    def _store(self, parts: list[memoryview], size: int, path: Path) -> None:
        partial = None
        try:
            self._make_folder()  # again, in case it was deleted to free the space
            self._trim(size)
            handle, partial = tempfile.mkstemp(".kv.part", path.stem, self._folder)  # mode 0600
            with os.fdopen(handle, "wb") as file:
                check = 0
                for part in parts:
                    file.write(part)
                    check = zlib.crc32(part, check)
                file.write(check.to_bytes(4))
            Path(partial).replace(path)
        except OSError as error:
            self._warn(error.strerror)
            if partial:
                Path(partial).unlink(missing_ok=True)

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)

    def _warn(self, why: str | None) -> None:
        print(f"{WARNING}A prompt was not saved in {self._folder}: {why}.", file=sys.stderr)

    def read(self, entry: SavedPrefix) -> SavedPrefix | None:
        """With its states. If its file is gone or damaged, None, and the entry forgets the file."""
        if not (path := entry.file):  # an earlier read has just found that
            return None
        self.wait()
        with suppress(OSError, MemoryError):
            with suppress(*_DAMAGED), path.open("rb") as file:
                check, head, keys = self._read_head(file)
                states = [np.fromfile(file, np.uint8, size) for _, size in head.states]
                for state in states:
                    check = zlib.crc32(state.data, check)
                if file.read() == check.to_bytes(4) and np.array_equal(keys, entry.keys):
                    os.utime(path)
                    whole, *rest = map(Checkpoint, (length for length, _ in head.states), states)
                    return SavedPrefix(keys, whole, rest)
            path.unlink()
        entry.file = None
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
