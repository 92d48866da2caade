"""State in host memory: checkpoints, and whole entries that have lost their cells."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

from cortexlite.worker.engine.kv.keys import Keys, common_length
from cortexlite.worker.llama.context import State

_MOST_ENTRIES = 256
_SLIGHT = 64  # tokens. An entry with no more than these of its own is not kept.


@dataclass(eq=False)
class Checkpoint:
    """The state after `length` tokens."""

    length: int
    state: State | None  # None once the budget has taken it, or while it is on disk


@dataclass(eq=False)
class SavedPrefix:
    keys: Keys
    whole: Checkpoint
    checkpoints: list[Checkpoint]
    file: Path | None = None
    filed: tuple[int, ...] = ()  # the lengths of the checkpoints in that file


class Disk(Protocol):
    size: int

    def entries(self) -> list[SavedPrefix]: ...

    def write(self, entry: SavedPrefix) -> None: ...

    def read(self, entry: SavedPrefix) -> SavedPrefix | None: ...


def latest(checkpoints: Iterable[Checkpoint], length: int) -> Checkpoint | None:
    """The last checkpoint within the first `length` tokens."""
    usable = (c for c in checkpoints if c.length <= length and c.state is not None)
    return max(usable, key=lambda checkpoint: checkpoint.length, default=None)


class CheckpointStore:
    def __init__(self, budget: int, *, divisible: bool, disk: Disk | None = None) -> None:
        """With `divisible`, any start of an entry can be used, and not only its checkpoints."""
        self.budget = budget
        self.largest = max(budget, disk.size if disk else 0)
        self._divisible = divisible
        self._disk = disk
        self._entries = disk.entries()[-_MOST_ENTRIES:] if disk else []  # least recently used first
        # The same order. A checkpoint that no slot or entry holds any more leaves by itself.
        self._sizes: WeakKeyDictionary[Checkpoint, int] = WeakKeyDictionary()

    def keep(self, checkpoint: Checkpoint) -> None:
        """Count a checkpoint as just used, and drop the oldest that no longer fit."""
        assert checkpoint.state is not None
        self._sizes.pop(checkpoint, None)
        self._sizes[checkpoint] = len(checkpoint.state)
        while sum(self._sizes.values()) > self.budget:
            oldest = next(iter(self._sizes))
            for entry in [entry for entry in self._entries if entry.whole is oldest]:
                self._file(entry)
                entry.checkpoints = []
                if not entry.file:
                    self._entries.remove(entry)
            oldest.state = None
            del self._sizes[oldest]

    def lacks(self, keys: Keys) -> bool:
        return self.find(keys)[1] + _SLIGHT < len(keys)

    def add(self, entry: SavedPrefix) -> None:
        for old in list(self._entries):
            reach = self._reach(entry, common_length(old.keys, entry.keys))
            if reach + _SLIGHT >= len(old.keys):
                self._entries.remove(old)
                if old.file:
                    old.file.unlink(missing_ok=True)
        self._entries = [*self._entries[1 - _MOST_ENTRIES :], entry]
        assert entry.whole.state is not None
        if len(entry.whole.state) > self.budget:  # it would only push all else out
            self._file(entry)
            entry.whole.state, entry.checkpoints = None, []
        else:
            self.keep(entry.whole)

    def find(self, keys: Keys) -> tuple[SavedPrefix | None, int]:
        """The entry that has the longest usable start of `keys`, and that length."""
        found = ((e, self._reach(e, common_length(e.keys, keys))) for e in self._entries)
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def open(self, entry: SavedPrefix) -> SavedPrefix | None:
        """An entry with its states at hand. None if its file is gone or damaged."""
        self._entries.remove(entry)
        opened: SavedPrefix | None = entry
        if entry.whole.state is not None:
            self.keep(entry.whole)
        else:
            opened = self._disk.read(entry) if self._disk and entry.file else None
        self._entries += [entry] * bool(opened)
        return opened

    def flush(self) -> None:
        for entry in self._entries:
            self._file(entry)

    def _file(self, entry: SavedPrefix) -> None:
        if self._disk and not entry.file and entry.whole.state is not None:
            self._disk.write(entry)

    def _reach(self, entry: SavedPrefix, common: int) -> int:
        if self._divisible or common == len(entry.keys):
            return common
        if entry.whole.state is None:
            return max((length for length in entry.filed if length <= common), default=0)
        checkpoint = latest(entry.checkpoints, common)
        return checkpoint.length if checkpoint else 0
