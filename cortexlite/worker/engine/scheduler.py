"""Continuous batching: which sequences run, and what the next batch holds.

Each step of the engine asks three things, in this order:

1. `admit`: preempted sequences start first, then one sequence of each job in turn. Each starts
   from its longest prefix in the cache.
2. `plan_prefill` and `plan_slices`: chunked prefill. A budget of prompt tokens goes to those who
   have waited longest, but a long prompt gives way to a short request.
3. `plan_decode`: every decoding sequence gets its next token. When the KV cache is full, idle
   prefixes are evicted, and then the youngest sequences are preempted, to be recomputed later.

Nothing here calls a model, so tests need none.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cortexlite.worker.engine.kv.cache import KVCache, Prefix
from cortexlite.worker.engine.kv.checkpoints import spaced_lengths
from cortexlite.worker.engine.kv.keys import Slice, common_length
from cortexlite.worker.engine.sequence import Admission, Sequence, SequenceStatus
from cortexlite.worker.llama.adapter import Adapter

_WORTH_SHARING = 16  # tokens of common prefix that are worth a wait or a checkpoint
_HEADROOM = 16  # cells that admission leaves for each running sequence to grow into
_MOST_OVERTAKES = 16  # sequences that may start ahead of one that waits for cells
# These are kept for jobs that have nothing running.
_RESERVE_ONE_SLOT_IN = 8
_RESERVE_ONE_CELL_IN = 16
# Beside a short request, a long prompt gets a chunk in only one step of this many. Both are
# counted in the tokens that did not come from the cache.
_LONG_PROMPT_EVERY = 32
_LONG_PROMPT_TOKENS = 1024
_SHORT_REQUEST_TOKENS = 256


class _Leader(NamedTuple):
    """A running sequence that is about to prefill the first `length` tokens of a waiting one."""

    sequence: Sequence
    length: int


@dataclass
class _Running:
    slot: int
    checkpoint_at: set[int]  # the lengths at which its prefill stops to save its state
    last_prefill: int = 0  # the tick of its latest chunk
    last_adapter_turn: int = 0  # the tick at which its adapter last had the steps


class Scheduler:
    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.running: dict[Sequence, _Running] = {}  # oldest first
        self.adapter: Adapter | None = None  # whose turn it is, since a batch can have only one
        self._waiting: dict[int, deque[Sequence]] = {}  # by job, in turn order
        self._preempted: deque[Sequence] = deque()
        self._leaders: WeakKeyDictionary[Sequence, _Leader] = WeakKeyDictionary()  # by follower
        self._most_running = cache.policy.slots
        self._overtakes = 0
        self._steps_beside_short = 0
        self._ticks = count(1)

    @property
    def waiting(self) -> int:
        return len(self._preempted) + sum(map(len, self._waiting.values()))

    def slot(self, sequence: Sequence) -> int:
        return self.running[sequence].slot

    def computed(self, sequence: Sequence) -> int:
        """How many of a running sequence's tokens are in the cache."""
        return self.cache.lengths[self.running[sequence].slot]

    def having(self, status: SequenceStatus) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.status is status]

    def spare_cells(self) -> int:
        return self.cache.cells - self.cache.used - self._uncomputed()

    # The three decisions of a step.

    def admit(self) -> None:
        """Start as many sequences as there are slots and cells for."""
        while self._preempted:
            sequence = self._preempted[0]
            prefix = self._cached_prefix(sequence)
            if not self._fits(sequence, prefix):
                return
            if not self._prepare(sequence, prefix):
                break
            self._start(self._preempted.popleft(), prefix)
        turns = deque(self._waiting)
        passed_one = False
        while turns and len(self.running) < self.cache.policy.slots:
            job = turns.popleft()
            if (candidate := self._next_of(job)) is None:
                continue
            sequence, prefix = candidate
            if not self._fits(sequence, prefix):
                passed_one = True  # its job stays at the front of the line
            elif self._prepare(sequence, prefix):
                self._start(sequence, prefix)
                self._overtakes = self._overtakes + 1 if passed_one else 0
                queue = self._waiting.pop(job)
                queue.remove(sequence)
                if queue:  # the job goes to the back of the line
                    self._waiting[job] = queue
                    turns.append(job)
            if self._overtakes >= _MOST_OVERTAKES:
                return

    def plan_prefill(self, budget: int) -> list[tuple[Sequence, int]]:
        """The next chunk of text for each sequence, as a count of tokens."""
        chunks = []
        for sequence in self._prefill_order():
            start, end = self.computed(sequence), sequence.prefill_end
            if media_slice := sequence.prompt.next_slice(start):
                end = media_slice.start
            end = min([end, *(at for at in self.running[sequence].checkpoint_at if at > start)])
            if (size := min(end - start, budget)) > 0:
                chunks.append((sequence, size))
                budget -= size
        return chunks

    def plan_slices(self) -> Iterator[tuple[Sequence, Slice]]:
        """The image slices that prefills have reached, starting with the longest wait."""
        for sequence in self._prefill_order():
            media_slice = sequence.prompt.next_slice(self.computed(sequence))
            if media_slice and media_slice.start <= self.computed(sequence):
                yield sequence, media_slice

    def plan_decode(self) -> list[Sequence]:
        """The sequences to decode, after making room for every token that is known so far."""
        while not self.cache.make_room(self._uncomputed()):
            self.preempt_youngest()
        return [s for s in self.having(SequenceStatus.DECODING) if s.adapter == self.adapter]

    def look_for_short_requests(self) -> None:
        """Once in each step, so that long prompts give way while one runs."""
        sizes, with_images = Counter[int](), set()
        for sequence in self.running:
            sizes[sequence.job] += len(sequence) - sequence.cached_tokens
            if sequence.prompt.next_slice(self.computed(sequence)):
                with_images.add(sequence.job)
        if any(sizes[job] <= _SHORT_REQUEST_TOKENS for job in sizes.keys() - with_images):
            self._steps_beside_short += 1
        else:
            self._steps_beside_short = 0

    def next_adapter(self) -> None:
        """Give the coming steps to the adapter that has waited longest for them."""
        last_turns: dict[Adapter | None, int] = {}
        for sequence, running in self.running.items():
            if sequence.adapter == self.adapter:
                running.last_adapter_turn = next(self._ticks)
            so_far = last_turns.get(sequence.adapter, 0)
            last_turns[sequence.adapter] = max(so_far, running.last_adapter_turn)
        self.adapter = min(last_turns, key=last_turns.__getitem__, default=self.adapter)

    # Transitions.

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting[sequences[0].job] = deque(sequences)

    def prefilled(self, sequence: Sequence, tokens: int) -> None:
        running, start = self.running[sequence], self.computed(sequence)
        running.last_prefill = next(self._ticks)
        self.cache.extend(running.slot, sequence.keys_between(start, start + tokens))
        if start + tokens in running.checkpoint_at:
            self.cache.checkpoint(running.slot)
        self._update_status(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Prefill a running sequence again, whose slot has lost its tokens."""
        sequence.prefill_end = len(sequence) - 1
        self._update_status(sequence)

    def preempt_youngest(self) -> None:
        """Its slot goes idle, so as much of it as escapes eviction need not be recomputed."""
        youngest = next(reversed(self.running))
        self._release(youngest, SequenceStatus.PREEMPTED)
        youngest.prefill_end = len(youngest) - 1
        self._preempted.appendleft(youngest)

    def finish(self, sequence: Sequence) -> None:
        self._release(sequence, SequenceStatus.FINISHED)

    def cancel(self, job: int) -> None:
        self._waiting.pop(job, None)
        self._preempted = deque(sequence for sequence in self._preempted if sequence.job != job)
        for sequence in [sequence for sequence in self.running if sequence.job == job]:
            self.finish(sequence)

    def free_cells(self) -> bool:
        """For when llama.cpp has fewer free cells than the cache counts. False if none can be."""
        if self.cache.evict_oldest():
            return True
        if len(self.running) == 1:
            return False
        self.preempt_youngest()
        self._most_running = len(self.running)  # until one of them ends
        return True

    def _start(self, sequence: Sequence, prefix: Prefix) -> None:
        cache, now = self.cache, time.perf_counter()
        slot = None
        if sequence.saved_prefix and (entry := sequence.saved_prefix.result()):
            keys = sequence.reusable_keys()
            slot = cache.restore(entry, keys, prefix.length, self._room_to_restore(sequence))
        sequence.saved_prefix = None
        if slot is None:
            slot = cache.claim(prefix, len(sequence.prompt))
        self.running[sequence] = _Running(slot, self._plan_checkpoints(sequence, slot, prefix))
        sequence.admission = sequence.admission or Admission(now, self.computed(sequence))
        self._leaders.pop(sequence, None)
        self._update_status(sequence)
        # Evicting now, and not in mid-reply, leaves a repeat of this request the same free cells.
        growth = min(sum(other.tokens_left for other in self.running), cache.cells // 8)
        if cache.prepare_room(self._uncomputed() + growth):
            cache.make_room(self._uncomputed() + growth)

    def _update_status(self, sequence: Sequence) -> None:
        behind = self.computed(sequence) < sequence.prefill_end
        sequence.status = SequenceStatus.PREFILLING if behind else SequenceStatus.DECODING

    def _release(self, sequence: Sequence, status: SequenceStatus) -> None:
        self.cache.release(self.running.pop(sequence).slot, len(sequence.prompt))
        sequence.status, sequence.slice_rows = status, None
        self._most_running = self.cache.policy.slots

    # Admission.

    def _uncomputed(self) -> int:
        """The running sequences' known tokens that are not in the cache yet."""
        return sum(len(sequence) - self.computed(sequence) for sequence in self.running)

    def _promised(self) -> int:
        """The cells that a new sequence must leave free for those that run."""
        if not self.running:
            return 0
        return self._uncomputed() + _HEADROOM * (len(self.running) + 1)

    def _has_running(self, job: int) -> bool:
        return any(sequence.job == job for sequence in self.running)

    def _cached_prefix(self, sequence: Sequence) -> Prefix:
        return self.cache.longest_prefix(sequence.reusable_keys(), len(sequence.prompt))

    def _fits(self, sequence: Sequence, prefix: Prefix) -> bool:
        if not self.running:
            return True  # intake refuses a prompt that is longer than the whole cache
        needed = self.cache.pinned(prefix) + self._promised() + len(sequence) - prefix.length
        if self._has_running(sequence.job):
            needed += self.cache.cells // _RESERVE_ONE_CELL_IN
        return needed <= self.cache.cells and len(self.running) < self._most_running

    def _room_to_restore(self, sequence: Sequence) -> int:
        """A restored prefix shares no cells, so all of the sequence must fit."""
        room = self.cache.cells - self.cache.pinned() - self._promised()
        return room if len(sequence) <= room else 0

    def _prepare(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Have slow work for its start done in the background. True once there is none left."""
        cells = self._uncomputed() + len(sequence) - prefix.length
        has_room = self.cache.prepare_room(cells, prefix)
        return self._open_saved_prefix(sequence, prefix) and has_room

    def _open_saved_prefix(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Open the one that it should start from, if any. False while that is still on disk."""
        if sequence.saved_prefix is None:
            keys, room = sequence.reusable_keys(), self._room_to_restore(sequence)
            if not (entry := self.cache.worth_restoring(keys, prefix.length, room)):
                return True
            sequence.saved_prefix = self.cache.checkpoint_store.open(entry)
        return bool(sequence.saved_prefix and sequence.saved_prefix.done())

    def _next_of(self, job: int) -> tuple[Sequence, Prefix] | None:
        """A job's first waiting sequence that would gain nothing by waiting for a leader."""
        free_slots = self.cache.policy.slots - len(self.running)
        if self._has_running(job):
            free_slots -= self.cache.policy.slots // _RESERVE_ONE_SLOT_IN
        # Looking no further than the free slots saves one for each sequence that is passed over.
        for sequence in islice(self._waiting[job], max(free_slots, 0)):
            if self._waits_for_leader(sequence):
                continue
            prefix = self._cached_prefix(sequence)
            if (leader := self._find_leader(sequence, prefix.length)) is None:
                return sequence, prefix
            self._leaders[sequence] = leader
        return None

    def _waits_for_leader(self, sequence: Sequence) -> bool:
        leader = self._leaders.get(sequence)
        if leader is None or leader.sequence not in self.running:
            return False
        return self.computed(leader.sequence) < leader.length

    def _find_leader(self, sequence: Sequence, cached: int) -> _Leader | None:
        for other, running in self.running.items():
            computed = self.computed(other)
            if other.prompt is sequence.prompt:
                # A prompt's scores must go out before any of its choices' tokens.
                if other.scoring or max(computed, cached) < sequence.reusable:
                    return _Leader(other, sequence.reusable)
            elif computed < len(other.prompt) - 1:
                reusable = sequence.prompt.keys[: sequence.reusable]
                common = common_length(reusable, other.prompt.keys[:-1])
                if common > computed and common - cached >= _WORTH_SHARING:
                    if self.cache.policy.needs_checkpoints:
                        running.checkpoint_at.add(common)
                    return _Leader(other, common)
        return None

    # Prefill.

    def _prefill_order(self) -> list[Sequence]:
        """Jobs take turns, and so do the sequences of one job."""
        ready = [s for s in self.having(SequenceStatus.PREFILLING) if s.adapter == self.adapter]
        if self._steps_beside_short % _LONG_PROMPT_EVERY:
            ready = [sequence for sequence in ready if not self._gives_way(sequence)]
        if not ready or not self.cache.make_room(self._uncomputed()):
            return []  # if there is no room, plan_decode will preempt someone
        job_ticks: dict[int, int] = {}
        for sequence, running in self.running.items():
            job_ticks[sequence.job] = max(job_ticks.get(sequence.job, 0), running.last_prefill)
        return sorted(ready, key=lambda s: (job_ticks[s.job], self.running[s].last_prefill))

    def _gives_way(self, sequence: Sequence) -> bool:
        """Whether its prompt is long, and no request waits to share just the start of it."""
        is_long = sequence.prefill_end - sequence.cached_tokens > _LONG_PROMPT_TOKENS
        start_ends = sequence.cached_tokens + _LONG_PROMPT_TOKENS
        return is_long and not any(
            leader.sequence is sequence and self.computed(sequence) < leader.length <= start_ends
            for leader in self._leaders.values()
        )

    def _plan_checkpoints(self, sequence: Sequence, slot: int, prefix: Prefix) -> set[int]:
        """Where a prefill saves its state, if the model cannot go back to a token without that."""
        cache, prompt = self.cache, sequence.prompt
        if not cache.policy.needs_checkpoints:
            return set()
        affordable = cache.checkpoint_store.budget // (4 * max(cache.policy.state_bytes, 1))
        # On a card these fall between micro-batches, since a small batch would leave it half idle.
        start, rows = cache.lengths[slot], cache.policy.checkpoint_rows
        spaced = [
            length - (length - start) % rows if length > start else length
            for length in spaced_lengths(len(prompt), affordable)
        ]
        # A preempted leader may have followers. The prompt's other choices start from the last of
        # these lengths, and so does a chat's next turn.
        wanted = [
            *spaced,
            *prompt.branch_points,
            *(leader.length for leader in self._leaders.values() if leader.sequence is sequence),
            prompt.turn_start or len(prompt) - 1,
        ]
        cache.touch_checkpoints(slot, wanted)
        # Each checkpoint splits a batch and copies a state, so none follows close on another.
        planned = [start]
        for length in sorted({*wanted, prefix.common}):
            if media_slice := prompt.next_slice(length):
                length = min(length, media_slice.start)
            if length - planned[-1] >= max(_WORTH_SHARING, cache.min_saved_tokens):
                planned.append(length)
        return set(planned[1:])
