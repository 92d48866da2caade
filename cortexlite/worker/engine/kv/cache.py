"""The prefix cache: which slot holds which tokens, and how many KV cells they fill.

A slot is one of llama.cpp's sequence ids. It is free, held by a running sequence, or idle. An idle
slot keeps its tokens for later prompts that start the same way. When its id or its cells are
needed it is evicted, least recently used first, and a long one is saved in the checkpoint store.
A fork shares its source's cells, so a common prefix is counted once.

Most of the time that a large state takes to save goes on the system's page faults. So its memory is
touched beside the step loop first, and other slots are evicted meanwhile.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np

from cortexlite.ipc.loading import CachePolicy
from cortexlite.worker.background import Background
from cortexlite.worker.engine.kv.checkpoints import Checkpoint, CheckpointStore, SavedPrefix, latest
from cortexlite.worker.engine.kv.keys import Keys, common_length, unplaced
from cortexlite.worker.llama.context import Context, State

_WORTH_SAVING = 256  # tokens that no other slot holds
_WORTH_RESTORING = 64  # tokens beyond what a slot already offers
_LARGE_STATE_BYTES = 2**28
_PAGE_BYTES = 4096
_TABLE_BYTES_A_CELL = 64  # at most


class Prefix(NamedTuple):
    """The start of a prompt that need not be computed again."""

    slot: int | None  # None on a cache miss
    length: int
    common: int  # the most tokens that match any slot's, even where no checkpoint lets them be used


class _Eviction(NamedTuple):
    """An idle slot that leaves once there is memory for its state."""

    slot: int
    memory: Future[State]


class KVCache:
    def __init__(
        self,
        context: Context,
        policy: CachePolicy,
        checkpoint_store: CheckpointStore,
        min_saved_tokens: int = 0,
    ) -> None:
        """No state is copied to host memory to save fewer tokens than `min_saved_tokens`."""
        self.min_saved_tokens = min_saved_tokens
        self.cells = context.cells
        self.policy = policy
        self.checkpoint_store = checkpoint_store
        self.used = 0
        self.lengths = [0] * policy.slots
        self._context = context
        self._keys = np.empty((policy.slots, self.cells), np.int64)
        self._unplaced = [0] * policy.slots  # cells that take no position: see keys.py
        self._checkpoints: list[list[Checkpoint]] = [[] for _ in range(policy.slots)]
        # How many cells each pair of slots shares. Those are always their leading cells.
        self._shared = np.zeros((policy.slots, policy.slots), np.int64)
        self._free = list(reversed(range(policy.slots)))
        self._idle: dict[int, int] = {}  # slot -> its prompt's length, least recently used first
        self._running: list[int] = []
        self.allocator = Background()
        self._eviction: _Eviction | None = None

    def longest_prefix(self, keys: Keys, prompt_length: int) -> Prefix:
        """The longest start of `keys` that some slot holds. Ties go to a repeat of the prompt."""
        best_slot, best_length, best_repeats, common = None, 0, False, 0
        for slot in (*self._running, *self._idle):
            length = common_length(keys, self._keys[slot, : self.lengths[slot]])
            common = max(common, length)
            if length >= max(best_length, 1) and not self._can_truncate(slot, length):
                checkpoint = latest(self._checkpoints[slot], length)
                length = checkpoint.length if checkpoint else 0
            repeats = self._idle.get(slot) == prompt_length
            if length and (length, repeats) > (best_length, best_repeats):
                best_slot, best_length, best_repeats = slot, length, repeats
        return Prefix(best_slot, best_length, common)

    def pinned(self, prefix: Prefix | None = None) -> int:
        """The cells that eviction cannot free, once a new sequence holds `prefix` as well."""
        running = self._running
        shared = np.tril(self._shared[np.ix_(running, running)], -1)
        cells = sum(self.lengths[slot] for slot in running) - shared.max(axis=1, initial=0).sum()
        if prefix and prefix.slot in self._idle:
            held = int(self._shared[prefix.slot, running].max(initial=0))
            cells += max(0, prefix.length - held)
        return int(cells)

    def claim(self, prefix: Prefix, prompt_length: int) -> int:
        """Take a free or idle slot, and give it `prefix`. It is empty if a restore fails."""
        source, length, _ = prefix
        if source is not None and self._takes_over(source, length, prompt_length):
            slot = source
            self._save_prefix(slot, kept=length)
            del self._idle[slot]
        else:
            slot = self._empty_slot(sparing=source)
            if source is not None:
                self._fork(source, slot)
                if source in self._idle and 2 * length >= self.lengths[source]:
                    self._idle[source] = self._idle.pop(source)  # it counts as just used
        self._running.append(slot)
        self._go_back(slot, length, forked=slot != source)
        return slot

    def worth_restoring(self, keys: Keys, cached: int, room: int) -> SavedPrefix | None:
        """The checkpoint store's best entry, if it fits and gains well over `cached` tokens."""
        found, length = self.checkpoint_store.find(keys)
        if not found or len(found.keys) > room:
            return None
        return found if length - cached >= max(_WORTH_RESTORING, len(found.keys) // 32) else None

    def restore(self, entry: SavedPrefix, keys: Keys, cached: int, room: int) -> int | None:
        """A slot with an opened entry's part of `keys`, unless things changed while it was read."""
        state, length = entry.whole.state, self.checkpoint_store.usable_length(entry, keys)
        if state is None or length <= cached or len(entry.keys) > room:
            return None
        checkpoints = [(c, c.state) for c in entry.checkpoints if c.length <= length]
        slot = self._empty_slot()
        self._running.append(slot)
        self.make_room(len(entry.keys))
        if not self._context.restore(slot, state, partial=False):
            self._context.truncate(slot, 0)
            return slot
        self.extend(slot, entry.keys)
        # Making room has filled the checkpoint store, and may have pushed these out of it.
        self._checkpoints[slot] = [Checkpoint(c.length, s) for c, s in checkpoints if s is not None]
        self._go_back(slot, length, forked=False)
        for checkpoint in self._checkpoints[slot]:
            self.checkpoint_store.keep(checkpoint)
        return slot

    def snapshot(self, slot: int) -> Checkpoint:
        return Checkpoint(self.lengths[slot], self._context.save(slot, partial=True))

    def undo_point(self, slot: int, earlier: Checkpoint | None) -> Checkpoint:
        """A snapshot that lasts until the slot's next one. It takes the `earlier` one's memory."""
        if earlier and earlier.length == self.lengths[slot]:
            return earlier
        on_card, memory = self.policy.undo_on_card, earlier.state if earlier else None
        state = self._context.save(slot, partial=True, on_card=on_card, into=memory)
        return Checkpoint(self.lengths[slot], state, on_card)

    def checkpoint(self, slot: int) -> None:
        """Save a slot's state, so that it can go back to this length later."""
        if (checkpoint := self.snapshot(slot)).state is not None:
            self._checkpoints[slot].append(checkpoint)
            self.checkpoint_store.keep(checkpoint)

    def touch_checkpoints(self, slot: int, lengths: Iterable[int]) -> None:
        """Count the checkpoints that serve these lengths as just used."""
        for length in lengths:
            if checkpoint := latest(self._checkpoints[slot], length):
                self.checkpoint_store.keep(checkpoint)

    def rewind(self, slot: int, checkpoint: Checkpoint | None) -> None:
        """Take a slot back to a checkpoint or, failing that, to its start."""
        length = 0
        if checkpoint and checkpoint.state is not None:
            state, on_card = checkpoint.state, checkpoint.on_card
            if self._context.restore(slot, state, partial=True, on_card=on_card):
                length = checkpoint.length
        self.truncate(slot, length)

    def next_position(self, slot: int) -> int:
        return self.lengths[slot] - self._unplaced[slot]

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
            self._context.truncate(slot, position)
            self._unplaced[slot] = length - position
            self.used -= self.lengths[slot] - max(length, int(self._shared[slot].max()))
            self.lengths[slot] = length
            self._shared[slot] = self._shared[:, slot] = np.minimum(self._shared[slot], length)
            kept = (c for c in self._checkpoints[slot] if c.state is not None)
            self._checkpoints[slot] = [c for c in kept if c.length <= length]

    def release(self, slot: int, prompt_length: int) -> None:
        """Let a running slot go idle."""
        self._running.remove(slot)
        self._idle[slot] = prompt_length
        if not self.lengths[slot]:
            self._evict(slot)

    def make_room(self, cells: int) -> bool:
        """Evict idle slots until this many cells are free, or none is left to evict."""
        while self.cells - self.used < cells and self._idle:
            self._evict(self._next_to_evict())
        return self.cells - self.used >= cells

    def prepare_room(self, cells: int, prefix: Prefix | None = None) -> bool:
        """Whether `make_room` would be quick. If not, it gets ready in the background."""
        free, is_quick = self.cells - self.used, True
        for slot in self._idle:
            if prefix and slot == prefix.slot and 2 * prefix.length >= self.lengths[slot]:
                continue  # most of it is about to be used again
            if free >= cells:
                break
            if self._prepare_eviction(slot):
                free += self.lengths[slot] - int(self._shared[slot].max())
            else:
                is_quick = False
        return is_quick or free >= cells

    def finish_eviction(self) -> None:
        """Evict the slot that waits for its memory, if that is ready and the slot is still idle."""
        if self._eviction and self._eviction.memory.done():
            (slot, memory), self._eviction = self._eviction, None
            if slot in self._idle:
                self._evict(slot, memory.result())

    def cap_idle(self, cells: int) -> None:
        """Evict all but the newest slot while idle ones fill more than this many cells."""
        while len(self._idle) > 1 and self.used - self.pinned() > cells:
            self.evict_oldest()

    def evict_oldest(self) -> bool:
        """False if no slot is idle."""
        if not self._idle:
            return False
        self._evict(next(iter(self._idle)))
        return True

    def position(self, slot: int, length: int) -> int:
        """The position that follows a slot's first `length` cells."""
        later = (
            unplaced(self._keys[slot, length : self.lengths[slot]]) if self._unplaced[slot] else 0
        )
        return length - self._unplaced[slot] + later

    def _can_truncate(self, slot: int, length: int) -> bool:
        """Whether a slot can go on from its first `length` tokens without a checkpoint."""
        if length == self.lengths[slot] or not self.policy.needs_checkpoints:
            return True
        earliest = max(0, self.position(slot, length) - self.policy.window)
        return not self.policy.recurrent and self._context.first_position(slot) <= earliest

    def _go_back(self, slot: int, length: int, *, forked: bool) -> None:
        if length and not self._can_truncate(slot, length):
            self.rewind(slot, latest(self._checkpoints[slot], length))
            return
        self.truncate(slot, length)
        if length and forked and self.policy.own_windows:
            self.rewind(slot, self.snapshot(slot))  # which makes a copy of the window

    def _takes_over(self, slot: int, length: int, prompt_length: int) -> bool:
        """Whether a new sequence that shares `length` tokens moves into a slot, or forks it."""
        if slot not in self._idle:
            return False
        continues = length == self.lengths[slot]
        # A repeated request that replaces its earlier reply gets the same cells in the same
        # order. llama.cpp's attention sums in cell order, so a seed needs that.
        repeats = self._idle[slot] == prompt_length == length + 1
        no_other_slot = not self._free and len(self._idle) == 1
        return continues or repeats or no_other_slot

    def _empty_slot(self, sparing: int | None = None) -> int:
        if not self._free:
            self._evict(self._next_to_evict(sparing))
        return self._free.pop()

    def _fork(self, source: int, slot: int) -> None:
        self._context.fork(source, slot)
        length = self.lengths[slot] = self.lengths[source]
        self._keys[slot, :length] = self._keys[source, :length]
        self._unplaced[slot] = self._unplaced[source]
        self._checkpoints[slot] = list(self._checkpoints[source])
        shared = self._shared[source].copy()
        shared[source] = length
        self._shared[slot] = self._shared[:, slot] = shared

    def _next_to_evict(self, sparing: int | None = None) -> int:
        slots = [slot for slot in self._idle if slot != sparing]
        return next(filter(self._prepare_eviction, slots), slots[0])

    def _prepare_eviction(self, slot: int) -> bool:
        """Whether a slot can leave quickly. If not, its turn for memory may begin."""
        if (size := self._bytes_to_save(slot)) is None or size < _LARGE_STATE_BYTES:
            return True
        if self._eviction is None:
            # The kernels' table of positions is saved too.
            memory = self.allocator.start(
                partial(_touched, size + _TABLE_BYTES_A_CELL * self.cells)
            )
            self._eviction = _Eviction(slot, memory) if memory else None
        return False

    def _evict(self, slot: int, memory: State | None = None) -> None:
        self._save_prefix(slot, into=memory)
        self.truncate(slot, 0)
        del self._idle[slot]
        self._free.append(slot)

    def _bytes_to_save(self, slot: int, kept: int = 0) -> int | None:
        """For a slot that loses all but its first `kept` tokens. None if it would not be saved."""
        keys = self._keys[slot, : self.lengths[slot]]
        lost = len(keys) - max(kept, int(self._shared[slot].max()))
        worth_saving = lost >= max(_WORTH_SAVING, self.min_saved_tokens)
        if not worth_saving or not self.checkpoint_store.lacks(keys):
            return None
        size = self._context.state_size(slot)
        return size if size <= self.checkpoint_store.largest else None

    def _save_prefix(self, slot: int, kept: int = 0, into: State | None = None) -> None:
        if self._bytes_to_save(slot, kept) is None:
            return
        if (state := self._context.save(slot, partial=False, into=into)) is not None:
            keys, checkpoints = self._keys[slot, : self.lengths[slot]], self._checkpoints[slot]
            whole = Checkpoint(len(keys), state)
            self.checkpoint_store.add(SavedPrefix(keys.copy(), whole, list(checkpoints)))


def _touched(size: int) -> State:
    memory = np.empty(size, np.uint8)
    memory[::_PAGE_BYTES] = 0
    return memory
