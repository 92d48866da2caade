"""A child is killed at each step of each write, and nothing acknowledged may be lost."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import count

from tests.kit.server import ROOT, posix_only

pytestmark = posix_only("each step runs in a fork")


def survives_every_kill(env, scenario):
    """The scenario runs in a process of its own, which has no threads and so can fork."""
    code = f"from tests.models.test_kills import *; print(kill_at_each_step({scenario.__name__}))"
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 5


def kill_at_each_step(scenario):
    for step in count():
        work, check = scenario(step)
        if not (child := os.fork()):
            die_at(step)
            work()
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        check(status == 0)
        if status == 0:
            return step


def die_at(step):
    """Before this change to a file or, in SQLite, this statement that writes."""
    steps, connect = count(), sqlite3.connect

    def tick(counts):
        if counts and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.execute("PRAGMA cache_size = 1")  # so that a transaction reaches the file before it ends
        db.set_trace_callback(lambda sql: tick(not sql.startswith(("SELECT", "PRAGMA", "--"))))
        return db

    changes = ("os.rename", "os.remove", "os.symlink", "os.truncate")
    sqlite3.connect = traced
    sys.addaudithook(
        lambda event, given: tick(
            event in changes
            or (
                event == "open"
                and given[2] & (os.O_WRONLY | os.O_RDWR)
                and ".lock" not in str(given[0])
            )
        )
    )


def old_store(step):
    from cortexlite.home import home
    from cortexlite.server.response_store import ResponseStore, Stored

    store = ResponseStore(home() / f"{step}.sqlite3", 1)
    home().mkdir(exist_ok=True)
    rows = {
        f"old_{n}": Stored(json.dumps(["a" * 9000, n]).encode(), [b"%d" % i for i in range(n)])
        for n in range(3)
    }
    with closing(sqlite3.connect(store.path)) as db:
        db.executescript((ROOT / "tests/format-1/responses.sql").read_text("utf-8"))
        for name, (body, items) in rows.items():
            db.execute(
                "INSERT INTO responses VALUES (?, 0, ?, ?)",
                (name, body, b"[%b]" % b",".join(items)),
            )
        db.commit()
    new = Stored(b"{}", [b"0", b"1", b"7"])

    def work():
        store.put("new", new)
        store.delete("resp_1")
        store.repair()

    def check(finished):
        assert store.damage() is None
        for name, stored in (rows | ({"new": new} if finished else {})).items():
            assert store.get(name, with_input=True) == stored

    return work, check


def pull_add_and_remove(step):
    from cortexlite.cli.chat import saved_chats
    from cortexlite.home import hub_cache
    from cortexlite.models import added
    from cortexlite.models.library import Library
    from cortexlite.models.upkeep import cleanup

    library = Library()
    kept = library.pull("acme/kept", lambda progress: None)
    library.add(kept.files[0], "first", print)
    saved_chats.save("chat", saved_chats.SavedChat(1, "before"))

    def work():
        from huggingface_hub import close_session

        close_session()
        model = library.pull("acme/m", lambda progress: None)
        library.add(model.files[0], "second", print)
        added.forget("second")
        saved_chats.save("chat", saved_chats.SavedChat(1, "after"))
        cleanup.remove(model)

    def check(finished):
        assert "first" in added.read()
        assert saved_chats.load("chat").model in ("before", "after")[finished:]
        cleanup.check_removable(kept)
        added.forget("second")
        model = Library().pull("acme/m", lambda progress: None)
        assert model.servable
        cleanup.remove(model)
        assert not [
            file for file in hub_cache().glob("models--acme--m/blobs/*") if file.stat().st_size
        ]

    return work, check


def test_the_response_store_through_its_migration_and_a_repair(hub):
    survives_every_kill(hub.env, old_store)


def test_the_hub_cache_the_ledger_added_files_and_saved_chats(hub, llama):
    hub.repos = {
        name: {"m.gguf": llama.read_bytes() + name.encode()} for name in ("acme/m", "acme/kept")
    }
    survives_every_kill(hub.env, pull_add_and_remove)
