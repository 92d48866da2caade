"""The checkpoint store: states in host memory, within --cache-memory.

It holds two things. A checkpoint lets a recurrent or sliding-window model go back to an earlier
token. A saved prefix is all of a slot that was evicted from the KV cache. When the budget is full
the least recently used state is dropped, or with --cache-dir goes to disk.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from cortexlite.worker.background import Background
from cortexlite.worker.engine.kv.keys import Keys, common_length
from cortexlite.worker.llama.context import State

if TYPE_CHECKING:
    from cortexlite.worker.engine.kv.disk import CacheFolder

_MOST_ENTRIES = 256
_NEGLIGIBLE = 64  # tokens. A prefix that adds no more than these to another is not kept.
_SPACING = 0.92  # each checkpoint is at this share of the next, so an edit reuses at least that
_SHORTEST_SPACING = 64
_MOST_SPACED = 32


@dataclass(eq=False)
class Checkpoint:
    """The state after `length` tokens."""

    length: int
    state: State | None  # None once it has been dropped, or while it is on disk
    on_card: bool = False  # `state` only points at its tensors


@dataclass(eq=False)
class SavedPrefix:
    keys: Keys
    whole: Checkpoint
    checkpoints: list[Checkpoint]
    file: Path | None = None
    lengths_on_disk: tuple[int, ...] = ()  # of the checkpoints in that file


def latest(checkpoints: Iterable[Checkpoint], length: int) -> Checkpoint | None:
    """The last checkpoint within the first `length` tokens."""
    usable = (c for c in checkpoints if c.length <= length and c.state is not None)
    return max(usable, key=lambda checkpoint: checkpoint.length, default=None)


def spaced_lengths(length: int, most: int) -> list[int]:
    """Where a long prompt gets checkpoints in case it is edited later, shortest first."""
    lengths: list[int] = []
    while len(lengths) < min(most, _MOST_SPACED) and length > 2 * _SHORTEST_SPACING:
        length = min(round(length * _SPACING), length - _SHORTEST_SPACING)
        lengths.append(length)
    return lengths[::-1]


class CheckpointStore:
    def __init__(
        self, budget: int, *, needs_checkpoints: bool, disk: "CacheFolder | None" = None
    ) -> None:
        """With `needs_checkpoints`, a saved prefix serves only whole or up to a checkpoint."""
        self.budget = budget
        self.largest = max(budget, disk.size if disk else 0)
        self._needs_checkpoints = needs_checkpoints
        self._disk = disk
        self.reader = Background()
        self._entries = disk.entries()[-_MOST_ENTRIES:] if disk else []  # least recently used first
        # In the same order. The keys are weak, so a checkpoint that nothing holds is not counted.
        self._sizes: WeakKeyDictionary[Checkpoint, int] = WeakKeyDictionary()

    def keep(self, checkpoint: Checkpoint) -> None:
        """Count a checkpoint as just used, and drop the oldest that no longer fit."""
        assert checkpoint.state is not None
        self._sizes.pop(checkpoint, None)
        self._sizes[checkpoint] = len(checkpoint.state)
        while sum(self._sizes.values()) > self.budget:
            oldest = next(iter(self._sizes))
            for entry in [entry for entry in self._entries if entry.whole is oldest]:
                self._write(entry)
                entry.checkpoints = []
            oldest.state = None
            del self._sizes[oldest]

    def lacks(self, keys: Keys) -> bool:
        return self.find(keys)[1] + _NEGLIGIBLE < len(keys)

    def add(self, entry: SavedPrefix) -> None:
        for old in list(self._entries):
            covered = self.usable_length(entry, old.keys)
            if covered + _NEGLIGIBLE >= len(old.keys):
                self._entries.remove(old)
                if self._disk and (file := old.file):  # which a failed read may forget meanwhile
                    self._disk.delete(file)
        self._entries = [*self._entries[1 - _MOST_ENTRIES :], entry]
        assert entry.whole.state is not None
        if len(entry.whole.state) > self.budget:  # it would only push all else out
            self._write(entry)
            entry.whole.state, entry.checkpoints = None, []
        else:
            self.keep(entry.whole)

    def find(self, keys: Keys) -> tuple[SavedPrefix | None, int]:
        """The entry that has the longest usable start of `keys`, and that length."""
        self._entries = [e for e in self._entries if e.file or e.whole.state is not None]
        found = ((entry, self.usable_length(entry, keys)) for entry in self._entries)
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def open(self, entry: SavedPrefix) -> Future[SavedPrefix | None] | None:
        """Start to get an entry's states, unless the reader is busy with another file.

        The future holds None if the entry's file is gone or damaged.
        """
        self._entries.remove(entry)
        self._entries.append(entry)
        if self._disk and entry.whole.state is None:
            return self.reader.start(partial(self._disk.read, entry))
        self.keep(entry.whole)
        opened: Future[SavedPrefix | None] = Future()
        opened.set_result(entry)
        return opened

    def flush(self) -> None:
        """Write all that is not on disk yet, one entry at a time so that none is left out."""
        if self._disk:
            self._disk.wait()
            for entry in self._entries:
                self._write(entry)
                self._disk.wait()

    def _write(self, entry: SavedPrefix) -> None:
        if self._disk and not entry.file and entry.whole.state is not None:
            self._disk.write(entry)

    def usable_length(self, entry: SavedPrefix, keys: Keys) -> int:
        """How many of the first `keys` an entry can restore."""
        common = common_length(entry.keys, keys)
        if not self._needs_checkpoints or common == len(entry.keys):
            return common
        if entry.whole.state is None:
            return max((length for length in entry.lengths_on_disk if length <= common), default=0)
        checkpoint = latest(entry.checkpoints, common)
        return checkpoint.length if checkpoint else 0
