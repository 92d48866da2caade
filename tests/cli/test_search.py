"""Finding a model: the hub's repos, the catalog's names, and what fits."""

import json

import pytest

from cortexlite.models.catalog_loader import load_catalog
from cortexlite.models.reference import HubReference
from cortexlite.pool.capacity import Capacity
from tests.kit import tiny
from tests.kit.cards import Cards
from tests.kit.checkpoints import checkpoint
from tests.kit.hub import Sized
from tests.kit.server import Running, cortexlite, error_of, failure_line

GB = 10**9


@pytest.fixture
def stocked(hub):
    hub.repos = {
        "acme/Gemma-3-1B-GGUF": {
            "g-Q8_0.gguf": Sized(0.6),
            "g-Q4_K_M.gguf": Sized(0.2),
            "mmproj-F16.gguf": Sized(0.1),
            "mtp-g-Q8_0.gguf": Sized(0.01),
            "BF16/g-BF16-00001-of-00002.gguf": Sized(9000),
            "BF16/g-BF16-00002-of-00002.gguf": Sized(1000),
        },
        "busy/gemma-3-27b-GGUF": {"m.gguf": Sized(1)},
        "busy/gemma-3-1b-it": {"model.safetensors": Sized(2)},
        "busy/Qwen-1B-GGUF": {"m.gguf": Sized(1)},
    }
    hub.downloads = {"acme/Gemma-3-1B-GGUF": 5, "busy/gemma-3-27b-GGUF": 12345}
    hub.gated = {"busy/gemma-3-27b-GGUF"}
    return hub


def test_a_search_lists_gguf_repos_that_have_every_word_most_used_first(stocked):
    def found(*words):
        result = cortexlite("search", *words, "--json", env=stocked.env)
        return [repo["id"] for repo in json.loads(result.stdout)]

    assert found("GEMMA") == ["busy/gemma-3-27b-GGUF", "acme/Gemma-3-1B-GGUF"]
    assert found("1b", "gemma", "--limit=1") == found("gemma3:1b") == ["acme/Gemma-3-1B-GGUF"]
    table = cortexlite("search", "gemma", env=stocked.env).stdout
    assert table.splitlines()[1].split() == ["busy/gemma-3-27b-GGUF", "12,345", "3", "gated"]
    assert "Try fewer" in cortexlite("search", "gemma", "x", env=stocked.env).stdout
    offline = cortexlite("search", "gemma", env=stocked.env | {"HF_HUB_OFFLINE": "1"})
    assert "That needs the hub" in failure_line(offline)


def test_show_lists_a_repos_sizes_and_where_each_would_run_and_fetches_none(stocked, tmp_path):
    env = stocked.env | Cards(tmp_path / "cards", 2048).env
    rows = cortexlite("show", "acme/Gemma-3-1B-GGUF", env=env).stdout.splitlines()[1:4]
    assert [" ".join(row.split()).partition(":")[2] for row in rows] == [
        "Q4_K_M 300 MB GPU the default",
        "Q8_0 700 MB GPU and CPU",
        "BF16 10000.1 GB no",
    ]
    assert "checkpoint of 2.0 GB" in cortexlite("show", "busy/gemma-3-1b-it", env=env).stdout
    assert "no repo 'acme/none'" in failure_line(cortexlite("show", "acme/none", env=env))
    assert stocked.fetched == []


def test_the_server_judges_by_its_own_budget(stocked):
    with Running("--memory=1GB", env=stocked.env) as server:
        listed = server.http.get("/v1/hub/repos/acme/Gemma-3-1B-GGUF").json()["quantisations"]
        assert [one["fits"] for one in listed] == ["CPU", "no", "no"]
        advice = server.http.get("/v1/library/advice").json()
        assert advice["suggested"] == {"embeddings": "all-minilm"}
        assert error_of(server.http.get("/v1/hub/search?q=%20")).param == "q"


@pytest.mark.parametrize(
    ("capacity", "chat", "code"),
    [
        (Capacity(0, 3 * GB), "qwen3.5-2b", "qwen2.5-coder-1.5b"),
        (Capacity(0, 100 * GB), "qwen3.5-4b", "qwen2.5-coder-7b"),
        (Capacity(11 * GB, 36 * GB), "qwen3.5-9b", "qwen2.5-coder-7b"),
        (Capacity(24 * GB, 75 * GB), "qwen3.6-27b", "qwen3-coder-30b"),
    ],
)
def test_suggestions_grow_with_the_card_and_stay_brisk_on_a_cpu(capacity, chat, code):
    expected = {"chat": chat, "code": code, "images": chat, "embeddings": "qwen3-embedding-0.6b"}
    assert capacity.suggestions(load_catalog()) == expected


def test_list_all_marks_what_fits_and_suggests(hub, tmp_path):
    env = hub.env | Cards(tmp_path / "cards", 24576).env
    listed = {
        m["name"]: m for m in json.loads(cortexlite("list", "--all", "--json", env=env).stdout)
    }
    assert listed["qwen3-coder-30b"]["fits"] == "GPU" != listed["gpt-oss-120b"]["fits"]
    assert listed["qwen3-coder-30b"]["suggested_for"] == ["code"]
    assert (
        "For code: cortexlite pull qwen3-coder-30b" in cortexlite("list", "--all", env=env).stdout
    )


def test_names_that_ollamas_users_know_are_pulled_and_others_get_the_nearest(hub, llama):
    catalog = load_catalog()
    assert catalog.problems == [] and all(HubReference.parse(e.source) for e in catalog.values())
    for given, name in {"gemma3": "gemma3-4b", "llama3.2:1b": "llama3.2-1b"}.items():
        repo = HubReference.parse(catalog[name].source).repo
        hub.repos[repo] = {"m-Q4_K_M.gguf": llama.read_bytes()}
        assert f"Installed {name} " in cortexlite("pull", given, env=hub.env).stdout
    refusal = failure_line(cortexlite("pull", "gemma3:270m", env=hub.env))
    assert all(f"gemma3-{size}b" in refusal for size in (1, 4, 12, 27))


def test_the_built_in_names_take_none_from_the_user(hub, tmp_path, monkeypatch):
    def says(name, *flags):
        return cortexlite("run", name, "?", "--max-tokens=1", *flags, env=hub.env).stdout.strip()

    (folder := tmp_path / "models").mkdir()
    tiny.scripted(folder / "phi4.gguf", ["Filed"])
    own = tiny.scripted(tmp_path / "mistral.gguf", ["Own"])
    (catalog := tmp_path / "models.toml").write_text(
        "[models.'llama3.2-3b']\ncontext = 99\n[models.habits]\nsource = 'phi4'\n"
        "[models.'llama3.2']\nsource = 'mistral.gguf'\naliases = ['gemma3', 'qwen3-8b']\n"
    )
    assert load_catalog([catalog]).problems == []
    flags = "--catalog", catalog, "--models-dir", folder
    assert [says(name, *flags) for name in ("habits", "gemma3")] == ["Filed", "Own"]
    assert "Added mistral" in cortexlite("add", own, env=hub.env).stdout
    checkpoint(tmp_path / "qwen3", word="Tuned")
    monkeypatch.chdir(tmp_path)
    assert says("qwen3") == "Tuned" and hub.fetched == []
    monkeypatch.undo()
