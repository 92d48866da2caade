from random import Random

import pytest

from cortexlite.worker.engine.speculation.costs import DraftCost
from cortexlite.worker.engine.speculation.prompt_lookup import PromptLookup
from cortexlite.worker.engine.step_budget import LLAMA_CPU, OUR_CPU, StepCost

CARD = StepCost(batching=0.2, row=0.05)
pytestmark = pytest.mark.parametrize("step", [OUR_CPU.cost, LLAMA_CPU.cost, CARD])


def cost_of(step, prompt, reply):
    """What generating `reply` costs with drafts, where a plain step costs 1."""
    lookup, done, cost = PromptLookup(prompt), 0, 0.0
    while done < len(reply):
        draft = lookup.propose(DraftCost(step.of), 32)
        cost += step.of(1 + len(draft))
        for guess in [*draft, None][: len(reply) - done]:
            lookup.extend(token := reply[done])
            done += 1
            if token != guess:
                break
    return cost


def test_a_copied_passage_costs_less_than_half(step):
    passage = Random(0).choices(range(1000), k=300)
    assert cost_of(step, passage, passage) < 150


def test_text_full_of_false_matches_costs_about_nothing_extra(step):
    random = Random(0)
    assert (
        cost_of(step, random.choices(range(6), k=500), random.choices(range(6), k=500)) < 1.03 * 500
    )
