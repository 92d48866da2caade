"""A day's use on Windows, with real weights, in a home whose name the ANSI code page cannot spell.

Run it with a Windows Python's pytest. `scripts/platforms wine` does.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import openai
import pytest
from huggingface_hub import hf_hub_download, model_info

from cortexlite.models.inventory.locations import CHECKPOINT_SETTINGS
from cortexlite.worker.kernels.library import INSTRUCTION_SETS
from tests.kit.fork import spawn
from tests.kit.hub import Hub
from tests.kit.server import (
    CHAT,
    EMBEDDER,
    KILLED,
    Running,
    children,
    cortexlite,
    eventually,
    gone,
    user,
)
from tests.kit.terminal import PROMPT, chat

FOLDER = "Zoë's дом 模型"
REPOS = {
    CHAT: "HuggingFaceTB/SmolLM2-135M-Instruct",
    EMBEDDER: "sentence-transformers/all-MiniLM-L6-v2",
}
QUESTION = "What is the capital of France?"
APP = """
import cortexlite, sys
print(cortexlite.Server(sys.argv[1]).start().url, flush=True)
input()
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """Of a home into which both models were pulled, from a loopback hub with their real files."""
    assert sys.platform == "win32"
    wanted = {"config.json", "model.safetensors", *CHECKPOINT_SETTINGS}
    with closing(Hub(tmp_path_factory.mktemp("user") / FOLDER)) as hub:
        for name, repo in REPOS.items():
            files = wanted & {sibling.rfilename for sibling in model_info(repo).siblings}
            hub.repos = {repo: {f: Path(hf_hub_download(repo, f)).read_bytes() for f in files}}
            pulled = cortexlite("pull", name, env=hub.env)
            assert pulled.returncode == 0, pulled.stderr
        assert hub.fetched.count(("model.safetensors", 0)) == 2
    return hub.env | {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def served(env):
    with Running(CHAT, EMBEDDER, "--context=2048", env=env) as server:
        yield server


def answer(client):
    reply = client.chat.completions.create(
        model=CHAT, messages=user(QUESTION), temperature=0, max_tokens=12
    )
    return reply.choices[0].message.content


def test_the_models_lie_in_the_home_whose_name_survives_a_pipe(env):
    assert {row["name"] for row in json.loads(cortexlite("list", "--json", env=env).stdout)} == {
        *REPOS
    }
    assert str(Path(FOLDER, "home", "converted")) in cortexlite("show", CHAT, env=env).stdout


def test_our_kernels_are_in_use(served):
    (loaded,) = [line for line in served.log.splitlines() if f"Loaded {CHAT}" in line]
    assert any(f"and {name} kernels" in loaded for name in INSTRUCTION_SETS), served.log


def test_three_choices_are_streamed(served):
    request = {"model": CHAT, "messages": user("Name a colour."), "n": 3, "seed": 1}
    request |= {"max_tokens": 24, "temperature": 1}
    texts, ended = ["", "", ""], []
    for chunk in served.openai.chat.completions.create(**request, stream=True):
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
            if choice.finish_reason:
                ended.append(choice.index)
    assert (sorted(ended), len(set(texts))) == ([0, 1, 2], 3)
    whole = served.openai.chat.completions.create(**request)
    assert [choice.message.content for choice in whole.choices] == texts


def test_embeddings_tell_near_from_far(served):
    texts = ["A cat sits on the mat.", "A kitten rests on a rug.", "Share prices fell today."]
    data = served.openai.embeddings.create(model=EMBEDDER, input=texts).data
    cat, kitten, shares = np.array([item.embedding for item in data])
    assert (len(cat), cat @ cat) == (384, pytest.approx(1))
    assert cat @ kitten > 0.5 > 0.2 > cat @ shares


def test_a_piped_chat_keeps_every_letter(served, env):
    schema = json.dumps({"const": FOLDER})
    result = cortexlite("run", CHAT, "Say it.", "--format", schema, env=env | served.env)
    assert result.stdout == f'"{FOLDER}"\n'
    result = cortexlite("run", CHAT, "--temperature=0", stdin=QUESTION, env=env | served.env)
    assert "Paris" in result.stdout


def test_in_a_console_ctrl_c_cuts_a_reply_and_spares_the_chats_own_server(env):
    with chat(CHAT, "--temperature=0", "--context=2048", env=env) as terminal:
        terminal.type("Write a very long story.", until=" the ")
        terminal.process.send_signal(signal.SIGINT)
        assert len(terminal.until(PROMPT)) < 1000
        terminal.type("/clear")
        assert "Paris" in terminal.type(QUESTION)
        terminal.type("/set system Zoë, дом")
        assert terminal.type("/show system").splitlines()[1] == "Zoë, дом"
        family = children(terminal.process.pid, recursive=True)
    assert family
    eventually(lambda: all(gone(process.pid) for process in family))


def test_an_unloaded_model_has_no_process_and_loads_again(served, env):
    worker = served.worker(CHAT)
    assert cortexlite("stop", CHAT, env=env | served.env).stdout == f"Unloaded {CHAT}\n"
    assert (gone(worker.pid), served.loaded()) == (True, {EMBEDDER})
    assert "Paris" in answer(served.openai)


def test_a_killed_worker_costs_only_its_own_request(served):
    stream = served.openai.completions.create(
        model=CHAT, prompt="1, 2,", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    other = served.worker(EMBEDDER)
    served.worker(CHAT).kill()
    with pytest.raises(openai.APIError, match=f"ended with {KILLED}"):
        list(stream)
    assert "Paris" in answer(served.openai)
    assert served.worker(EMBEDDER) == other


def test_a_sidecar_leaves_with_its_killed_parent(env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with spawn([sys.executable, "-c", APP, CHAT], env, text=True, **pipes) as app:
        url = app.stdout.readline().strip()
        assert "Paris" in answer(openai.OpenAI(base_url=url, api_key="none"))
        family = children(app.pid, recursive=True)
        app.kill()
    assert len(family) >= 2
    eventually(lambda: all(gone(process.pid) for process in family))


def test_rm_deletes_a_loaded_model_and_its_download(served, env):
    result = cortexlite("rm", EMBEDDER, env=env | served.env)
    assert f"Deleted {EMBEDDER}" in result.stdout, result.stderr
    top = Path(env["CORTEXLITE_HOME"]).parent
    left = [file for file in top.rglob("*") if "MiniLM" in str(file) and file.is_file()]
    assert [file for file in left if os.path.getsize(file) > 1000] == []  # noqa: PTH202
