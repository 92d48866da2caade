"""The converted starters are compared with transformers in tests/server. These are the refusals."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.gguf.header import read_header
from cortexlite.models.install.pull import convert
from cortexlite.models.reference import HubReference
from tests.kit.fork import COMMAND, WINDOWS
from tests.kit.server import Running, cortexlite, disk_fills_at, failure_line

LLAMA, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def checkpoint(starters, tmp_path):
    def copy(repo, file="config.json", **changes):
        source, folder = Path(hf_hub_download(repo, "config.json")).parent, tmp_path / "mine"
        for path in [*source.rglob("*.json"), source / "model.safetensors"]:
            (link := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            if WINDOWS:  # where few accounts may make links
                shutil.copy(path, link)
            else:
                link.symlink_to(path)
        changed = json.loads((source / file).read_bytes()) | changes
        (folder / file).unlink()
        (folder / file).write_text(json.dumps(changed))
        return folder

    return copy


@pytest.mark.parametrize(
    ("repo", "changes", "said"),
    [
        (LLAMA, {"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        (LLAMA, {"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        (LLAMA, {"hidden_act": "relu"}, "relu"),
        (LLAMA, {"file": "tokenizer.json", "pre_tokenizer": {"type": "Metaspace"}}, "tokenizer"),
        (LLAMA, {"file": "tokenizer.json", "normalizer": {"type": "NFKC"}}, "tokenizer"),
        (BERT, {"position_embedding_type": "relative_key"}, "relative_key"),
        (BERT, {"file": "1_Pooling/config.json", "pooling_mode_max_tokens": True}, "pooling"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_with_a_pointer(
    checkpoint, tmp_path, repo, changes, said
):
    with pytest.raises(InvalidInput, match=f"{said}.*GGUF"):
        convert(checkpoint(repo, **changes), HubReference("mine"), tmp_path / "out", print)
    assert list(tmp_path.glob("out/*.gguf")) == []


def test_a_conversion_that_is_cut_off_leaves_nothing_in_view(checkpoint, tmp_path):
    folder, env = checkpoint(BERT), {"CORTEXLITE_HOME": str(tmp_path / "home")}
    result = cortexlite("serve", folder, "--port=0", env=env, **disk_fills_at(2**22))
    assert "disk is full" in failure_line(result)
    assert list(tmp_path.rglob("*.gguf")) == []
    os.mkfifo(
        draft := next(tmp_path.rglob("origin.json")).with_name("F16.part")
    )  # holds it mid-write
    command = [*COMMAND, "serve", folder, "--port=0"]
    with subprocess.Popen(command, env=os.environ | env) as process, draft.open("rb") as written:
        assert written.read(4) == b"GGUF"
        process.kill()
    draft.unlink()
    draft.write_bytes(b"GGUF, and no more")
    assert list(tmp_path.rglob("*.gguf")) == []
    with Running(folder, env=env) as server:
        assert len(server.ask("embeddings", model="mine", input="a")["data"][0]["embedding"]) == 384
    assert read_header(next(tmp_path.rglob("*.gguf"))).metadata["cortexlite.format"] == 1
