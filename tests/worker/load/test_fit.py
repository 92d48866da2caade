"""The planner, on real models' shapes and the CPU. tests/offload has it on cards."""

import json
import re
from functools import cache

import pytest
from msgspec.structs import replace

from cortexlite.ipc.devices import Placement
from cortexlite.ipc.errors import NoSpace
from cortexlite.ipc.loading import LoadOptions
from cortexlite.models import model as store
from cortexlite.pool.sizing import describe_load
from cortexlite.worker.llama.backend import capture_log
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.load.measure import Measurer
from tests.kit import heads, shapes
from tests.kit.server import CHAT, Running, cortexlite


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")

    @cache
    def measurer(name):
        path = shapes.write(folder / f"{name}.gguf", name, vocabulary=259)
        load = describe_load(store.Model(name, (path,)), LoadOptions(1, devices=[]), 100 * 2**30)
        return load, Measurer(load)

    def fit(name, **changes):
        load, measuring = measurer(name)
        return measuring.profile(replace(load, fixed_context="context" in changes, **changes))

    yield fit
    for path in folder.iterdir():
        path.unlink()


def test_the_cache_is_counted_and_the_context_halves_to_fit_the_budget(plan):
    per_token = 28 * 8 * 128 * 2 * 2  # layers, KV heads, head size, K and V, bytes
    short, long = (plan("llama3.2-3b", context=n).memory for n in (8192, 16384))
    assert long - short == pytest.approx(8192 * per_token, rel=0.03)
    assert plan("llama3.2-3b", budget=long - 1).max_length == 8192
    with pytest.raises(NoSpace, match="needs about"):
        plan("llama3.2-3b", budget=long - 1, context=16384)


def test_sliding_layers_cost_their_windows(plan):
    found = plan("gemma3-27b")
    per_layer = 16 * 128 * 2 * 2
    cache = per_layer * (10 * 32768 + 52 * (1024 * found.slots + 512))
    weights = plan("gemma3-27b", context=256).memory
    assert found.own_windows and found.slots >= 4
    assert found.memory - weights == pytest.approx(cache, rel=0.1)


def test_llama_cpp_is_told_which_experts_stay(tmp_path):
    path = shapes.write(tmp_path / "mixture.gguf", "qwen3-coder-30b", vocabulary=259)
    kept = Placement(host_tensors=("blk.1.ffn_up_exps", "blk.40.ffn_down_exps"))
    with capture_log() as log:
        LlamaModel(str(path), kept, repack=False, dry_run=True)
    path.unlink()
    moved = re.findall(r"blk\.(\d+)\.ffn_(\w+)_exps.*overridden", "".join(log))
    assert set(moved) == {("1", "up"), ("40", "down")}


def test_the_estimate_is_within_a_tenth_of_a_real_load(starters):
    shown = json.loads(cortexlite("show", CHAT, "--context=4096", "--json").stdout)
    with Running(CHAT, "--context=4096") as server:
        # The cache takes memory only as it fills.
        server.ask("completions", model=CHAT, prompt=list(range(4090)), max_tokens=2)
        assert server.card(CHAT)["worker"]["memory"] == shown["memory"]
        assert shown["memory"] == pytest.approx(server.worker(CHAT).memory_info().rss, rel=0.1)
    assert shown["plan"]


def test_a_head_is_counted_and_gives_way_before_the_context_does(tmp_path):
    path = heads.model(tmp_path / "model.gguf")
    load = describe_load(store.Model("model", (path,)), LoadOptions(1, devices=[]), 2**40)
    measurer = Measurer(load)
    used, unused = measurer.profile(load), measurer.profile(replace(load, speculate=False))
    assert used.head and not unused.head
    assert used.memory > unused.memory + 4 * 2048 * 2 * 64 * 2  # its cells, K and V, in F16
    for fixed_context in (False, True):
        tight = measurer.profile(replace(load, budget=used.memory - 1, fixed_context=fixed_context))
        assert (tight.head, tight.max_length, tight.memory) == (False, 4096, unused.memory)
        assert "no memory" in tight.why_no_head
