"""The books of the KV cache: which slot holds which tokens, and how many cells they fill.

A slot is one of llama.cpp's sequence ids. It is free, held by a running sequence, or idle: kept
for its prefix until its id or its cells are needed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from cortexlite.worker.engine.kv.checkpoints import Checkpoint, CheckpointStore, SavedPrefix, latest
from cortexlite.worker.engine.kv.keys import Keys, common_length, unplaced
from cortexlite.worker.llama.context import State

_WORTH_SAVING = 256  # tokens that no other slot holds
_WORTH_RESTORING = 64


@dataclass(frozen=True)
class CachePolicy:
    """What a model's memory allows."""

    slots: int
    divisible: bool = True  # a slot can be cut short. A recurrent state cannot.
    window: int = 0
    own_windows: bool = False  # llama.cpp never frees a window's cells while slots share them
    state_bytes: int = 0

    @property
    def checkpoints(self) -> bool:
        """Whether going back to an earlier token may need the state that was saved there."""
        return bool(self.window) or not self.divisible


class Memory(Protocol):
    def fork(self, source: int, target: int) -> None: ...

    def truncate(self, slot: int, length: int) -> None: ...

    def first_position(self, slot: int) -> int: ...

    def save(self, slot: int, *, partial: bool, limit: int = ...) -> State | None: ...

    def restore(self, slot: int, state: State, *, partial: bool) -> bool: ...


class Prefix(NamedTuple):
    slot: int
    length: int
    common: int = 0  # the most that any slot has in common, even if it cannot lend that


NO_PREFIX = Prefix(-1, 0)


class KVCache:
    def __init__(
        self, memory: Memory, cells: int, policy: CachePolicy, checkpoint_store: CheckpointStore
    ) -> None:
        self.cells = cells
        self.policy = policy
        self.checkpoint_store = checkpoint_store
        self.used = 0
        self.lengths = [0] * policy.slots
        self._memory = memory
        self._keys = np.empty((policy.slots, cells), np.int64)
        self._unplaced = [0] * policy.slots
        self._checkpoints: list[list[Checkpoint]] = [[] for _ in range(policy.slots)]
        # Slots only ever share leading cells, so one number describes each pair.
        self._shared = np.zeros((policy.slots, policy.slots), np.int64)
        self._free = list(reversed(range(policy.slots)))
        self._idle: dict[int, int] = {}  # slot -> its prompt's length, least recently used first
        self._running: list[int] = []

    def longest_prefix(self, keys: Keys, prompt_length: int) -> Prefix:
        """The longest start of `keys` that some slot can lend."""
        best, best_rank, most = NO_PREFIX, (0, False), 0
        for slot in (*self._running, *self._idle):
            length = common_length(keys, self._keys[slot, : self.lengths[slot]])
            most = max(most, length)
            if length >= max(best.length, 1) and not self._is_at_hand(slot, length):
                checkpoint = latest(self._checkpoints[slot], length)
                length = checkpoint.length if checkpoint else 0
            rank = (length, self._idle.get(slot) == prompt_length)
            if length and rank > best_rank:
                best, best_rank = Prefix(slot, length), rank
        return best._replace(common=most)

    def pinned(self, prefix: Prefix = NO_PREFIX) -> int:
        """The cells that eviction cannot free, once a new sequence holds `prefix` as well."""
        running = self._running
        shared = np.tril(self._shared[np.ix_(running, running)], -1)
        cells = sum(self.lengths[slot] for slot in running) - shared.max(axis=1, initial=0).sum()
        if prefix.slot in self._idle:
            held = int(self._shared[prefix.slot, running].max(initial=0))
            cells += max(0, prefix.length - held)
        return int(cells)

    def claim(self, prefix: Prefix, prompt_length: int) -> int:
        """A slot that holds `prefix`, or nothing if that fails. One must be free or idle."""
        source, length, _ = prefix
        if self._supersedes(prefix, prompt_length):
            self._save_prefix(slot := source, kept=length)
            del self._idle[slot]
        else:
            slot = self._empty_slot(sparing=source)
            if length:
                self._fork(source, slot)
                if source in self._idle and 2 * length >= self.lengths[source]:
                    self._idle[source] = self._idle.pop(source)
        self._running.append(slot)
        self._go_back(slot, length, forked=slot != source)
        return slot

    def recall(self, keys: Keys, beat: int, room: int) -> int | None:
        """A slot with an archived start of `keys`, if one is well over `beat` long and fits."""
        found, length = self.checkpoint_store.find(keys)
        if not found or len(found.keys) > room:
            return None
        if length - beat < max(_WORTH_RESTORING, len(found.keys) // 32):
            return None
        if not (entry := self.checkpoint_store.open(found)) or (state := entry.whole.state) is None:
            return None
        checkpoints = [(c, c.state) for c in entry.checkpoints if c.length <= length]
        slot = self._empty_slot()
        self._running.append(slot)
        self.make_room(len(entry.keys))
        if not self._memory.restore(slot, state, partial=False):
            self._memory.truncate(slot, 0)
            return slot
        self.extend(slot, entry.keys)
        # Making room has filled the checkpoint store, and may have pushed these out of it.
        self._checkpoints[slot] = [Checkpoint(c.length, s) for c, s in checkpoints if s is not None]
        self._go_back(slot, length, forked=False)
        for checkpoint in self._checkpoints[slot]:
            self.checkpoint_store.keep(checkpoint)
        return slot

    def snapshot(self, slot: int) -> Checkpoint:
        return Checkpoint(self.lengths[slot], self._memory.save(slot, partial=True))

    def checkpoint(self, slot: int) -> None:
        """Keep a way back to where a slot now stands."""
        if (checkpoint := self.snapshot(slot)).state is not None:
            self._checkpoints[slot].append(checkpoint)
            self.checkpoint_store.keep(checkpoint)

    def refresh(self, slot: int, lengths: Iterable[int]) -> None:
        """Count the checkpoints that serve these lengths as just used."""
        for length in lengths:
            if checkpoint := latest(self._checkpoints[slot], length):
                self.checkpoint_store.keep(checkpoint)

    def rewind(self, slot: int, checkpoint: Checkpoint | None) -> None:
        """Take a slot back to a checkpoint or, failing that, to its start."""
        state = checkpoint.state if checkpoint else None
        if checkpoint and state is not None and self._memory.restore(slot, state, partial=True):
            self.truncate(slot, checkpoint.length)
        else:
            self.truncate(slot, 0)

    def position(self, slot: int, length: int) -> int:
        """The position that follows a slot's first `length` cells."""
        if not self._unplaced[slot]:
            return length
        later = unplaced(self._keys[slot, length : self.lengths[slot]])
        return length - self._unplaced[slot] + later

    def extend(self, slot: int, keys: Sequence[int] | Keys) -> None:
        start = self.lengths[slot]
        self.lengths[slot] += len(keys)
        self._keys[slot, start : self.lengths[slot]] = keys
        if isinstance(keys, np.ndarray):
            self._unplaced[slot] += unplaced(keys)
        self.used += len(keys)

    def truncate(self, slot: int, length: int) -> None:
        if length < self.lengths[slot]:
            position = self.position(slot, length)
            self._memory.truncate(slot, position)
            self._unplaced[slot] = length - position
            self.used -= self.lengths[slot] - max(length, int(self._shared[slot].max()))
            self.lengths[slot] = length
            self._shared[slot] = self._shared[:, slot] = np.minimum(self._shared[slot], length)
            kept = (c for c in self._checkpoints[slot] if c.state is not None)
            self._checkpoints[slot] = [c for c in kept if c.length <= length]

    def retire(self, slot: int, prompt_length: int) -> None:
        self._running.remove(slot)
        self._idle[slot] = prompt_length
        if not self.lengths[slot]:
            self._evict(slot)

    def make_room(self, cells: int) -> bool:
        """Evict idle entries until this many cells are free, or none is left to evict."""
        while self.cells - self.used < cells and self._idle:
            self.evict_oldest()
        return self.cells - self.used >= cells

    def cap_idle(self, cells: int) -> None:
        """Evict all but the newest entry while idle ones fill more than this many cells."""
        while len(self._idle) > 1 and self.used - self.pinned() > cells:
            self.evict_oldest()

    def evict_oldest(self) -> bool:
        """False if no entry is idle."""
        if not self._idle:
            return False
        self._evict(next(iter(self._idle)))
        return True

    def _is_at_hand(self, slot: int, length: int) -> bool:
        """Whether a slot can go on from its first `length` tokens without a checkpoint."""
        if length == self.lengths[slot] or not self.policy.checkpoints:
            return True
        earliest = max(0, self.position(slot, length) - self.policy.window)
        return self.policy.divisible and self._memory.first_position(slot) <= earliest

    def _go_back(self, slot: int, length: int, *, forked: bool) -> None:
        if length and not self._is_at_hand(slot, length):
            return self.rewind(slot, latest(self._checkpoints[slot], length))
        self.truncate(slot, length)
        if length and forked and self.policy.own_windows:
            self.rewind(slot, self.snapshot(slot))  # which makes a copy of the window

    def _supersedes(self, prefix: Prefix, prompt_length: int) -> bool:
        """Whether the new sequence takes the entry over, instead of copying from it."""
        if prefix.slot not in self._idle:
            return False
        entry_prompt = self._idle[prefix.slot]
        continues = prefix.length == self.lengths[prefix.slot]
        # A repeated request that replaces its earlier reply gets the same cells in the same
        # order. llama.cpp's attention sums in cell order, so a seed needs that.
        repeats = entry_prompt == prompt_length == prefix.length + 1
        return continues or repeats or (not self._free and len(self._idle) == 1)

    def _empty_slot(self, sparing: int = -1) -> int:
        if not self._free:
            self._evict(next(slot for slot in self._idle if slot != sparing))
        return self._free.pop()

    def _fork(self, source: int, slot: int) -> None:
        self._memory.fork(source, slot)
        length = self.lengths[slot] = self.lengths[source]
        self._keys[slot, :length] = self._keys[source, :length]
        self._unplaced[slot] = self._unplaced[source]
        self._checkpoints[slot] = list(self._checkpoints[source])
        shared = self._shared[source].copy()
        shared[source] = length
        self._shared[slot] = self._shared[:, slot] = shared

    def _evict(self, slot: int) -> None:
        self._save_prefix(slot)
        self.truncate(slot, 0)
        del self._idle[slot]
        self._free.append(slot)

    def _save_prefix(self, slot: int, kept: int = 0) -> None:
        """Save a slot that is about to lose all but its first `kept` tokens."""
        keys = self._keys[slot, : self.lengths[slot]]
        lost = len(keys) - max(kept, int(self._shared[slot].max()))
        if lost >= _WORTH_SAVING and self.checkpoint_store.lacks(keys):
            state = self._memory.save(slot, partial=False, limit=self.checkpoint_store.largest)
            if state is not None:
                whole = Checkpoint(len(keys), state)
                self.checkpoint_store.add(
                    SavedPrefix(keys.copy(), whole, list(self._checkpoints[slot]))
                )
