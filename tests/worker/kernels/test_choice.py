import json
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.loading import Layer, Load, LoadOptions, Sizes
from cortexlite.models.model import Model
from cortexlite.pool.sizing import describe_load
from cortexlite.worker.kernels import amx, check, choice, library
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.llama.context import Context
from cortexlite.worker.llama.graph import Graph, quantise, type_id
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.load.measure import Measurer
from tests.kit import shapes, tiny
from tests.kit.server import ROOT, Running, cortexlite


@pytest.fixture(autouse=True)
def _choose_afresh():
    choose.cache_clear()
    yield
    choose.cache_clear()


def test_every_set_compiled_with_warnings_as_errors():
    built = {path.stem for path in library.FOLDER.iterdir()}
    assert built == {*library.INSTRUCTION_SETS, "processor"}, "scripts/build_kernels.py shows why"


def test_doctor_says_which_kernels_run():
    named = [cortexlite("doctor", "--json", *flag).stdout for flag in ([], ["--kernels=llama"])]
    assert [json.loads(text)["kernels"] for text in named] == [library.runnable()[0], "llama"]


@pytest.mark.parametrize("found", [("0.3.39", "f5e6915"), ("0.3.38", "0123abc")])
def test_another_llama_cpp_is_refused(monkeypatch, found):
    monkeypatch.setattr(library, "versions", lambda: found)
    assert choose("auto").name == "llama"
    with pytest.raises(InvalidInput, match=f"this is {found[0]} with {found[1]}"):
        choose("avx2")


def test_a_wrong_result_fails_the_self_check(monkeypatch):
    class Skewed(Graph):
        def compute(self, *results):
            before = ours.nodes
            found = super().compute(*results)
            return [values * (1.1 if ours.nodes > before else 1) for values in found]

    ours = choose("auto").library
    choose.cache_clear()
    monkeypatch.setattr(check, "Graph", Skewed)
    assert "failed their self-check on a Q4_K product" in choose("auto").fallback


def test_one_product_that_llama_cpp_computes_fails_the_self_check(monkeypatch):
    monkeypatch.setattr(check, "WEIGHT_TYPES", (*check.WEIGHT_TYPES, "TQ2_0"))
    assert "did not run" in choose("auto").fallback


def test_the_race_against_amx_runs_on_the_layout_that_this_processor_has(monkeypatch):
    """Few machines have AMX. llama.cpp's other repacked layout is reached in the same way."""
    monkeypatch.setattr(amx, "LAYOUT", "CPU_REPACK")
    ours = choose("auto").library
    before = ours.nodes
    assert min(amx.seconds(ours, "Q4_K", 1)) > 0
    assert ours.nodes - before == 5  # and none of llama.cpp's five
    weights, x = np.random.default_rng(0).normal(size=(2, 16, 256))
    with Graph() as graph:
        repacked = graph.repacked(quantise(weights, "Q4_K"), weights.shape, "Q4_K", amx.LAYOUT)
        (got,) = graph.compute(graph.op("mul_mat", repacked, graph.tensor(x)))
    assert np.linalg.norm(got - (x @ weights.T).ravel()) < 0.1 * np.linalg.norm(got)


@pytest.mark.parametrize(
    ("architecture", "yields"), [("llama", True), ("mamba", False), ("deepseek2", False)]
)
def test_the_plan_says_that_amx_runs_where_it_is_sound(monkeypatch, tmp_path, architecture, yields):
    monkeypatch.setattr(choice, "amx_is_faster", lambda *_: True)
    path = tiny.random_model(tmp_path / "model.gguf", architecture)
    load = describe_load(Model("model", (path,)), LoadOptions(threads=1, devices=[]), None)
    profile = Measurer(load).profile(load)
    assert profile.amx == yields == ("AMX" in (profile.seed_caveat or ""))


@pytest.mark.parametrize(
    ("kind", "changes", "theirs", "yields"),
    [
        ("Q4_K", {}, 0.5, True),
        ("Q4_K", {}, 0.95, False),
        ("Q3_K", {}, 0.5, False),
        ("Q4_K", {"kernels": "avx2"}, 0.5, False),
        ("Q4_K", {"sizes": Sizes(layers=[Layer(size=9, experts={"up": 1})])}, 0.5, False),
    ],
)
def test_amx_gets_a_dense_model_where_it_is_clearly_faster(
    monkeypatch, kind, changes, theirs, yields
):
    monkeypatch.setattr(amx, "LAYOUT", "CPU_REPACK")
    monkeypatch.setattr(amx, "seconds", lambda *_: (1, theirs))
    weights = {type_id(kind): 9, type_id("Q6_K"): 1}
    load = Load(path="", task="generation", context=256, threads=1, weights=weights, **changes)
    assert choose("auto").yields_to_amx(load) == yields


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes pages back")
def test_a_cache_takes_memory_only_as_it_is_written(tmp_path):
    path = str(shapes.write(tmp_path / "wide.gguf", "llama3.2-3b", layers=2, vocabulary=259))
    model, load = (
        LlamaModel(path, repack=False),
        Load(path=path, task="generation", context=2**16, threads=1),
    )
    before = psutil.Process().memory_info().rss
    with choose("auto").in_use():
        Context(model, load, 1)  # its cache has 512 MiB
    assert psutil.Process().memory_info().rss - before < 2**27


def test_a_build_with_no_compiler_installs_serves_and_says_why_once(llama, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    env = os.environ | {"CXX": "no-such-compiler"}
    said = subprocess.run(build, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    assert "built without its CPU kernels" in said.stdout + said.stderr
    shutil.unpack_archive(next(tmp_path.glob("*-any.whl")), tmp_path / "site", "zip")
    with Running(llama, env={"PYTHONPATH": str(tmp_path / "site")}, cwd=tmp_path) as server:
        assert server.complete("llama", "a", max_tokens=2)[0]["finish"]
        assert server.log.count("did not compile") == 1
