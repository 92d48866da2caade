import ctypes

import llama_cpp
import numpy as np
import pytest

from cortexlite.home import home
from cortexlite.ipc.loading import Load
from cortexlite.worker.engine.sampling.sampler import log_softmax
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.kernels.library import INSTRUCTION_SETS
from cortexlite.worker.llama.context import MAX_OUTPUTS, Context, Run
from cortexlite.worker.llama.model import LlamaModel
from tests.kit.server import EMBEDDER, ROOT, Running, cortexlite

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join((ROOT / name).read_text("utf-8") for name in ("LICENSE", "tests/kit/hub.py"))


def logprobs(path, kernels, length=512):
    choice = choose(kernels)
    assert not choice.fallback
    model = LlamaModel(str(path), repack=not choice.library)
    with choice.in_use():
        context = Context(model, Load(path="", task="generation", context=length, threads=1), 1)
    tokens = model.vocabulary.encode(TEXT)
    runs = (Run(0, at, tokens[at:][:MAX_OUTPUTS], MAX_OUTPUTS) for at in range(0, length, 128))
    return np.array([log_softmax(row) for run in runs for row in context.decode([run])])


def divergence(truth, found):
    """KL, averaged by its square roots. One unlucky token can move a plain mean by a tenth."""
    each = (np.exp(truth) * (truth - found)).sum(axis=1)
    return np.sqrt(each.clip(0)).mean() ** 2


@pytest.fixture(scope="module")
def exact():
    assert cortexlite("pull", f"{REPO}:F32").returncode == 0
    path = home() / "converted" / REPO / "F32.gguf"
    yield path, logprobs(path, "llama")
    assert cortexlite("rm", f"{REPO}:F32").returncode == 0


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_our_kernels_stay_as_near_to_f32_as_llama_cpp_does(exact, tmp_path, kind):
    (source, truth), path = exact, tmp_path / "small.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) == 0
    theirs, best, narrowest = (
        divergence(truth, logprobs(path, kernels))
        for kernels in ("llama", "auto", INSTRUCTION_SETS[-1])
    )
    assert theirs not in (best, narrowest)
    # Without VNNI, Q8_0's activations get fewer levels. On this text that adds 10 to 14%.
    assert narrowest <= 1.25 * theirs
    assert best <= 1.1 * theirs or choose("auto").name in ("avx2", "avx512bw")


def test_embeddings_match_those_that_users_have_stored(server):
    inputs = [TEXT[:size] for size in (1, 30, 200, 1500)] + ["東京 🙂"]
    with Running(EMBEDDER, "--kernels=llama") as plain:
        replies = [s.ask("embeddings", model=EMBEDDER, input=inputs) for s in (server, plain)]
    ours, theirs = (np.array([item["embedding"] for item in reply["data"]]) for reply in replies)
    assert (ours != theirs).any()
    assert (ours * theirs).sum(axis=1).min() > 0.9999
