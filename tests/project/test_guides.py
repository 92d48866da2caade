"""Follows each guide from top to bottom, in a clean home, as its reader would.

An `sh`, `python` or `js` block is run. An `output` block must be in what the block before it
printed, where `…` stands for anything and a size for any size. The large models are SmolLM2.
"""

import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from cortexlite.home import home
from cortexlite.models.library import Library
from tests.kit import shapes
from tests.kit.cards import Cards
from tests.kit.hub import Sized
from tests.kit.server import CHAT, ROOT, eventually, posix_only

pytestmark = posix_only("the guides' commands are for a POSIX shell")
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SERVES = re.compile(r"^(?=cortexlite serve |\S*scripts/run$)", re.MULTILINE)


def missing_lines(expected, printed):
    """The lines of `expected` that were not printed, in their order."""
    lines, missing = [" ".join(line.split()) for line in printed.splitlines()], []
    for line in expected.splitlines():
        pattern = re.escape(" ".join(line.split())).replace("…", ".*")
        pattern = re.sub(r"(?<![\w.-])\d+(\\\.\d+)?(?=\\ [MG]B)", r"[\\d.]+", pattern)
        found = next((n for n, one in enumerate(lines) if re.fullmatch(pattern, one)), None)
        if found is None:
            missing.append(line)
        else:
            del lines[: found + 1]
    return missing


class Reader:
    def __init__(self, port, stack):
        self._port, self._stack = port, stack
        self._variables = {"__name__": "guide"}

    def localised(self, text):
        text = text.replace("3928", str(self._port)).replace("scripts/run", f"{ROOT}/scripts/run")
        return text.replace(".venv/bin", str(Path(sys.executable).parent))

    def sh(self, code):
        before, *serving = SERVES.split(code.replace(" ~/", " ./"))
        keep_variables = f"\n{sys.executable} -c 'import os; print(dict(os.environ))' > variables"
        printed = self._run("bash", "-e", "-c", before + keep_variables)
        os.environ.update(eval(Path("variables").read_text()))
        return printed + "".join(map(self._serve, serving))

    def python(self, code):
        with redirect_stdout(StringIO()) as printed:
            exec(code, self._variables)
        return printed.getvalue()

    def js(self, code):
        Path("main.mjs").write_text(code)
        return self._run("node", "main.mjs")

    def _run(self, *command):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        done = subprocess.run(command, **streams, stderr=subprocess.STDOUT, text=True, timeout=300)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def _serve(self, command):
        log = Path("server.log")
        with log.open("w") as output:
            server = subprocess.Popen(["bash", "-c", f"exec {command}"], stderr=output)
        self._stack.enter_context(server)
        self._stack.callback(server.send_signal, signal.SIGKILL)
        eventually(lambda: "Serving" in log.read_text() or server.poll() is not None, 300)
        assert server.poll() is None, log.read_text()
        return log.read_text()


def with_long_context(weights):
    key = b"llama.context_length" + struct.pack("<I", 4)
    return weights.replace(key + struct.pack("<I", 8192), key + struct.pack("<I", 2**18), 1)


@pytest.fixture
def reader(request, starters, hub, tmp_path, monkeypatch):
    small = Library().locate(CHAT).files[0]
    converted = shutil.copytree(
        home() / "converted", tmp_path / "home/converted", copy_function=os.link
    )
    shutil.copytree(
        small.parent, converted / "HuggingFaceTB/SmolLM2-360M-Instruct", copy_function=os.link
    )
    shutil.copy(home() / "races.json", converted.parent)
    weights = {"model-Q4_K_M.gguf": with_long_context(small.read_bytes())}
    hub.repos["unsloth/Qwen3.5-4B-GGUF"] = weights | {"model-Q8_0.gguf": Sized(4.5)}
    hub.repos["unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF"] = weights
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = hub.env | {"CORTEXLITE_PORT": str(port)}
    if request.node.callspec.id == "gpu":
        (folder := converted / "unsloth/Qwen3.5-4B-GGUF").mkdir(parents=True)
        shapes.write(folder / "Q4_K_M.gguf", "qwen3.5-4b")
        env |= Cards(tmp_path / "cards", 4096, instant=True).env
    monkeypatch.chdir(tmp_path)
    before = os.environ.copy()
    with ExitStack() as stack:
        stack.callback(lambda: os.environ.clear() or os.environ.update(before))
        os.environ.update(env)
        yield Reader(port, stack)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_and_prints_what_it_says(reader, guide):
    blocks = BLOCK.findall(reader.localised(guide.read_text("utf-8")))
    assert "output" in dict(blocks)
    printed = ""
    for language, text in blocks:
        if language == "output":
            assert missing_lines(text, printed) == [], printed
        elif language != "text":  # which is a sample that differs each time
            printed = getattr(reader, language)(text)


def test_output_is_held_to_its_words_and_their_order():
    printed = "NAME   SIZE\ngemma3   12.5 GB   CPU\n"
    assert missing_lines("NAME SIZE\ngemma3  3 GB  …", printed) == []
    assert missing_lines("gemma4 …\ngemma3 …\nNAME …", printed) == ["gemma4 …", "NAME …"]
