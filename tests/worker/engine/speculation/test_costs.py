from random import Random

import pytest

from cortexlite.worker.engine.speculation.costs import DraftCost, TimedCost
from cortexlite.worker.engine.step_budget import OUR_CPU, StepCost


@pytest.mark.parametrize(
    "true_cost",
    [lambda rows: max(1 + 0.02 * (rows - 1), 0.12 * rows), StepCost(batching=0.3, row=0.4).of],
    ids=["bound by memory up to ten rows", "bound by arithmetic"],
)
def test_costs_are_learnt_through_drift_noise_and_stalls(true_cost):
    random, timed = Random(0), TimedCost(OUR_CPU.cost)
    for step in range(600):
        rows = random.choice([1, 1, 2, 3, 5, 9, 20, 33])
        stall = 5 if random.random() < 0.03 else 1
        seconds = true_cost(rows) * (1 + step / 100) * random.uniform(0.95, 1.05) * stall
        timed.observe(step // 50, rows, seconds)
    for rows in (2, 4, 8, 32):
        assert timed.of(rows) == pytest.approx(true_cost(rows), rel=0.2)


def test_steps_of_other_sequences_are_not_compared():
    timed = TimedCost(OUR_CPU.cost)
    for step in range(20):
        timed.observe(step, 1 + step % 2, seconds=1 + 9 * (step % 2))
    assert timed.of(2) == pytest.approx(OUR_CPU.cost.of(2))


def test_a_recurrent_draft_pays_for_its_copies_and_for_the_rows_that_it_may_replay():
    cost = DraftCost(StepCost(batching=0, row=0.1).of, undo=0.05)
    assert cost.of([1, 1]) == pytest.approx(1.2 + 0.05)
    # Half the time one row is replayed, and a quarter of the time two.
    assert cost.of([0.5, 0.25]) == pytest.approx(1.2 + 0.05 + 0.75 * 0.05 + 0.1)
