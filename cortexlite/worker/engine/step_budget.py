"""How much work a step takes on, for each kind of hardware. See docs/performance.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepCost:
    """What a decode step costs, where a step of one row costs 1.

    These are constants and not timings: with llama.cpp's kernels a draft moves the logits' last
    bits, so a seeded request must draft the same way each time.
    """

    batching: float  # paid once, by any step of two rows or more
    row: float

    def of(self, rows: int) -> float:
        return 1 if rows == 1 else 1 + self.batching + self.row * (rows - 1)

    def with_undo(self) -> "StepCost":
        """The same, where a state is saved first, and a rejection decodes the kept rows again."""
        return StepCost(self.batching + 0.15, 1.5 * self.row)


@dataclass(frozen=True)
class StepBudget:
    chunk: int  # prompt tokens in one step
    shared_chunk: int  # for each job with a prompt to prefill, while another is streaming
    pack: int  # tokens to embed in one step
    cost: StepCost
    draft_overhead: float = 0.03  # of a draft model's step, beyond its share of the weights


OUR_CPU = StepBudget(chunk=256, shared_chunk=64, pack=256, cost=StepCost(batching=0.15, row=0.21))
LLAMA_CPU = StepBudget(chunk=256, shared_chunk=64, pack=256, cost=StepCost(batching=0.6, row=0.3))
GPU = StepBudget(
    chunk=2048,
    shared_chunk=512,
    pack=2048,
    cost=StepCost(batching=0.2, row=0.05),
    draft_overhead=0.2,
)
