"""Each byte in the home belongs to something that `doctor` shows, and that a command frees."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cortexlite.cli.chat import saved_chats
from cortexlite.home import writing
from cortexlite.ipc.loading import Prices, Race, Speeds
from cortexlite.models.library import Library
from cortexlite.pool import prices, races
from tests.kit.checkpoints import checkpoint, peft_adapter
from tests.kit.fork import WINDOWS
from tests.kit.server import ROOT, Running, cortexlite, disk_fills_at, failure_line

USERS_OWN = (
    *("notes.txt", "notes.part", "notes.lock", "notes.damaged-1", "models/mine.gguf"),
    *("chats/export.json", "converted-local/0123456789abcdef/mine.gguf", "locks/door.lock"),
)
# What a kill leaves, and what earlier releases left.
LEFT_BEHIND = (
    *("prices.part", "prices.json.lock", "added.part", "fetched.part", "fetched.json.lock"),
    *("races.part", "races.json.lock"),
    *("responses.part", "responses.sqlite3.lock", "repair.lock", "history-00123.tmp"),
    *("chats/cut.part", "chats/cut.json.lock", "converted/acme/cut/Q8_0.part"),
    *("converted/acme/cut/Q8_0.gguf.lock", "converted/acme/cut/mmproj-F16.gguf"),
    *("converted-local/0123456789abcdef/Q8_0.gguf", "converted-local/fedcba9876543210/F16.part"),
    *("converted-local/fedcba9876543210/origin.part", "fetched.json.spare.damaged-1"),
    *("responses.sqlite3.damaged-1", "converted-local/fedcba9876543210/F16.gguf.damaged-1"),
)


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def write(home, names):
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("some bytes")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def use_everything(hub, llama, tmp_path, monkeypatch):
    def command(*arguments, **options):
        return cortexlite(*arguments, env=hub.env, **options)

    home, tune = tmp_path / "home", checkpoint(tmp_path / "tune")
    hub.repos["acme/gguf"] = {"m.gguf": llama.read_bytes()}
    hub.repos["acme/half"] = {"m.gguf": llama.read_bytes() + b"half"}
    hub.repos["acme/tensors"] = contents(tune)
    hub.repos["acme/peft"] = contents(peft_adapter(tmp_path / "peft"))
    (home / "models.toml").write_text("[models.lora]\nbase = 'acme/tensors'\nadapter = 'acme/peft'")
    if WINDOWS:
        write(hub.cache, ["models--acme--half/blobs/0123.cortexlite.incomplete"])
    else:
        command("pull", "acme/half", **disk_fills_at(100_000))
    adapter = f"--adapter=tuned={tmp_path / 'peft'}"
    with Running(f"{tune}:F16", adapter, env=hub.env) as server:
        for name in ("acme/gguf", "lora", "acme/tensors:F16"):
            server.ask("models/pull", model=name, stream=False)
        server.ask("responses", model="tuned", input="?")
        line = {"model": "tuned", "prompt": "?"}
        (source := tmp_path / "in.jsonl").write_text(json.dumps(line))
        batch = cortexlite("batch", source, "-o", tmp_path / "out", env=hub.env | server.env)
        assert batch.returncode == 0, batch.stderr
    monkeypatch.setenv("CORTEXLITE_HOME", str(home))
    library = Library()
    library.add(llama, "file", print)
    library.add(checkpoint(tmp_path / "added"), None, print)
    for name in ("changed", "deleted"):
        library.obtain(str(checkpoint(tmp_path / name)), library.resolver(print))
    checkpoint(tmp_path / "changed", "Other")
    shutil.rmtree(tmp_path / "deleted")
    for name in ("one", "two.b"):
        saved_chats.save(name, saved_chats.SavedChat(1, "file"))
    monkeypatch.setattr(prices, "_key", lambda load, plan: "key")  # only a GPU has a real one
    prices.remember(None, None, Prices(1, 1, 1, 1, 1, 1, 1))
    races.remember(Race("here", "Q8_0", 1, None, Speeds(1, 1), Speeds(1, 1)))
    assert cortexlite("create", "made", "--from", llama, "-q", "Q8_0", env=hub.env).returncode == 0
    write(home, ["history", "created/0123456789ab/Q4_0.part", *LEFT_BEHIND])


def test_everything_is_shown_and_freed_and_no_users_file_is(hub, llama, tmp_path, monkeypatch):
    def doctor():
        return json.loads(cortexlite("doctor", "--json", env=hub.env).stdout)

    write(home := tmp_path / "home", USERS_OWN)
    use_everything(hub, llama, tmp_path, monkeypatch)
    own = {home / name for name in (*USERS_OWN, "models.toml")}
    outside = files_in(tmp_path) - files_in(home) - files_in(hub.cache)
    facts = doctor()
    shown = [Path(file) for item in facts["stored"] for file in item["files"]]
    assert sorted(file for file in shown if home in file.parents) == sorted(files_in(home) - own)
    assert set(map(Path, facts["your_files"])) == own

    freed = json.loads(cortexlite("clean", "--json", env=hub.env).stdout)["freed"]
    assert freed.keys() == {
        i["name"] for i in facts["stored"] if i["name"].startswith("leftovers/")
    }
    assert sum("which" in item["holds"] for item in facts["stored"] if item["name"] in freed) == 2
    assert not list(hub.cache.rglob("*.incomplete"))

    assert cortexlite("rm", "lora", "acme/gguf", env=hub.env).returncode == 0  # `list` shows these
    arguments = {"rm": [], "clean": []}
    for item in doctor()["stored"]:
        arguments[item["freed_by"][0]] += item["freed_by"][1:]
    for command in ("clean", "rm"):
        result = cortexlite(command, *arguments[command], env=hub.env)
        assert result.returncode == 0, result.stderr
    assert files_in(home) == own
    assert {path for path in home.rglob("*") if path.is_dir() and not files_in(path)} == set()
    assert outside <= files_in(tmp_path)
    assert [file for file in files_in(hub.cache) if file.stat().st_size > 1000] == []


def test_the_test_above_knows_each_module_that_uses_the_home():
    """A new one must add its files to cli/storage.py, and to `use_everything`."""
    package = ROOT / "cortexlite"
    uses = r"\bhome\(\) /|= TimingsFile\("
    users = [f for f in package.rglob("*.py") if re.search(uses, f.read_text("utf-8"))]
    assert {file.stem for file in users} == {
        *("catalog_editor", "record", "locations", "pull", "cleanup", "conversions", "prices"),
        *("saved_chats", "commands", "results", "serve", "doctor", "storage", "races"),
        "timings_file",
    }


def test_clean_spares_what_is_being_written_and_what_was_not_named(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("CORTEXLITE_HOME", str(home := tmp_path / "home"))
    for name in ("a", "b"):
        saved_chats.save(name, saved_chats.SavedChat(1))
    write(home, ["converted/acme/m/F16.part"])
    with writing(home / "converted/acme/m/F16.gguf"):
        before = files_in(home)
        assert "Another process is writing" in cortexlite("clean", env=hub.env).stderr
        assert files_in(home) == before
    assert "Did you mean 'chats/a'" in failure_line(cortexlite("clean", "chats/aa", env=hub.env))
    cortexlite("clean", "chats/a", env=hub.env)
    assert os.listdir(home / "chats") == ["b.json"]  # noqa: PTH208


def test_a_lock_holds_although_its_file_goes_after_each_use(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    def count(_):
        for _ in range(100):
            with writing(counter):
                counter.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert (counter.read_text(), list(tmp_path.iterdir())) == ("400", [counter])


def test_rm_frees_the_conversion_of_a_folder_that_is_gone(hub, tmp_path):
    cortexlite("pull", tune := checkpoint(tmp_path / "tune"), env=hub.env)
    shutil.rmtree(tune)
    assert "freed 1 MB" in cortexlite("rm", tune, env=hub.env).stdout
    assert list((tmp_path / "home").iterdir()) == []
