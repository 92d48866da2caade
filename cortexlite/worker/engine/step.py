"""The engine's step: admit sequences, prefill a bounded chunk, then decode each sequence once.

The scheduler decides what a batch holds. This file runs the batches on llama.cpp.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from cortexlite.ipc.errors import NoSpace
from cortexlite.ipc.events import Stats
from cortexlite.ipc.loading import CachePolicy
from cortexlite.worker.background import Background
from cortexlite.worker.engine.kv.cache import KVCache
from cortexlite.worker.engine.kv.checkpoints import Checkpoint, CheckpointStore
from cortexlite.worker.engine.kv.keys import Slice
from cortexlite.worker.engine.scheduler import Scheduler
from cortexlite.worker.engine.sequence import Sequence, SequenceStatus
from cortexlite.worker.engine.speculation.drafter import MOST_DRAFTING, Decoded, Predictor
from cortexlite.worker.engine.speculation.speculator import Speculator
from cortexlite.worker.engine.step_budget import StepBudget
from cortexlite.worker.llama.context import CacheFull, Context, Floats, MediaRows, Run

_ADAPTER_STEPS = 8  # in one adapter's turn, since llama.cpp plans its graph again at each change
_PREFILL_STEPS = 2  # a prefill batch uses up this many of them
_POLL_SECONDS = 0.005  # while every job waits for work in the background
_MOST_IDLE_CELLS = 2048  # on backends whose attention also reads the cells of idle slots


class Engine:
    def __init__(
        self,
        context: Context,
        policy: CachePolicy,
        step_budget: StepBudget,
        checkpoint_store: CheckpointStore,
        *,
        speculate: bool,
        fail: Callable[[int, Exception], None],
        predictor: Predictor | None = None,
    ) -> None:
        self._context = context
        self._cache = KVCache(context, policy, checkpoint_store, step_budget.min_saved_tokens)
        self._scheduler = Scheduler(self._cache)
        self._step_budget = step_budget
        self._speculator = None
        if speculate:
            self._speculator = Speculator(step_budget, predictor, recurrent=policy.recurrent)
        self._undo_points: WeakKeyDictionary[Sequence, tuple[int, Checkpoint]] = WeakKeyDictionary()
        self._fail = fail
        self._encoder = Background()  # of images and audio
        self._adapter_steps_left = self._batches = 0
        self._drafted = self._accepted = 0

    def add(self, sequences: list[Sequence]) -> None:
        self._scheduler.add(sequences)

    def cancel(self, job: int) -> None:
        self._scheduler.cancel(job)

    def stats(self) -> Stats:
        running, waiting = len(self._scheduler.running), self._scheduler.waiting
        return Stats(running, waiting, self._cache.used, self._drafted, self._accepted)

    def close(self) -> None:
        """Write all that is cached to disk."""
        for sequence in list(self._scheduler.running):
            self._scheduler.finish(sequence)
        self._cache.checkpoint_store.flush()
        while self._cache.evict_oldest():
            self._cache.checkpoint_store.flush()

    def step(self) -> None:
        try:
            self._step()
        except CacheFull:
            if not self._scheduler.free_cells():
                job = next(iter(self._scheduler.running)).job
                self.cancel(job)
                self._fail(job, NoSpace("The KV cache is full. Serve with a larger --context."))

    def _step(self) -> None:
        batches_before = self._batches
        self._scheduler.admit()
        self._cache.finish_eviction()
        if not self._context.skips_idle_cells:
            self._cache.cap_idle(_MOST_IDLE_CELLS)
        self._scheduler.look_for_short_requests()
        self._choose_adapter()
        budget = self._prefill_budget()
        while chunks := self._scheduler.plan_prefill(budget):
            budget -= self._prefill(chunks)
            self._scheduler.admit()  # those who waited for this prefix can fork it now
            self._adapter_steps_left -= _PREFILL_STEPS
        self._prefill_slice()
        for sequence in list(self._scheduler.running):
            if sequence.status is SequenceStatus.DECODING and not sequence.begun:
                self._context.wait()  # so that the prefill's time includes a card's work
                with self._guard(sequence):
                    sequence.begin()
        if sequences := self._scheduler.plan_decode():
            self._decode(sequences)
        background = self._encoder, self._cache.allocator, self._cache.checkpoint_store.reader
        if self._batches == batches_before and any(thread.running for thread in background):
            time.sleep(_POLL_SECONDS)

    def _choose_adapter(self) -> None:
        scheduler = self._scheduler
        has_work = any(sequence.adapter == scheduler.adapter for sequence in scheduler.running)
        if self._adapter_steps_left <= 0 or not has_work:
            scheduler.next_adapter()
            self._context.use(scheduler.adapter)
            self._adapter_steps_left = _ADAPTER_STEPS
        self._adapter_steps_left -= 1

    def _others_stream(self) -> bool:
        """Whether a long prefill would hold up some other job's tokens."""
        jobs = {sequence.job for sequence in self._scheduler.running}
        return len(jobs) > 1 and bool(self._scheduler.having(SequenceStatus.DECODING))

    def _prefill_budget(self) -> int:
        if not self._others_stream():
            return self._step_budget.chunk
        jobs = {sequence.job for sequence in self._scheduler.having(SequenceStatus.PREFILLING)}
        return min(self._step_budget.chunk, self._step_budget.shared_chunk * len(jobs))

    def _run(self, sequence: Sequence, tokens: list[int], outputs: int) -> Run:
        slot = self._scheduler.slot(sequence)
        return Run(slot, self._cache.next_position(slot), tokens, outputs)

    def _prefill(self, chunks: list[tuple[Sequence, int]]) -> int:
        """Decode one batch of prompt tokens, and return how many it held."""
        runs: dict[Sequence, Run] = {}
        outputs_left = self._context.max_outputs
        for sequence, size in chunks:
            outputs = 0
            if sequence.scoring:  # it needs every token's logits, and a batch returns only so many
                size = outputs = min(size, outputs_left)
                outputs_left -= outputs
            if size:
                start = self._scheduler.computed(sequence)
                runs[sequence] = self._run(sequence, sequence.tokens(start, start + size), outputs)
        logits = self._decode_text(runs)
        for sequence, run in runs.items():
            sequence.score_prompt(self._scheduler.computed(sequence), logits[: run.outputs])
            logits = logits[run.outputs :]
            self._scheduler.prefilled(sequence, len(run.tokens))
        return sum(len(run.tokens) for run in runs.values())

    def _prefill_slice(self) -> None:
        """Have slices of media encoded, and decode a chunk of the first that is ready."""
        for sequence, media_slice in self._scheduler.plan_slices():
            sequence.slice_rows = sequence.slice_rows or self._encoder.start(media_slice.rows)
            if sequence.slice_rows and sequence.slice_rows.done():
                with self._guard(sequence):
                    rows = sequence.slice_rows.result()
                if sequence.status is not SequenceStatus.FINISHED:
                    self._decode_slice(sequence, media_slice, rows)
                return

    def _decode_slice(self, sequence: Sequence, media_slice: Slice, rows: MediaRows) -> None:
        slot = self._scheduler.slot(sequence)
        start = self._scheduler.computed(sequence) - media_slice.start
        end = media_slice.cells
        if rows.causal:  # otherwise each of a slice's rows must see all the others
            end = min(start + self._prefill_budget(), end)
        position = self._cache.position(slot, media_slice.start)
        self._context.decode_media(slot, position, rows.part(start, end))
        self._batches += 1
        self._scheduler.prefilled(sequence, end - start)
        if end == media_slice.cells:
            sequence.slice_rows = None
        self._adapter_steps_left -= _PREFILL_STEPS

    def _decode_text(self, runs: dict[Sequence, Run], *, timed: bool = False) -> Floats:
        began = time.perf_counter()
        logits = self._context.decode(list(runs.values()))
        seconds = time.perf_counter() - began
        self._batches += 1
        if self._speculator:
            batch = [Decoded(s, self._scheduler.computed(s), run) for s, run in runs.items()]
            self._speculator.observe(batch)
            if timed:
                self._speculator.time_step(batch, seconds)
        return logits

    def _decode(self, sequences: list[Sequence]) -> None:
        drafts = self._drafts(sequences)
        runs: dict[Sequence, Run] = {}
        for sequence, draft in drafts.items():
            tokens = sequence.tokens(self._scheduler.computed(sequence), len(sequence))
            runs[sequence] = self._run(sequence, tokens + draft, 1 + len(draft))
        undo = self._save_undo_points(drafts) if self._cache.policy.recurrent else {}
        logits = self._decode_text(runs, timed=len(runs) <= MOST_DRAFTING)
        for sequence, run in runs.items():
            keys = sequence.keys_between(self._scheduler.computed(sequence), len(sequence))
            self._cache.extend(run.slot, [*keys, *drafts[sequence]])
        for sequence, run in runs.items():
            if sequence.status is not SequenceStatus.FINISHED:  # as when a sibling has just failed
                with self._guard(sequence):
                    own = logits[: run.outputs]
                    self._advance(sequence, drafts[sequence], own, undo.get(sequence))
            logits = logits[run.outputs :]

    def _drafts(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        if not self._speculator or len(sequences) > MOST_DRAFTING:
            return {sequence: [] for sequence in sequences}
        known = {s: len(s) - self._scheduler.computed(s) for s in sequences}
        spare_rows = self._step_budget.draft_rows - sum(known.values())
        spare_outputs = self._context.max_outputs - len(sequences)
        spare = min(self._scheduler.spare_cells(), spare_rows, spare_outputs)
        return self._speculator.drafts(known, spare // len(sequences))

    def _save_undo_points(self, drafts: dict[Sequence, list[int]]) -> dict[Sequence, Checkpoint]:
        """A recurrent state cannot drop a rejected draft, so it goes back to before the step.

        The tokens that were kept then lead its next run. That can draft too, from the same point.
        """
        points = {s: point for s, point in self._undo_points.items() if s in drafts}
        for sequence in (sequence for sequence, draft in drafts.items() if draft):
            slot = self._scheduler.slot(sequence)
            earlier_slot, earlier = points.get(sequence, (None, None))
            reusable = earlier if earlier_slot == slot else None
            points[sequence] = slot, self._cache.undo_point(slot, reusable)
        self._undo_points = WeakKeyDictionary(points)
        return {sequence: point for sequence, (_, point) in points.items()}

    def _advance(
        self, sequence: Sequence, draft: list[int], logits: Floats, undo: Checkpoint | None
    ) -> None:
        """Sample on while the tokens equal the draft. Each is drawn just as it would be alone."""
        slot, known = self._scheduler.slot(sequence), len(sequence)
        accepted = 0
        while not sequence.ending and len(sequence) == known + accepted:
            sequence.advance(logits[accepted])
            for token in sequence.tokens(known + accepted, len(sequence)):
                if accepted == len(draft) or token != draft[accepted]:
                    break
                accepted += 1
        if undo and accepted < len(draft):
            self._cache.rewind(slot, undo)
            if self._scheduler.computed(sequence) == 0:
                self._scheduler.recompute(sequence)
        else:
            self._cache.truncate(slot, known + accepted)
        self._drafted += len(draft)
        self._accepted += accepted

    @contextmanager
    def _guard(self, sequence: Sequence) -> Iterator[None]:
        """Finish a sequence that ends inside this block, and fail the job of one that raises."""
        try:
            yield
        except Exception as error:
            self.cancel(sequence.job)
            self._fail(sequence.job, error)
        else:
            if sequence.ending:
                self._scheduler.finish(sequence)
