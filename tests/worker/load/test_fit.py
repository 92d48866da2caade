"""The planner, on real models' shapes and made-up devices."""

import json
import re
from functools import partial

import pytest

from cortexlite.ipc.errors import NoSpace
from cortexlite.ipc.loading import Device, LoadOptions
from cortexlite.models import model as store
from cortexlite.pool.sizing import describe_load
from cortexlite.worker.llama.backend import capture_log
from cortexlite.worker.llama.context import measure
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.load.fit import Fit
from tests.kit import shapes
from tests.kit.server import CHAT, Running, cortexlite

GIB = 2**30


def gpu(gib, integrated=False):
    return Device("GPU", "Made up", int(gib * GIB), int(gib * GIB), not integrated, integrated)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    paths = {name: shapes.write(folder / f"{name}.gguf", name) for name in shapes.MODELS}

    def fit(name, *devices, budget=100 * GIB, **options):
        load = describe_load(store.Model(name, (paths[name],)), LoadOptions(1, **options), budget)
        dry_run = LlamaModel(load.path, repack=False, dry_run=True)
        sizes = partial(measure, dry_run, load)
        return Fit(load, list(devices), sizes, recurrent=False, window=dry_run.window).profile()

    yield fit
    for path in paths.values():
        path.unlink()


def test_the_cache_is_counted_and_the_context_halves_to_fit_the_budget(plan):
    per_token = 28 * 8 * 128 * 2 * 2  # layers, KV heads, head size, K and V, bytes
    short, long = (plan("llama3.2-3b", context=n).memory for n in (8192, 16384))
    assert long - short == pytest.approx(8192 * per_token, rel=0.03)
    assert plan("llama3.2-3b", budget=long - 1).max_length == 8192
    with pytest.raises(NoSpace, match="needs about"):
        plan("llama3.2-3b", budget=long - 1, context=16384)


def test_the_context_shrinks_before_a_layer_leaves_the_gpu(plan):
    roomy, tight, small = (plan("llama3.2-3b", gpu(gib)) for gib in (12, 6, 2))
    assert (roomy.max_length, roomy.gpu_layers) == (32768, 29)
    assert (tight.max_length, tight.gpu_layers) == (16384, 29)
    assert "16384, to fit the GPU" in tight.reason
    assert small.max_length == 4096 and 0 < small.gpu_layers < 29 and small.gpu_memory <= GIB
    asked = plan("llama3.2-3b", gpu(6), context=32768)
    assert asked.max_length == 32768 and asked.gpu_layers < 29


def test_experts_stay_on_the_cpu_before_the_context_shrinks(plan):
    large, small = (plan("qwen3-coder-30b", gpu(gib)) for gib in (16, 8))
    assert {(p.max_length, p.gpu_layers) for p in (large, small)} == {(32768, 49)}
    assert 0 < len(large.cpu_experts) < len(small.cpu_experts) < 48
    assert 6.6 * GIB < small.gpu_memory <= 7 * GIB
    assert plan("qwen3-coder-30b", gpu(24)).cpu_experts == []


def test_an_integrated_gpu_counts_only_when_it_is_alone(plan):
    shared = gpu(30, integrated=True)
    assert plan("llama3.2-3b", gpu(6), shared).max_length == 16384
    assert plan("llama3.2-3b", shared).gpu_layers == 29


def test_sliding_layers_cost_their_windows(plan):
    found = plan("gemma3-27b")
    per_layer = 16 * 128 * 2 * 2
    cache = per_layer * (10 * 32768 + 52 * (1024 * found.slots + 512))
    weights = plan("gemma3-27b", context=256).memory
    assert found.own_windows and found.slots >= 4
    assert found.memory - weights == pytest.approx(cache, rel=0.1)


def test_llama_cpp_is_told_which_experts_stay(tmp_path):
    path = shapes.write(tmp_path / "mixture.gguf", "qwen3-coder-30b")
    with capture_log() as log:
        LlamaModel(str(path), cpu_experts=[1, 40], repack=False, dry_run=True)
    path.unlink()
    moved = re.findall(r"blk\.(\d+)\.ffn_(\w+)_exps.*overridden", "".join(log))
    assert set(moved) == {(n, part) for n in ("1", "40") for part in ("gate", "up", "down")}


def test_the_estimate_is_within_a_tenth_of_a_real_load(starters):
    shown = json.loads(cortexlite("show", CHAT, "--json").stdout)
    with Running(CHAT) as server:
        server.ask("completions", model=CHAT, prompt=list(range(600)), max_tokens=2)
        assert server.card(CHAT)["worker"]["memory"] == shown["memory"]
        assert shown["memory"] == pytest.approx(server.worker(CHAT).memory_info().rss, rel=0.1)
    assert shown["plan"]
