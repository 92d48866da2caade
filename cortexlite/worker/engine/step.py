"""One step of generation: admit, prefill a bounded chunk, then decode every sequence once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cortexlite.ipc.errors import NoSpace
from cortexlite.ipc.events import Stats
from cortexlite.worker.engine.kv.cache import CachePolicy, KVCache
from cortexlite.worker.engine.kv.checkpoints import Checkpoint, CheckpointStore
from cortexlite.worker.engine.sampling.sampler import Floats
from cortexlite.worker.engine.scheduler import Scheduler
from cortexlite.worker.engine.sequence import Sequence
from cortexlite.worker.engine.speculation.draft_model import DraftModel
from cortexlite.worker.engine.step_budget import StepBudget
from cortexlite.worker.llama.context import MAX_OUTPUTS, CacheFull, Context, Run

_DRAFTING_SEQUENCES = 4  # a fuller batch has nothing to gain from more rows
_TURN_STEPS = 8  # for one adapter, since llama.cpp plans its graph again at each change
_STEPS_BETWEEN_SLICES = 8  # while another job streams. A slice takes as long as dozens.
_IDLE_CELLS = 2048  # where attention also reads the cells of idle entries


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
        draft_model: DraftModel | None = None,
    ) -> None:
        self._draft_model = draft_model
        self._turn_left = self._slice_wait = 0
        self._context = context
        self._cache = KVCache(context, context.cells, policy, checkpoint_store)
        self._scheduler = Scheduler(self._cache)
        self._step_budget = step_budget
        self._speculate = speculate
        self._fail = fail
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
            self._scheduler.retire(sequence)
        self._cache.make_room(self._cache.cells)
        self._cache.checkpoint_store.flush()

    def step(self) -> None:
        try:
            self._step()
        except CacheFull:
            if not self._scheduler.relieve():
                job = self._scheduler.running[0].job
                self.cancel(job)
                self._fail(job, NoSpace("The KV cache is full. Serve with a larger --context."))

    def _step(self) -> None:
        self._scheduler.admit()
        if not self._context.skips_idle_cells:
            self._cache.cap_idle(_IDLE_CELLS)
        self._take_turn()
        budget = self._prefill_budget()
        while chunks := self._scheduler.plan_prefill(budget):
            budget -= self._prefill(chunks)
            self._scheduler.admit()  # those who waited for this prefix can fork it now
            self._turn_left -= _TURN_STEPS // 4
        self._see()
        for sequence in self._scheduler.decoding():
            if sequence.slot >= 0 and not sequence.output:
                with self._guard(sequence):
                    sequence.begin()
        if sequences := self._scheduler.plan_decode():
            self._decode(sequences)

    def _take_turn(self) -> None:
        scheduler = self._scheduler
        has_work = any(sequence.adapter is scheduler.adapter for sequence in scheduler.running)
        if self._turn_left <= 0 or not has_work:
            scheduler.pass_turn()
            self._context.use(scheduler.adapter)
            self._turn_left = _TURN_STEPS
        self._turn_left -= 1

    def _others_stream(self) -> bool:
        jobs = {sequence.job for sequence in self._scheduler.running}
        return len(jobs) > 1 and bool(self._scheduler.decoding())

    def _prefill_budget(self) -> int:
        if not self._others_stream():
            return self._step_budget.chunk
        scheduler = self._scheduler
        reading = {s.job for s in scheduler.running if scheduler.position(s) < s.prefill_end}
        return min(self._step_budget.chunk, self._step_budget.shared_chunk * len(reading))

    def _run(self, sequence: Sequence, tokens: list[int], outputs: int) -> Run:
        position = self._cache.position(sequence.slot, self._scheduler.position(sequence))
        return Run(sequence.slot, position, tokens, outputs)

    def _see(self) -> None:
        """Encode and decode one slice of an image, if one is due."""
        self._slice_wait -= 1
        if self._slice_wait > 0 and self._others_stream():
            return
        if planned := self._scheduler.plan_slice():
            sequence, part = planned
            with self._guard(sequence):
                rows = part.rows()
            if sequence.slot >= 0:
                position = self._cache.position(sequence.slot, part.start)
                self._context.decode_image(sequence.slot, position, rows)
                self._scheduler.prefilled(sequence, part.cells)
            self._slice_wait, self._turn_left = _STEPS_BETWEEN_SLICES, 0

    def _prefill(self, chunks: list[tuple[Sequence, int]]) -> int:
        runs, outputs = [], 0
        for sequence, size in chunks:
            if sequence.scoring:
                size = min(size, MAX_OUTPUTS - outputs)
                outputs += size
            start = self._scheduler.position(sequence)
            tokens = sequence.tokens(start, start + size)
            runs.append(self._run(sequence, tokens, size if sequence.scoring else 0))
        logits = self._context.decode([run for run in runs if run.tokens])
        for (sequence, _), run in zip(chunks, runs, strict=True):
            if run.tokens:
                sequence.score(self._scheduler.position(sequence), logits[: run.outputs])
                logits = logits[run.outputs :]
                self._scheduler.prefilled(sequence, len(run.tokens))
        return sum(len(run.tokens) for run in runs)

    def _decode(self, sequences: list[Sequence]) -> None:
        drafts = self._drafts(sequences)
        runs = []
        for sequence, draft in zip(sequences, drafts, strict=True):
            start = self._scheduler.position(sequence)
            tokens = sequence.tokens(start, len(sequence)) + draft
            runs.append(self._run(sequence, tokens, 1 + len(draft)))
        # A recurrent state cannot drop a rejected draft, so it goes back to before the step.
        undo = {
            run.slot: self._cache.snapshot(run.slot)
            for run, draft in zip(runs, drafts, strict=True)
            if draft and not self._cache.policy.divisible
        }
        logits = self._context.decode(runs)
        for sequence, draft in zip(sequences, drafts, strict=True):
            keys = sequence.keys_between(self._scheduler.position(sequence), len(sequence))
            self._cache.extend(sequence.slot, [*keys, *draft])
        for sequence, draft, run in zip(sequences, drafts, runs, strict=True):
            if sequence.slot >= 0:  # else a sibling's failure has ended its job
                with self._guard(sequence):
                    self._advance(sequence, draft, logits[: run.outputs], undo.get(run.slot))
            logits = logits[run.outputs :]

    def _drafts(self, sequences: list[Sequence]) -> list[list[int]]:
        count = len(sequences)
        if not self._speculate or count > _DRAFTING_SEQUENCES:
            return [[] for _ in sequences]
        limit = min(self._scheduler.spare_cells(), MAX_OUTPUTS - count) // count
        return [
            self._draft(sequence, count, min(limit, sequence.room - 1)) for sequence in sequences
        ]

    def _draft(self, sequence: Sequence, count: int, limit: int) -> list[int]:
        """From the prompt where that promises more, and else from the draft model."""
        cost, model = self._step_budget.cost, self._draft_model if count == 1 else None
        if not self._cache.policy.divisible:
            cost = cost.with_undo()
            if self._scheduler.position(sequence) < len(sequence) - 1:
                return []  # it has gone back, and catches up first
        draft = sequence.look_up(cost, count, limit, model.speedup(sequence) if model else 1)
        if model and not draft:
            draft = model.propose(sequence, cost, limit)
        return sequence.grammar.valid(draft) if draft and sequence.grammar else draft

    def _advance(
        self, sequence: Sequence, draft: list[int], logits: Floats, undo: Checkpoint | None
    ) -> None:
        """Sample on while the tokens equal the draft. Each is drawn just as it would be alone."""
        known = len(sequence)
        accepted = 0
        while not sequence.done and len(sequence) == known + accepted:
            sequence.advance(logits[accepted])
            for token in sequence.tokens(known + accepted, len(sequence)):
                if accepted == len(draft) or token != draft[accepted]:
                    break
                accepted += 1
        if undo and accepted < len(draft):
            self._cache.rewind(sequence.slot, undo)
            if not self._scheduler.position(sequence):
                sequence.prefill_end = len(sequence) - 1
        else:
            self._cache.truncate(sequence.slot, known + accepted)
        self._drafted += len(draft)
        self._accepted += accepted

    @contextmanager
    def _guard(self, sequence: Sequence) -> Iterator[None]:
        """Retire a sequence that ends inside this block, and fail the job of one that raises."""
        try:
            yield
        except Exception as error:
            self.cancel(sequence.job)
            self._fail(sequence.job, error)
        else:
            if sequence.done:
                self._scheduler.retire(sequence)
