import re
import shlex
import socket
import subprocess
import sys

from tests.kit import fork, tiny
from tests.kit.server import ROOT, Running

LONG = {"llama.context_length": 32768}


def test_the_benchmark_races_two_servers_and_prints_ratios(tmp_path):
    with Running(tiny.random_model(tmp_path / "long.gguf", metadata=LONG), "--threads=1") as fast:
        racers = [f"{name}={fast.url}" for name in "ab"]
        command = [sys.executable, ROOT / "scripts/benchmark", "race", *racers, "--model=long"]
        only = "stream,choices,prompt_list,shared_prefix,rewrite,structured,cold_start"
        table = subprocess.check_output(
            [*command, "--rounds=1", f"--only={only}", f"--chart={tmp_path}/c.svg"], text=True
        )
    assert [row.endswith("× |") for row in table.splitlines()[2:]] == [True] * 7
    assert (tmp_path / "c.svg").read_text("utf-8").count("×") == 7


def test_the_benchmark_starts_each_command_and_prints_its_time_and_memory(tmp_path):
    model = tiny.random_model(tmp_path / "long.gguf", metadata=LONG)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    serve = shlex.join([*fork.COMMAND, "serve", str(model), f"--port={port}"])
    commands = [serve, f"{serve} --no-store"]
    arguments = ["start", f"http://127.0.0.1:{port}", *commands, "--model=long", "--rounds=1"]
    table = subprocess.check_output([sys.executable, ROOT / "scripts/benchmark", *arguments])
    rows = re.findall(r"\| `(.+)` \| [\d.]+ s ±0% \| (\d+) MB ±0% \|", table.decode())
    assert [command for command, _ in rows] == commands
    assert all(int(megabytes) > 80 for _, megabytes in rows)  # more than either process alone
