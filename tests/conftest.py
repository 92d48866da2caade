import ctypes
import os
import shutil
import signal
import socket
import sys
from itertools import count
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from cortexlite.home import home
from tests.kit import tiny, won_races
from tests.kit.hub import Hub
from tests.kit.llama_source import fetched
from tests.kit.server import CHAT, EMBEDDER, RERANKER, Running, cortexlite

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "win32":  # where the same is a flag of the process
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test sees the developer's own settings or stored state, and no client reports home."""
    for name in [
        name
        for name in os.environ
        if name.startswith(("CORTEXLITE_", "OPENAI_", "ANTHROPIC_", "OLLAMA_"))
    ]:
        del os.environ[name]
    os.environ["CORTEXLITE_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["CORTEXLITE_OTHER_APPS"] = "off"
    os.environ["CORTEXLITE_DEVICE"] = "none"  # only tests/offload uses a GPU, if there is one
    os.environ["CORTEXLITE_THREADS"] = "1"  # tests run side by side, and llama.cpp's threads spin
    # Commands look for a running server. This port is ours, and nothing listens on it.
    (unused := socket.socket()).bind(("127.0.0.1", 0))
    os.environ["CORTEXLITE_PORT"] = str(unused.getsockname()[1])
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ |= {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    with unused:
        yield


@pytest.fixture(scope="session")
def starters(tmp_path_factory, worker_id):
    """Downloads are kept in the Hugging Face cache. Each run converts them afresh, once."""
    own = tmp_path_factory.getbasetemp()
    shared = (own if worker_id == "master" else own.parent) / "starters"
    with FileLock(f"{shared}.lock"):
        for name in (CHAT, EMBEDDER, RERANKER):
            result = cortexlite("pull", name, env={"CORTEXLITE_HOME": str(shared)})
            assert result.returncode == 0, result.stderr
    shutil.copytree(shared / "converted", home() / "converted", dirs_exist_ok=True)
    won_races.remember()


@pytest.fixture(scope="session")
def server(starters):
    """Real weights."""
    with Running(CHAT, EMBEDDER, RERANKER, "--context=2048") as running:
        yield running


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    for architecture in tiny.ARCHITECTURES:
        tiny.random_model(folder / f"{architecture}.gguf", architecture)
    return folder


@pytest.fixture(scope="session")
def lab(tiny_folder):
    """A server of tiny models: one for each architecture, and those that tests add."""
    with Running("--models-dir", tiny_folder, "--threads=1", "--idle-timeout=15") as running:
        yield running


@pytest.fixture(scope="session")
def new_path(tiny_folder):
    """A path where `lab` finds a model. Its stem is the model's name."""
    numbers = count()
    return lambda: tiny_folder / f"model-{next(numbers)}.gguf"


@pytest.fixture(scope="session")
def says(new_path):
    """Make a model that always says these pieces, and return its name."""
    return lambda *script, **options: tiny.scripted(new_path(), script, **options).stem


@pytest.fixture(scope="session")
def caller(says):
    """A model that thinks, says a word, and asks for the weather in two cities."""
    call = '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
    script = ["<think>\nHm.\n</think>\n\n", "Wait.", "\n" + call.format("Oslo")]
    return says(*script, "\n" + call.format("Rome"), metadata=tiny.HERMES)


@pytest.fixture
def llama(tiny_folder):
    """The path of a random model, for tests that start a server of their own."""
    return tiny_folder / "llama.gguf"


@pytest.fixture
def hub(tmp_path):
    """An empty hub. Its `env` points a process at it, with an empty cache and home."""
    running = Hub(tmp_path)
    yield running
    running.close()


@pytest.fixture(scope="session")
def llama_source():
    return fetched()


@pytest.fixture(scope="session")
def samples(llama_source):
    """Real chat templates and vocabularies."""
    return llama_source / "models"
