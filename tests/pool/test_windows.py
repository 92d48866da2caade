"""Conditions that Windows brings, made here."""

import asyncio
import os
import sys

from cortexlite.ipc import limits
from cortexlite.ipc.loading import Build, Probe
from cortexlite.pool import worker as workers
from tests.kit.server import Running, children, eventually, gone

# There, loading a native library waits for any thread that is reading the standard input.
WATCH = """
import os, stat, sys

def watch(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        with open(os.environ["SEEN"], "a") as seen:
            print(stat.S_ISFIFO(os.fstat(0).st_mode), file=seen)

sys.addaudithook(watch)
"""
# Busy for longer than a worker may be silent, but it reads more all the while.
SLOW = """
import runpy, sys, time
held, end = [], time.time() + 4.5
while time.time() < end:
    held.append(bytes(range(256)) * 100)
    time.sleep(0.01)
sys.argv[1:] = ["--worker"]
runpy.run_module("cortexlite", run_name="__main__")
"""
LAUNCHER = "import subprocess, sys; subprocess.call([sys.executable, '-c', sys.argv[1]])"


def test_no_process_has_its_pipe_as_stdin_when_it_loads_numpy(llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    with Running(llama, env={"PYTHONPATH": paths, "SEEN": str(tmp_path / "seen")}) as server:
        server.http.get("/api/tags").raise_for_status()  # which imports it in the server
    assert (tmp_path / "seen").read_text().split() == ["False", "False"]


def test_a_slow_load_behind_a_launcher_is_no_hang_and_ends_with_it(monkeypatch):
    monkeypatch.setattr(workers, "own_command", lambda: [sys.executable, "-c", LAUNCHER, SLOW])
    monkeypatch.setattr(limits, "IDLE_HANG_SECONDS", 2)
    monkeypatch.setattr(limits, "BUSY_HANG_SECONDS", 2)

    async def load():
        worker = await workers.Worker.spawn("slow")
        assert (await worker.ask(Probe("llama"), Build)).features
        family = children(worker.pid, recursive=True)
        assert family
        worker.kill(workers.WorkerCrash("Enough."))
        await worker.exited()
        return family

    family = asyncio.run(load())
    eventually(lambda: all(gone(process.pid) for process in family))
