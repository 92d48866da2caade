"""What only Windows demands, of files, text, processes and sockets. Its Python's pytest runs it."""

import asyncio
import ctypes
import json
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from ctypes import wintypes

import psutil
import pytest

from cortexlite import home
from cortexlite.cli.chat import saved_chats
from cortexlite.ipc.errors import InvalidInput
from cortexlite.pool.event_loop import new_event_loop
from cortexlite.worker.llama import stack
from tests.kit import tiny
from tests.kit.console import Console
from tests.kit.fork import COMMAND, spawn
from tests.kit.images import parts, plain
from tests.kit.server import Running, children, cortexlite, eventually, failure_line, gone, user

ODD = "é дом 模型"
# The command, which gets Ctrl-Break's signal once a file is there.
BREAKING = """
import os, signal, threading, time
from cortexlite.__main__ import main

def press():
    while not os.path.exists(os.environ["KEY"]):
        time.sleep(0.05)
    signal.raise_signal(signal.SIGBREAK)

threading.Thread(target=press).start()
main()
"""


@pytest.mark.parametrize("change", ["replace", "delete", "set aside"])
def test_a_change_waits_for_a_reader(tmp_path, change):
    (path := tmp_path / "record").write_text("old")
    (draft := tmp_path / "draft").write_text("new")
    threading.Timer(0.1, path.open().close).start()
    if change == "replace":
        home.commit(draft, path)
        assert path.read_text() == "new"
    else:
        (home.delete_file if change == "delete" else home.set_aside)(path)
        assert not path.exists()


def test_rm_says_that_a_file_is_in_use_and_loses_nothing(hub, llama):
    hub.repos["acme/m"] = {"m.gguf": llama.read_bytes()}
    (file,) = json.loads(cortexlite("pull", "acme/m", "--json", env=hub.env).stdout)["files"]
    with open(file, "rb"):  # noqa: PTH123
        line = failure_line(cortexlite("rm", "acme/m", env=hub.env))
    assert "stop that and try again" in line
    assert "Deleted acme/m" in cortexlite("rm", "acme/m", env=hub.env).stdout


@pytest.mark.parametrize("name", ["con", "NUL", "aux.old", "com1", "a:b", "why?"])
def test_a_chat_is_not_saved_to_a_device(name):
    with pytest.raises(InvalidInput, match="Windows allows no file named"):
        saved_chats.save(name, saved_chats.SavedChat(1))
    assert saved_chats.load(name) is None
    assert saved_chats.save("console", saved_chats.SavedChat(1)).is_file()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("Q:/m.gguf", "outside itself"),
        ("\\m.gguf", "outside itself"),
        ("model:7b.gguf", "Windows allows no file"),
        ("aux/m.gguf", "Windows allows no file"),
    ],
)
def test_a_file_that_windows_cannot_name_is_not_fetched(hub, name, said):
    hub.repos["acme/m"] = {name: b"GGUF"}
    assert said in failure_line(cortexlite("pull", "acme/m", env=hub.env))
    assert hub.fetched == []


def test_a_path_past_max_path_is_refused_before_its_download_or_else_works(hub, llama):
    hub.repos["acme/m"] = {f"{'a' * 200}.gguf": llama.read_bytes()}
    result = cortexlite("pull", "acme/m", env=hub.env)
    if home._allows_long_paths():
        assert "Deleted" in cortexlite("rm", "acme/m", env=hub.env).stdout, result.stderr
    else:
        assert "Set HF_HUB_CACHE to a shorter folder" in failure_line(result)
        assert hub.fetched == []


def test_each_kind_of_file_loads_from_an_odd_folder_and_the_log_spells_it(tmp_path):
    (folder := tmp_path / ODD).mkdir()
    seeing = tiny.seeing(folder / "eyes")
    tiny.random_model(folder / "split.gguf", split=8)
    tiny.adapter(folder / "lora.gguf")
    models = [f"eyes={seeing}", next(folder.glob("split-00001*"))]
    flags = [f"--adapter=tuned={folder / 'lora.gguf'},base=split", "--cache-dir", folder / "kv"]
    with Running(*models, *flags, "--context=512", "--cache-memory=0") as server:
        assert server.chat("eyes", user(parts(plain("red"), "?")), max_tokens=1)
        assert server.complete("tuned", "a", max_tokens=1)
        shutil.rmtree(folder / "kv")
        (folder / "kv").touch()
        for letter in "abc":
            server.ask("completions", model="split", prompt=letter * 400, max_tokens=1)
        eventually(lambda: f"not saved in {folder / 'kv'}" in server.log)  # as the worker said it


def test_arguments_arrive_as_typed_but_for_a_leading_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = {"USERPROFILE": str(tmp_path), "CORTEXLITE_HOME": str(tmp_path / "home")}
    tiny.scripted(tmp_path / "m.gguf", ["Hi"])
    (tmp_path / "models.toml").write_text("")
    for name in ("*.gguf", "$$ %USERPROFILE%", ODD):
        result = cortexlite("add", "m.gguf", "--name", name, "--json", env=env)
        assert json.loads(result.stdout)["name"] == name
    assert cortexlite("list", "--catalog", "~\\models.toml", env=env).returncode == 0
    assert ODD in failure_line(cortexlite("show", f"{ODD}.gguf", env=env))


def test_connect_speaks_powershell(lab, monkeypatch):
    monkeypatch.delenv("SHELL", raising=False)
    printed = cortexlite("connect", "open-webui", "--api-key=it's ’$a", env=lab.env).stdout
    assert "$env:OPENAI_API_KEY = 'it''s ’’$a'\n" in printed


def stack_bytes():
    low, high = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.windll.kernel32.GetCurrentThreadStackLimits(ctypes.byref(low), ctypes.byref(high))
    return high.value - low.value


def test_only_a_long_text_gets_a_large_stack_and_only_while_it_is_tokenized():
    usual = stack_bytes()
    assert stack.STACK_BYTES <= 16 * 2**20
    assert stack.with_stack_for(8192, stack_bytes) == usual
    assert 20 * 2**20 < stack.with_stack_for(20_000, stack_bytes) < 40 * 2**20
    assert 230 * 2**20 < stack.with_stack_for(10**7, stack_bytes) < 250 * 2**20
    assert threading.stack_size() == 0


def test_a_windowless_app_opens_no_window_and_shares_no_console(llama):
    app = "import cortexlite, sys; s = cortexlite.Server(sys.argv[1]).start(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-uc", app, llama]
    with subprocess.Popen(command, creationflags=subprocess.DETACHED_PROCESS, **pipes) as process:
        process.stdout.readline()
        family = children(process.pid, recursive=True)
        for role in ("--sidecar", "--worker"):
            own = {member.pid for member in family if role in member.cmdline()}
            with Console(min(own)) as console:
                assert console.call("has_window") is False
                assert set(console.call("others")) == own
        process.communicate(b"\n")


def test_a_crash_is_named_by_its_code(llama):
    with Running(llama) as server:
        body = {"model": "llama", "prompt": "a", "n": 64, "max_tokens": 4000, "ignore_eos": True}
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            kernel32, may_terminate = ctypes.windll.kernel32, 1
            handle = kernel32.OpenProcess(may_terminate, False, server.worker("llama").pid)
            kernel32.TerminateProcess(handle, wintypes.UINT(0xC000001D))
            kernel32.CloseHandle(handle)
            assert b"ended with status 0xC000001D" in reply.read()


def test_killing_the_launcher_that_an_app_started_ends_the_server_and_its_workers(llama):
    command = [*COMMAND, "serve", "--sidecar", "--port=0", llama]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as started:
        started.stdout.readline()
        family = children(started.pid, recursive=True)
        started.kill()
        eventually(lambda: family and all(gone(process.pid) for process in family))


def test_ctrl_c_reaches_an_app_whose_server_is_still_starting(hub, llama):
    hub.repos["acme/m"], hub.stall_at = {"m.gguf": llama.read_bytes()}, 1000
    app = "import cortexlite; cortexlite.Server('acme/m').start()"
    with spawn([sys.executable, "-c", app], hub.env, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: hub.fetched, 120)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()  # or a failure would wait for the stalled download


def test_ctrl_break_stops_a_server_in_good_order(tmp_path):
    command = [sys.executable, "-c", BREAKING]
    with Running(command=command, env={"KEY": str(key := tmp_path / "pressed")}) as server:
        key.touch()
        assert server.process.wait(30) == 0
        assert "Stopping." in server.log


def test_a_reset_before_the_accept_does_not_close_the_port(monkeypatch, caplog):
    accept, failures = asyncio.IocpProactor.accept, [ctypes.WinError(64)]

    def accept_after_a_reset(proactor, listener):
        if not failures:
            return accept(proactor, listener)
        (failed := asyncio.get_running_loop().create_future()).set_exception(failures.pop())
        return failed

    async def greeting():
        async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write_eof()
            return await asyncio.wait_for(reader.read(), 20)

    monkeypatch.setattr(asyncio.IocpProactor, "accept", accept_after_a_reset)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        assert (runner.run(greeting()), failures, caplog.text) == (b"", [], "")


def test_more_connections_than_select_takes_are_served_and_their_resets_log_nothing():
    with Running() as server:
        connections = [socket.create_connection(server.address, 60) for _ in range(600)]
        assert server.http.get("/health").is_success
        (process := psutil.Process(server.process.pid)).suspend()
        connections += [socket.create_connection(server.address, 60) for _ in range(5)]
        for connection in connections:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
            connection.close()
        process.resume()
        assert server.http.get("/health", headers={"connection": "close"}).is_success
        assert server.http.get("/health").is_success
        assert "Traceback" not in server.log
