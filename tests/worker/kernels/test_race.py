"""A machine's first load times our products against llama.cpp's, and later loads go by that."""

import json

import numpy as np
import pytest
from filelock import FileLock, Timeout

from cortexlite.ipc.loading import LoadOptions, Race, Speeds
from cortexlite.models.model import Model
from cortexlite.pool import races
from cortexlite.pool.sizing import describe_load
from cortexlite.worker.kernels import race
from cortexlite.worker.kernels.check import WEIGHT_TYPES, sample_rows
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.llama.graph import Graph, layout_for
from cortexlite.worker.load import measure
from tests.kit import shapes, tiny
from tests.kit.server import Running, cortexlite

SLOW, FAST = Speeds(1, 1), Speeds(2, 2)


@pytest.fixture
def best():
    return choose("auto").library


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CORTEXLITE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Just large enough for a race. Most of its weights are Q4_K."""
    path = tmp_path_factory.mktemp("race") / "model.gguf"
    return shapes.write(path, "llama3.2-3b", layers=1, vocabulary=259)


def doctor():
    return json.loads(cortexlite("doctor", "--json").stdout)["races"]


def cached_tokens(server):
    reply = server.ask("completions", model="model", prompt=[*range(3, 203)] * 2, max_tokens=1)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_first_load_races_and_the_next_remembers_that_and_its_prompts(model, own_home):
    assert doctor() == []
    flags = [model, "--context=512", "--cache-memory=0", "--cache-dir", own_home / "kv"]
    with Running(*flags) as server:
        (first,) = races.recall()
        assert cached_tokens(server) == 0
    with Running(*flags) as server:
        assert races.recall() == [first]
        assert cached_tokens(server) > 0
    (shown,) = doctor()
    assert shown["weights"] == "Q4_K"
    assert shown["decode"] == round(first.ours.decode / first.theirs.decode, 2)
    assert f"{shown['decode']}x" in cortexlite("doctor").stdout
    assert cortexlite("clean", "races").returncode == 0
    assert doctor() == []


@pytest.mark.parametrize("layout", [None, "CPU_REPACK"])
def test_a_lost_race_gives_llama_cpp_the_products_unless_a_set_is_named(
    best, model, own_home, layout
):
    races.remember(Race(race.machine(best), "Q4_K", 1, layout, ours=SLOW, theirs=FAST))
    with Running(model, "--context=64") as server:
        assert server.complete("model", "a", max_tokens=2)[0]["finish"]
        theirs = "repacked" if layout else "Q4_K"
        assert f"{best.name} and llama.cpp's {theirs} kernels" in server.log
    assert doctor()[0]["generation"] == "llama"
    lost, named = (
        json.loads(cortexlite("show", model, "--json", *flags).stdout)["seed"]
        for flags in ([], [f"--kernels={best.name}"])
    )
    assert "llama.cpp's products are faster" in lost and f"--kernels {best.name}" in lost
    assert named == "It holds under any load."


@pytest.mark.parametrize("content", [b"", b"{", b'{"version": 2, "races": []}', b"\xff"])
def test_a_damaged_record_is_replaced(own_home, content):
    own_home.mkdir()
    (own_home / "races.json").write_bytes(content)
    races.remember(found := Race("here", "Q4_K", 1, None, FAST, SLOW))
    assert races.recall() == [found]


def test_another_machines_race_does_not_count(own_home):
    races.remember(Race("elsewhere", "Q4_K", 1, None, SLOW, FAST))
    assert doctor() == []


@pytest.mark.parametrize(
    ("theirs", "lost"),
    [
        (Speeds(10.5, 1.05), []),
        (Speeds(20, 1), ["generation", "embedding"]),
        (Speeds(12, 0.9), ["embedding"]),
        (Speeds(9, 1.5), ["generation"]),
    ],
)
def test_llama_cpp_must_be_clearly_faster_at_the_models_own_task(theirs, lost):
    result = Race("here", "Q4_K", 1, None, Speeds(10, 1), theirs)
    assert [task for task in ("generation", "embedding") if result.lost(task)] == lost


def test_each_side_of_a_race_runs_its_own_kernels(best, monkeypatch):
    taken = []

    def count(graph, result):
        before = best.nodes
        graph.run(result)
        taken.append(best.nodes - before)
        return 1.0 if taken[-1] else 4.0

    monkeypatch.setattr(race, "_time", count)
    result = race.run(best, "Q4_0", 1)
    assert taken == [1, 0] * 4
    assert result.ours.decode == 4 * result.theirs.decode and result.layout


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_llama_cpp_gets_weights_in_a_layout_that_it_reads(stored, kind):
    weights, x = np.random.default_rng(0).normal(size=(2, 64, 256))
    given = sample_rows(kind, weights), weights.shape, kind
    with Graph() as graph:
        layout = layout_for(kind)
        matrix = graph.repacked(*given, layout) if layout else graph.holding(*given)
        (got,) = graph.compute(graph.op("mul_mat", matrix, graph.tensor(x)))
    wanted = (x @ stored(weights, kind).T).ravel()
    assert np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted)


def test_only_the_type_that_lost_is_left_to_llama_cpp(best):
    values = np.ones((16, 256))
    with best.in_use(but_for="Q4_K"), Graph() as graph:
        for kind, taken in [("Q4_K", 0), ("Q6_K", 1)]:
            before = best.nodes
            graph.run(graph.op("mul_mat", graph.tensor(values, kind), graph.tensor(values)))
            assert best.nodes - before == taken


def described(path, budget=None):
    return describe_load(Model("model", (path,)), LoadOptions(threads=1, devices=[]), budget)


def after_a_lost_race(monkeypatch, load, layout):
    monkeypatch.setattr(measure, "race_for", lambda *_: Race("here", "Q4_K", 1, layout, SLOW, FAST))
    return measure.Measurer(load).profile(load)


@pytest.mark.parametrize(
    ("architecture", "layouts", "yields"),
    [
        ("llama", ["AMX"], True),
        ("mamba", ["AMX"], False),
        ("deepseek2", ["AMX"], False),
        ("mamba", ["CPU_REPACK", "AMX"], False),  # its other types would go to AMX
        ("mamba", ["CPU_REPACK"], True),
    ],
)
def test_amx_gets_only_the_models_that_it_reads_rightly(
    monkeypatch, tmp_path, architecture, layouts, yields
):
    monkeypatch.setattr(measure, "repacked_layouts", lambda: layouts)
    load = described(tiny.random_model(tmp_path / "model.gguf", architecture))
    assert after_a_lost_race(monkeypatch, load, layouts[0]).llama_products == yields


def test_repacking_is_counted_and_needs_room(monkeypatch, model):
    load = described(model)
    mapped, repacked = (after_a_lost_race(monkeypatch, load, x) for x in (None, "CPU_REPACK"))
    assert load.sizes.tied and repacked.charged == mapped.charged + load.sizes.output
    tight = described(model, budget=mapped.charged)
    assert not after_a_lost_race(monkeypatch, tight, "CPU_REPACK").llama_products
    monkeypatch.setattr(measure, "_SHARE_FOR_REPACKED", 1e-6)
    assert not after_a_lost_race(monkeypatch, load, "CPU_REPACK").llama_products
    assert after_a_lost_race(monkeypatch, load, None).llama_products


def test_a_race_holds_for_its_own_threads_and_runs_under_the_lock(
    best, model, monkeypatch, tmp_path
):
    def run(*_):
        with pytest.raises(Timeout):
            FileLock(load.race_lock).acquire(blocking=False)
        return "a new race"

    monkeypatch.setattr(race, "run", run)
    load = described(model)
    load.races = [known := Race(race.machine(best), "Q4_K", 1, None, FAST, SLOW)]
    load.race_lock = str(tmp_path / "lock")
    assert race.race_for(best, load) == known
    load.threads = 2
    assert race.race_for(best, load) == "a new race"


def test_a_build_with_blas_makes_no_promise_of_a_seed(monkeypatch, llama):
    load = described(llama)
    assert measure.Measurer(load).profile(load).seed_caveat is None
    monkeypatch.setattr(measure, "backends", lambda: ["BLAS", "CPU"])
    assert "BLAS" in measure.Measurer(load).profile(load).seed_caveat
