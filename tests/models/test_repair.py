"""Each damaged store: `doctor` finds it, its remedy works, and nothing damaged is destroyed."""

import json
import os
import sqlite3
from contextlib import closing

import gguf
import pytest

from cortexlite.models.gguf.header import BITS
from cortexlite.server.response_store import ResponseStore, Stored
from tests.kit.server import (
    EMBEDDER,
    ROOT,
    Running,
    cortexlite,
    disk_fills_at,
    error_of,
    failure_line,
)


def doctor(env, *flags):
    return json.loads(cortexlite("doctor", "--json", *flags, env=env).stdout)


def stored_bytes(hub):
    return sum(path.lstat().st_size for path in hub.cache.rglob("*") if path.is_file())


def test_the_sizes_of_weight_types_are_ggufs():
    assert all(
        8 * gguf.GGML_QUANT_SIZES[kind][1] == bits * gguf.GGML_QUANT_SIZES[kind][0]
        for kind, bits in BITS.items()
    )


@pytest.mark.parametrize("name", [EMBEDDER, "acme/m"])
def test_pull_makes_a_truncated_file_again(starters, hub, llama, tmp_path, name):
    hub.repos["acme/m"] = {"m.gguf": llama.read_bytes()}
    env = {"CORTEXLITE_HOME": str(tmp_path)} if name == EMBEDDER else hub.env
    pulled = json.loads(cortexlite("pull", name, "--json", env=env).stdout)
    os.truncate(pulled["files"][0], pulled["size"] - 100)
    assert f"Run 'cortexlite pull {name}'" in doctor(env)["problems"][0]["remedy"]
    assert json.loads(cortexlite("pull", name, "--json", env=env).stdout) == pulled
    (kept,) = (file for file in tmp_path.rglob("*.damaged-1"))
    assert kept.stat().st_size == pulled["size"] - 100


def test_a_damaged_ledger_strands_nothing(hub, llama, tmp_path):
    for number, repo in enumerate(("acme/a", "acme/b")):
        hub.repos[repo] = {"m.gguf": llama.read_bytes() + bytes(number)}
        cortexlite("pull", repo, env=hub.env)
    (tmp_path / "home/fetched.json").write_text("{torn")
    assert cortexlite("rm", "acme/a", env=hub.env).returncode == 0
    assert (tmp_path / "home/fetched.json.damaged-1").read_text() == "{torn"
    for name in ("fetched.json", "fetched.json.spare"):
        (tmp_path / "home" / name).write_bytes(b"\xff")
    assert "doctor --repair" in failure_line(cortexlite("rm", "acme/b", env=hub.env))
    assert doctor(hub.env, "--repair")["problems"] == []
    assert "--force" in failure_line(cortexlite("rm", "acme/b", env=hub.env))
    cortexlite("rm", "acme/b", "--force", env=hub.env)
    assert stored_bytes(hub) < 1000


def test_rm_frees_what_an_unfinished_pull_left(hub, llama):
    hub.repos["acme/m"] = {"m.gguf": llama.read_bytes()}
    cortexlite("pull", "acme/m", env=hub.env, **disk_fills_at(100_000))
    assert "cortexlite rm acme/m" in doctor(hub.env)["problems"][0]["remedy"]
    assert "Freed" in cortexlite("rm", "acme/m", env=hub.env).stdout
    assert stored_bytes(hub) < 1000


@pytest.mark.parametrize("damage", ["row", "cut", "all"])
def test_a_damaged_response_store_names_its_remedy_and_keeps_what_is_whole(
    llama, hub, tmp_path, damage
):
    store = ResponseStore(tmp_path / "home/responses.sqlite3", 1)
    for number in range(40):
        store.put(f"resp_{number}", Stored(json.dumps({"text": "a" * 900}).encode(), [b"{}"]))
    if damage == "row":
        with closing(sqlite3.connect(store.path)) as db, db:
            db.execute("UPDATE replies SET body = x'7b00' WHERE id = 'resp_39'")
    else:
        store.path.write_bytes(store.path.read_bytes()[:-4096] if damage == "cut" else b"x" * 9000)
    before, body = store.path.read_bytes(), {"model": "llama", "input": "a", "max_output_tokens": 1}
    with Running(llama, env=hub.env) as server:
        assert "doctor --repair" in error_of(server.http.get("/v1/responses/resp_39"), 503).message
        if damage != "row":
            assert "doctor --repair" in server.refused("responses", 503, **body).message
            assert server.metric("completion_tokens_total", "llama") == 0
        (kept,) = doctor(hub.env, "--repair")["set_aside"]
        assert (tmp_path / kept).read_bytes() == before
        assert server.http.get("/v1/responses/resp_3").status_code == (
            404 if damage == "all" else 200
        )
        assert server.ask("responses", **body)


def test_doctor_leaves_an_older_store_as_it_is(hub, tmp_path):
    (tmp_path / "home").mkdir()
    with closing(sqlite3.connect(path := tmp_path / "home/responses.sqlite3")) as db:
        db.executescript((ROOT / "tests/format-1/responses.sql").read_text("utf-8"))
    before = path.read_bytes()
    assert (doctor(hub.env)["problems"], path.read_bytes()) == ([], before)
