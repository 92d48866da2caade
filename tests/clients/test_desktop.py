import io
import os
import subprocess
import sys

import httpx2
import pytest

import cortexlite
from tests.kit.examples import run_example
from tests.kit.fork import WINDOWS, spawn
from tests.kit.server import children, eventually, gone


def test_the_python_example_answers_and_leaves_no_process(starters):
    before = set(children(os.getpid(), recursive=True))
    reply = run_example("docs/guides/desktop-app.md")["reply"]
    assert "Paris" in reply.choices[0].message.content
    assert set(children(os.getpid(), recursive=True)) <= before


def test_the_key_the_options_and_the_log_reach_the_server(llama):
    log = io.StringIO()
    with cortexlite.Server(llama, api_key="k", options=["--context=99"], log=log) as server:
        assert httpx2.get(f"{server.url}/models").status_code == 401
    assert "context of 99" in log.getvalue()


def test_a_failed_start_raises_the_servers_reason():
    with pytest.raises(cortexlite.ServerError, match="Did you mean 'smollm2-135m'"):
        cortexlite.Server("smolm2-135m").start()


def test_a_killed_app_takes_the_server_and_its_workers_along(llama):
    code = "import cortexlite, sys; s = cortexlite.Server(sys.argv[1]).start(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with spawn([sys.executable, "-uc", code, llama], **pipes) as app:
        app.stdout.readline()
        family = children(app.pid, recursive=True)
        app.kill()
    has_launchers = WINDOWS and sys.prefix != sys.base_prefix
    assert len(family) == (4 if has_launchers else 2)
    eventually(lambda: all(gone(process.pid) for process in family))
