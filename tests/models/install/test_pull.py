import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kit import tiny
from tests.kit.fork import COMMAND
from tests.kit.hub import COMMIT
from tests.kit.server import (
    Running,
    cortexlite,
    disk_fills_at,
    error_of,
    eventually,
    failure_line,
)

REPO = "acme/Tiny-GGUF"
MB = 2**20


@pytest.fixture
def weights(hub, llama):
    data = llama.read_bytes()
    names = ("tiny-Q8_0.gguf", "tiny-Q4_K_M.gguf", "imatrix.gguf")
    hub.repos[REPO] = {name: data + name.encode() for name in names}
    return hub.repos[REPO]


def listed(hub):
    return [model["name"] for model in json.loads(cortexlite("list", "--json", env=hub.env).stdout)]


def test_pull_picks_one_sensible_file_and_rm_deletes_it(hub, weights):
    assert cortexlite("pull", REPO, env=hub.env).returncode == 0
    assert hub.fetched == [("tiny-Q4_K_M.gguf", 0)]
    cortexlite("pull", f"{REPO}:q8_0", env=hub.env)
    assert listed(hub) == [REPO, f"{REPO}:Q8_0"]
    assert "It has: Q4_K_M, Q8_0" in failure_line(cortexlite("pull", f"{REPO}:Q2_K", env=hub.env))
    cortexlite("rm", REPO, f"{REPO}:Q8_0", env=hub.env)
    assert listed(hub) == []
    assert sum(path.stat().st_size for path in hub.cache.rglob("*") if path.is_file()) < 1000


@pytest.mark.parametrize("quants", [("Q4_K_M", "Q8_0"), ("Q8_0", "Q4_K_M")])
def test_each_quantisation_of_a_repo_serves_its_own_file(hub, llama, tmp_path, quants):
    models = {
        quant: tiny.scripted(tmp_path / "model.gguf", [quant]).read_bytes() for quant in quants
    }
    hub.repos[REPO] = {f"tiny-{quant}.gguf": data for quant, data in models.items()}
    with Running(llama, env=hub.env) as server:
        names = {}
        for quant in quants:
            names[quant] = server.ask("models/pull", model=f"{REPO}:{quant}", stream=False)["model"]
            for known, name in names.items():
                for spelling in (name, f"{REPO}:{known}"):
                    assert server.complete(spelling, "?")[0]["text"] == known


def test_without_symlinks_a_file_is_stored_once_and_rm_frees_it(hub, weights):
    def stored():
        return sum(path.stat().st_size for path in hub.cache.rglob("*") if path.is_file())

    env = hub.env | {"HF_HUB_DISABLE_SYMLINKS": "1"}
    assert cortexlite("pull", REPO, env=env).returncode == 0
    assert stored() == pytest.approx(len(weights["tiny-Q4_K_M.gguf"]), abs=1000)
    assert cortexlite("rm", REPO, env=env).returncode == 0
    assert stored() < 1000


def test_a_file_past_the_hub_librarys_limit_downloads(hub, weights):
    lowered = "from huggingface_hub import constants as c; c.MAX_HTTP_DOWNLOAD_SIZE = 9"
    code = f"{lowered}; from cortexlite.__main__ import main; main()"
    subprocess.run([COMMAND[0], "-c", code, "pull", REPO], env=os.environ | hub.env, check=True)
    assert listed(hub) == [REPO]


def test_a_split_model_is_pulled_whole_listed_once_and_served(hub, tmp_path):
    tiny.random_model(tmp_path / "big-Q4_0.gguf", split=8)
    hub.repos[REPO] = {f"Q4_0/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}
    with Running(REPO, env=hub.env) as server:
        assert len(server.complete(REPO, "a")) == 1
        assert server.card(REPO)["id"] == REPO
    assert (len(hub.fetched), listed(hub)) == (3, [REPO])


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_an_interrupted_pull_shows_nothing_and_continues(hub, weights, fault):
    weights["tiny-Q4_K_M.gguf"] += bytes(25 * MB)
    if fault == "kill":
        hub.stall_at = 22 * MB
        with subprocess.Popen([*COMMAND, "pull", REPO], env=os.environ | hub.env) as process:
            eventually(lambda: any(p.stat().st_size > MB for p in hub.cache.rglob("*.incomplete")))
            process.kill()
        hub.stall_at = None
    else:
        result = cortexlite("pull", REPO, env=hub.env, **disk_fills_at(12 * MB))
        assert "disk is full" in failure_line(result)
    assert listed(hub) == []
    (path,) = json.loads(cortexlite("pull", REPO, "--json", env=hub.env).stdout)["files"]
    assert hub.fetched[-1][1] > MB
    with open(path, "rb") as file:  # noqa: PTH123
        assert file.read() == weights["tiny-Q4_K_M.gguf"]


def test_a_wrong_hash_is_refused_and_the_next_pull_starts_afresh(hub, weights):
    hub.tamper = lambda data: data[:-1] + b"!"
    assert "does not match its hash" in failure_line(cortexlite("pull", REPO, env=hub.env))
    assert listed(hub) == []
    hub.tamper = lambda data: data
    assert cortexlite("pull", REPO, env=hub.env).returncode == 0


def test_what_stands_in_the_way_is_explained(hub, weights):
    def reason(repo=REPO, **env):
        return failure_line(cortexlite("pull", repo, env=hub.env | env))

    assert "no repo 'acme/none'" in reason("acme/none")
    hub.repos["acme/empty"] = {"README.md": b""}
    assert "no whole GGUF model" in reason("acme/empty")
    hub.repos["acme/escape"] = {"../../out.gguf": b"x"}
    assert "outside itself" in reason("acme/escape")
    hub.claimed_size = 10**15
    assert "needs 1000000.0 GB" in reason()
    hub.gated.add(REPO)
    assert "is gated. Accept its terms" in reason()
    assert "offline" in reason(HF_HUB_OFFLINE="1")
    assert hub.fetched == []
    hub.close()
    assert "If you are offline" in reason()


def test_two_processes_share_one_home_and_one_download(hub, weights):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: cortexlite("pull", REPO, env=hub.env), range(2)))
    assert [result.returncode for result in results] == [0, 0]
    assert (len(hub.fetched), listed(hub)) == (1, [REPO])


def test_rm_spares_files_that_it_did_not_fetch(hub, llama):
    theirs = hub.cache / f"models--acme--Tiny-GGUF/snapshots/{COMMIT}/tiny.gguf"
    theirs.parent.mkdir(parents=True)
    shutil.copy(llama, theirs)
    assert listed(hub) == [REPO]
    for name in (REPO, llama):
        assert "will not delete" in failure_line(cortexlite("rm", name, env=hub.env))
    assert theirs.exists()
    assert llama.exists()
    # Format 1 of the ledger, as the first release wrote it.
    ledger = {"version": 1, "blobs": {str(theirs): theirs.stat().st_mtime_ns}}
    (hub.cache.parent / "home").mkdir(exist_ok=True)
    (hub.cache.parent / "home/fetched.json").write_text(json.dumps(ledger))
    cortexlite("rm", REPO, env=hub.env)
    assert not theirs.exists()


def test_the_api_pulls_with_progress_and_inference_never_downloads(hub, weights):
    with Running(env=hub.env) as server:
        server.refused("completions", 404, model=REPO, prompt="a")
        assert hub.fetched == []
        server.refused("models/pull", 404, model="acme/none")
        *progress, last = server.stream("models/pull", model=REPO)
        size = len(weights["tiny-Q4_K_M.gguf"])
        assert {
            "status": "downloading",
            "file": "tiny-Q4_K_M.gguf",
            "completed": size,
            "total": size,
        } in progress
        assert (last["status"], last["model"]) == ("success", REPO)
        worker = server.complete(REPO, "a") and server.worker(REPO)
        assert server.openai.models.delete(REPO).deleted
        assert not worker.is_running()
        error_of(server.http.get(f"/v1/models/{REPO}"), 404)
        hub.tamper = lambda data: data[::-1]
        assert "event: error" in server.post("models/pull", model=REPO).text
        assert server.refused("models/pull", 424, model=REPO, stream=False).type == "hub_error"


def test_each_download_is_announced_even_if_two_files_have_one_name(hub, llama):
    for size, repo in enumerate(("acme/a", "acme/b"), 1):
        hub.repos[repo] = {"model.gguf": llama.read_bytes() + bytes(size * MB)}
    with Running("acme/a", "acme/b", env=hub.env) as server:
        assert server.log.count("Downloading model.gguf") == 2
