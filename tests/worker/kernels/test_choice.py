import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.loading import Load
from cortexlite.worker.kernels import check, library
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.llama.context import Context
from cortexlite.worker.llama.graph import Graph
from cortexlite.worker.llama.model import LlamaModel
from tests.kit import shapes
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
        choose(library.INSTRUCTION_SETS[-1])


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
