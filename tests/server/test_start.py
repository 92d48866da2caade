"""What the processes do before a first reply. It is counted here, and timed in scripts/bench."""

import os
import sys
from contextlib import suppress

import psutil
import pytest

from tests.kit import tiny
from tests.kit.fork import WINDOWS
from tests.kit.server import Running, cortexlite, eventually, failure_line, gone, user

# Each process notes its imports, its children, its garbage collections and its templates.
WATCH = """
import gc, os, sys

log = os.open(os.path.join(os.environ["SEEN"], f"{os.getpid()}.seen"), os.O_WRONLY | os.O_CREAT)

def note(what):
    os.write(log, f"{what}\\n".encode())

def watch(event, arguments):
    if event == "import":
        note(arguments[0].partition(".")[0])
    elif event == "subprocess.Popen":
        # On Windows, Python 3.11's `platform` asks the shell for the system's version.
        note("version" if str(arguments[1]).endswith('"ver"') else "spawn")
    elif event == "compile" and arguments[1] == "<template>":
        note("template")

sys.addaudithook(watch)
gc.callbacks.append(lambda phase, _: phase == "start" and note("collection"))
"""
NOT_FOR_A_CHAT = {"filelock", "gguf", "httpx2", "llguidance", "PIL", "rich", "tiktoken"}


def watched(folder):
    (folder / "sitecustomize.py").write_text(WATCH)
    paths = os.pathsep.join([str(folder), *sys.path])
    return {"PYTHONPATH": paths, "SEEN": str(folder)}


def seen(folder):
    """Each process's notes, by its id."""
    return {int(file.stem): file.read_text().splitlines() for file in folder.glob("*.seen")}


def works_in_background(process):
    """Such a thread has a lower priority, and ends with its work."""
    if WINDOWS:  # where it has the same priority
        return process.cpu_percent(0.3) > 0
    with suppress(psutil.NoSuchProcess):
        return any(psutil.Process(t.id).nice() > process.nice() for t in process.threads())
    return True


@pytest.fixture(scope="module")
def first_reply(tmp_path_factory):
    """The notes of the server and of its one worker, up to the end of a first chat."""
    folder = tmp_path_factory.mktemp("start")
    with Running(tiny.random_model(folder / "tiny.gguf"), env=watched(folder)) as running:
        child = running.worker("tiny")
        eventually(lambda: "template" in seen(folder)[child.pid] and not works_in_background(child))
        running.ask("chat/completions", model="tiny", messages=user("Hello"), max_tokens=1)
        notes = seen(folder)
    assert notes.keys() == {running.process.pid, child.pid}
    return notes[running.process.pid], notes[child.pid]


def test_the_worker_is_started_before_the_command_line_is_imported(first_reply):
    server, _ = first_reply
    assert server.count("spawn") == 1
    assert server.index("spawn") < server.index("typer")


def test_neither_process_imports_what_a_plain_chat_does_not_need(first_reply):
    server, worker = map(set, first_reply)
    assert "litestar" in server and "numpy" in worker
    assert not server & {*NOT_FOR_A_CHAT, "jinja2", "llama_cpp", "numpy"}
    assert not worker & {*NOT_FOR_A_CHAT, "asyncio", "litestar", "psutil", "typer"}


def test_imports_are_not_searched_for_garbage(first_reply):
    server, worker = first_reply
    assert 0 < server.count("collection") < 100
    assert 0 < worker.count("collection") < 40


def test_the_first_chat_uses_the_template_that_the_load_compiled(first_reply):
    _, worker = first_reply
    assert worker.count("template") == 1


def test_a_server_with_no_model_to_load_keeps_no_worker():
    with Running() as server:
        assert not server.workers()


def test_a_mistake_in_the_arguments_leaves_no_worker_and_no_warning(tmp_path):
    result = cortexlite("serve", "--memory=lots", env=watched(tmp_path) | {"PYTHONDEVMODE": "1"})
    assert result.stderr.splitlines() == [failure_line(result)]
    assert [gone(pid) for pid in seen(tmp_path)] == [True, True]
