"""Whole models whose operations or caches are unusual, with our kernels against llama.cpp's."""

import numpy as np
import pytest

from cortexlite.ipc.loading import Load
from cortexlite.worker.kernels.library import KernelPositions
from cortexlite.worker.llama.context import Context, Run
from cortexlite.worker.llama.model import LlamaModel
from tests.kit import tiny

LOAD = Load(path="", task="generation", context=256, cells=1024, threads=2)
OWN, OTHER = np.random.default_rng(0).integers(30, size=(2, 100)).tolist()  # tokens repeat
PROMPT = 90


@pytest.fixture(scope="module", params=tiny.UNUSUAL)
def model(request, tmp_path_factory):
    path = tiny.random_model(tmp_path_factory.mktemp("unusual") / "model.gguf", request.param)
    return LlamaModel(str(path), repack=False)


@pytest.fixture
def fresh(model, library):
    def make():
        with library.in_use():
            context = Context(model, LOAD, 4)
        context.places = KernelPositions(library)
        return context

    return make


def reply(context, slot):
    steps = (Run(slot, at, [OWN[at]], 1) for at in range(PROMPT, len(OWN)))
    return np.array([context.decode([run])[0].copy() for run in steps])


def alone(context):
    context.decode([Run(0, 0, OWN[:PROMPT], 1)])
    return reply(context, 0)


def scattered(context):
    """Prefills slot 2 in pieces, and in cells that are out of order."""
    for at in range(20):
        context.decode([Run(slot, at, [OTHER[at]], 0) for slot in (0, 1)])
    context.truncate(0, 0)
    context.decode([Run(2, 0, OWN[:45], 0), Run(3, 0, OTHER[:9], 1)])
    context.truncate(1, 0)
    context.decode([Run(2, 45, OWN[45:PROMPT], 1)])
    return context


def test_logits_are_llama_cpps(model, fresh):
    ours, theirs = alone(fresh()), alone(Context(model, LOAD, 4))
    assert 0 < np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs)


def test_logits_have_the_same_bits_in_any_cells(fresh):
    assert reply(scattered(fresh()), 2).tobytes() == alone(fresh()).tobytes()


@pytest.mark.parametrize("used", [False, True])
def test_logits_have_the_same_bits_after_a_restore(fresh, used):
    state, context = scattered(fresh()).save(2, partial=False), fresh()
    if used:
        context.decode([Run(0, 0, OTHER[:7], 1)])
    assert context.restore(3, state, partial=False)
    assert reply(context, 3).tobytes() == alone(fresh()).tobytes()
