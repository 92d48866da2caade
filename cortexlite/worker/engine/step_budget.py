"""How much work a step takes on, for each kind of hardware. See docs/measurements.md."""

from dataclasses import dataclass, replace

from cortexlite.ipc.loading import Prices, Profile
from cortexlite.worker.llama.context import BATCH_ROWS, MAX_OUTPUTS, OFFLOAD_ROWS

_CHUNK_SECONDS = 1.0  # for which a lone prompt keeps new requests and cancellations waiting
_SHARED_CHUNK_SECONDS = 0.1  # the gap that a prompt makes in another's stream
_SHORTEST_SHARED_CHUNK = 64
_COPY_COST = 4  # one thread copies a byte in the time in which all of them read this many


@dataclass(frozen=True)
class StepCost:
    """What a decode step costs, where a step of one row costs 1.

    With llama.cpp's kernels a draft moves the logits' last bits, so a seeded request must draft
    the same way each time. So these are constants on a CPU, and timed only once on a card. With
    our kernels they are only where `speculation/costs.py` starts from.
    """

    batching: float  # paid once, by any step of two rows or more
    row: float
    undo: float = 0.15  # to save a recurrent state

    def of(self, rows: int) -> float:
        return 1 if rows == 1 else 1 + self.batching + self.row * (rows - 1)


@dataclass(frozen=True)
class StepBudget:
    chunk: int  # prompt tokens in one step
    shared_chunk: int  # for each job with a prompt to prefill, while another is streaming
    cost: StepCost
    draft_rows: int = MAX_OUTPUTS  # drafts fill a batch no further
    min_saved_tokens: int = 0  # fewer are computed again sooner than their state is copied
    batch_invariant: bool = False  # no draft moves a bit, so drafts may go by times and by the past


OUR_CPU = StepBudget(chunk=256, shared_chunk=64, cost=StepCost(batching=0.15, row=0.21))
LLAMA_CPU = StepBudget(chunk=256, shared_chunk=64, cost=StepCost(batching=0.6, row=0.3))


def on_cpu(profile: Profile, step_bytes: int, *, our_kernels: bool) -> StepBudget:
    """`step_bytes` is the weights that one row reads."""
    usual = OUR_CPU if our_kernels else LLAMA_CPU
    cost = replace(usual.cost, undo=_COPY_COST * profile.state_bytes / step_bytes)
    return replace(usual, cost=cost, batch_invariant=profile.seed_caveat is None)


def on_cards(prices: Prices, profile: Profile) -> StepBudget:
    row = max(prices.eight_rows - prices.two_rows, 0) / 6 / prices.one_row
    batching = max(prices.two_rows / prices.one_row - 1 - row, 0)
    # Whole micro-batches, since a smaller one would upload as many weights from host memory.
    batches = int(_CHUNK_SECONDS / prices.prefill_token / profile.micro_batch)
    chunk = min(max(batches, 1) * profile.micro_batch, BATCH_ROWS)
    shared = max(int(_SHARED_CHUNK_SECONDS / prices.prefill_token), _SHORTEST_SHARED_CHUNK)
    if profile.streams_weights:
        shared = max(shared, profile.micro_batch // 2)
    return StepBudget(
        chunk=chunk,
        shared_chunk=min(shared, chunk),
        cost=StepCost(batching, row, undo=prices.undo / prices.one_row),
        min_saved_tokens=min(int(2 * prices.checkpoint / prices.prefill_token), BATCH_ROWS),
        draft_rows=OFFLOAD_ROWS - 1 if profile.streams_weights else MAX_OUTPUTS,
    )
