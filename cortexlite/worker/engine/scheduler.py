"""Decides who runs, and what the next batch holds. It calls no model, so tests need none."""

import time
from collections import deque
from itertools import count, islice

from cortexlite.worker.engine.kv.cache import KVCache, Prefix
from cortexlite.worker.engine.kv.keys import Slice, common_length
from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.llama.adapter import Adapter

_WORTH_WAITING = 16  # tokens of common prefix
_HEADROOM = 16  # cells for each running sequence to grow into before anyone is paused
_RESERVED = 16  # one cell in this many is kept for jobs that have nothing running
_MOST_PASSES = 16  # sequences that may start ahead of one that waits for cells
_INTERVAL = 0.92  # of the next checkpoint's length: the least that an edit can then reuse
_SHORTEST_INTERVAL = 64
_MOST_INTERVALS = 32


class Scheduler:
    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.running: list[Sequence] = []  # oldest first
        self._paused: deque[Sequence] = deque()
        self._queues: dict[int, deque[Sequence]] = {}  # by job, in turn order
        self._clock = count()
        self.adapter: Adapter | None = None  # whose turn it is. A batch can have only one.
        self._passes = 0
        self._most_running = cache.policy.slots

    @property
    def waiting(self) -> int:
        return len(self._paused) + sum(map(len, self._queues.values()))

    def add(self, sequences: list[Sequence]) -> None:
        self._queues[sequences[0].job] = deque(sequences)

    def cancel(self, job: int) -> None:
        self._queues.pop(job, None)
        self._paused = deque(sequence for sequence in self._paused if sequence.job != job)
        for sequence in [sequence for sequence in self.running if sequence.job == job]:
            self.retire(sequence)

    def retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.retire(sequence.slot, len(sequence.prompt))
        sequence.slot = -1
        self._most_running = self.cache.policy.slots

    def position(self, sequence: Sequence) -> int:
        """How many of a running sequence's tokens are in the cache."""
        return self.cache.lengths[sequence.slot]

    def admit(self) -> None:
        """Start waiting sequences, one from each job in turn."""
        while self._paused:
            if not self._start(self._paused[0], self._prefix(self._paused[0])):
                return
            self._paused.popleft()
        turns, blocked = deque(self._queues), False
        while turns and len(self.running) < self.cache.policy.slots:
            job = turns.popleft()
            if (found := self._next_of(job)) is None:
                continue
            if not self._start(*found):
                blocked = True  # it keeps its turn
                if self._passes >= _MOST_PASSES:
                    return
                continue
            self._passes = self._passes + 1 if blocked else 0
            queue = self._queues.pop(job)
            queue.remove(found[0])
            if queue:
                self._queues[job] = queue
                turns.append(job)
            if self._passes >= _MOST_PASSES:
                return

    def pass_turn(self) -> None:
        """Give the steps to the adapter that has waited longest for them."""
        for sequence in self.running:
            if sequence.adapter is self.adapter:
                sequence.last_turn = next(self._clock)
        waits: dict[Adapter | None, int] = {}
        for sequence in self.running:
            waits[sequence.adapter] = max(waits.get(sequence.adapter, -1), sequence.last_turn)
        self.adapter = min(waits, key=waits.__getitem__, default=self.adapter)

    def plan_prefill(self, budget: int) -> list[tuple[Sequence, int]]:
        """Chunks of text, as token counts, for those who have waited longest for one."""
        chunks = []
        for sequence in self._prefilling():
            start, end = self.position(sequence), sequence.prefill_end
            if part := sequence.next_slice(start):
                end = part.start
            if self.cache.policy.checkpoints:
                end = min([end, *(mark for mark in sequence.marks if mark > start)])
            if (size := min(end - start, budget)) > 0:
                chunks.append((sequence, size))
                sequence.last_prefill = next(self._clock)
                budget -= size
        return chunks

    def plan_slice(self) -> tuple[Sequence, Slice] | None:
        """The slice of an image that has waited longest."""
        for sequence in self._prefilling():
            part = sequence.next_slice(self.position(sequence))
            if part and part.start == self.position(sequence):
                sequence.last_prefill = next(self._clock)
                return sequence, part
        return None

    def prefilled(self, sequence: Sequence, count: int) -> None:
        start = self.position(sequence)
        self.cache.extend(sequence.slot, sequence.keys_between(start, start + count))
        position = self.position(sequence)
        if self.cache.policy.checkpoints and position in sequence.marks:
            self.cache.checkpoint(sequence.slot)

    def decoding(self) -> list[Sequence]:
        return [s for s in self.running if self.position(s) >= s.prefill_end]

    def plan_decode(self) -> list[Sequence]:
        """The sequences past their prefill. The youngest are paused until all known tokens fit."""
        while not self.cache.make_room(self._backlog()):
            self._pause_youngest()
        return [sequence for sequence in self.decoding() if sequence.adapter is self.adapter]

    def relieve(self) -> bool:
        """Free cells, where llama.cpp has fewer than the books say. False if none can be freed."""
        if self.cache.evict_oldest():
            return True
        if len(self.running) == 1:
            return False
        self._pause_youngest()
        self._most_running = len(self.running)  # until one of them ends
        return True

    def spare_cells(self) -> int:
        return self.cache.cells - self.cache.used - self._backlog()

    def _prefilling(self) -> list[Sequence]:
        """Jobs take turns, and so do the sequences of one job."""
        own = [s for s in self.running if s.adapter is self.adapter]
        own = [s for s in own if self.position(s) < s.prefill_end]
        if not own or not self.cache.make_room(self._backlog()):
            return []  # if there is no room, plan_decode will pause someone
        served: dict[int, int] = {}
        for sequence in self.running:
            served[sequence.job] = max(served.get(sequence.job, -1), sequence.last_prefill)
        return sorted(own, key=lambda sequence: (served[sequence.job], sequence.last_prefill))

    def _pause_youngest(self) -> None:
        youngest = self.running[-1]
        self.retire(youngest)
        youngest.prefill_end = len(youngest) - 1
        self._paused.appendleft(youngest)

    def _backlog(self) -> int:
        return sum(len(sequence) - self.position(sequence) for sequence in self.running)

    def _next_of(self, job: int) -> tuple[Sequence, Prefix] | None:
        slots = self.cache.policy.slots
        free = slots - len(self.running)
        if any(sequence.job == job for sequence in self.running):
            free -= slots // 8  # kept for jobs that have nothing running
        # Looking no further than the free slots saves one for each sequence that is passed over.
        for sequence in islice(self._queues[job], max(free, 0)):
            if not self._follows(sequence):
                prefix = self._prefix(sequence)
                sequence.leader = self._find_leader(sequence, prefix.length)
                if sequence.leader is None:
                    return sequence, prefix
        return None

    def _prefix(self, sequence: Sequence) -> Prefix:
        return self.cache.longest_prefix(sequence.reusable_keys(), len(sequence.prompt))

    def _follows(self, sequence: Sequence) -> bool:
        if sequence.leader is None:
            return False
        leader, length = sequence.leader
        return leader.slot >= 0 and self.position(leader) < length

    def _find_leader(self, sequence: Sequence, cached: int) -> tuple[Sequence, int] | None:
        """A running sequence that is about to decode a prefix which this one could then share."""
        for other in self.running:
            position = self.position(other)
            if other.prompt is sequence.prompt:
                # A prompt's scores must go out before any of its choices' tokens.
                if other.scoring or max(position, cached) < sequence.reusable:
                    return other, sequence.reusable
            elif position < len(other.prompt) - 1:
                common = common_length(sequence.keys[: sequence.reusable], other.keys[:-1])
                if common > position and common - cached >= _WORTH_WAITING:
                    other.marks.add(common)
                    return other, common
        return None

    def _start(self, sequence: Sequence, prefix: Prefix) -> bool:
        cache = self.cache
        others = self._backlog() + _HEADROOM * (len(self.running) + 1) * bool(self.running)
        needed = cache.pinned(prefix) + others + len(sequence) - prefix.length
        if any(other.job == sequence.job for other in self.running):
            needed += cache.cells // _RESERVED
        if self.running and (needed > cache.cells or len(self.running) >= self._most_running):
            return False
        if sequence.cached_tokens is None:
            sequence.admitted = time.perf_counter()
        room, slot = cache.cells - cache.pinned() - others, None
        if len(sequence) <= room:
            slot = cache.recall(sequence.reusable_keys(), prefix.length, room)
        sequence.slot = cache.claim(prefix, len(sequence.prompt)) if slot is None else slot
        sequence.leader = None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = self.position(sequence)
        if cache.policy.checkpoints:
            self._mark(sequence, prefix.common)
        self.running.append(sequence)
        # Evicting now, and not in mid-reply, leaves a repeat of this request the same free cells.
        growth = min(sum(other.room for other in self.running), cache.cells // 8)
        cache.make_room(self._backlog() + growth)
        return True

    def _mark(self, sequence: Sequence, common: int) -> None:
        """Choose where its prefill leaves checkpoints, and keep those that it came with alive."""
        cache, start = self.cache, self.position(sequence)
        affordable = cache.checkpoint_store.budget // (4 * max(cache.policy.state_bytes, 1))
        intervals: list[int] = []
        length = len(sequence.prompt)
        while len(intervals) < min(affordable, _MOST_INTERVALS) and length > 2 * _SHORTEST_INTERVAL:
            length = min(round(length * _INTERVAL), length - _SHORTEST_INTERVAL)
            intervals.append(length)
        cache.refresh(sequence.slot, [*reversed(intervals), *sequence.marks])
        # Each one splits a batch and copies a state, so none follows close on another.
        marks = [start]
        for mark in sorted({*sequence.marks, *intervals, common}):
            if part := sequence.next_slice(mark):
                mark = min(mark, part.start)
            if mark - marks[-1] >= _WORTH_WAITING:
                marks.append(mark)
        sequence.marks = set(marks[1:])
