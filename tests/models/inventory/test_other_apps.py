"""Models that Ollama and LM Studio have on disk."""

import hashlib
import json

import pytest

from tests.kit import tiny
from tests.kit.server import Running, cortexlite, failure_line, user


@pytest.fixture
def env(hub, tmp_path):
    return hub.env | {
        "HOME": str(tmp_path),
        "USERPROFILE": str(tmp_path),
        "CORTEXLITE_OTHER_APPS": "",
    }


def add_to_ollama(home, name, **contents):
    folder, layers = home / ".ollama/models", []
    for kind, data in contents.items():
        digest = hashlib.sha256(data).hexdigest()
        write(folder / f"blobs/sha256-{digest}", data)
        layers.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    write(folder / "manifests" / name, json.dumps({"layers": layers}).encode())


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def test_they_are_listed_under_their_own_names_and_never_removed(env, tmp_path, llama):
    weights = llama.read_bytes()
    for name in (
        "registry.ollama.ai/library/small/1b",
        "registry.ollama.ai/acme/small/latest",
        "hf.co/acme/Big-GGUF/Q8_0",
    ):
        add_to_ollama(tmp_path, name, model=weights)
    add_to_ollama(tmp_path, "registry.ollama.ai/library/far/cloud")
    write(tmp_path / ".ollama/models/manifests/registry.ollama.ai/library/torn/latest", b"{")
    write(
        tmp_path / ".lmstudio/settings.json",
        json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode(),
    )
    for name in (
        "disk/acme/One-GGUF/One-Q8_0",
        "disk/acme/One-GGUF/mmproj-F16",
        ".lmstudio/models/acme/Two/Two-Q4_0",
        ".lmstudio/models/acme/Two/Two-F16",
    ):
        write(tmp_path / f"{name}.gguf", weights)
    listed = {
        m["name"]: m["source"] for m in json.loads(cortexlite("list", "--json", env=env).stdout)
    }
    theirs = dict.fromkeys(["small:1b", "acme/small:latest", "hf.co/acme/Big-GGUF:Q8_0"], "Ollama")
    assert listed == theirs | dict.fromkeys(["one", "two@q4_0", "two@f16"], "LM Studio")
    before = sorted(tmp_path.rglob("*"))
    for name, app in (("small:1b", "Ollama"), ("one", "LM Studio")):
        assert f"belongs to {app}" in failure_line(cortexlite("rm", name, env=env))
    assert sorted(tmp_path.rglob("*")) == before


def test_a_modelfiles_settings_come_along(env, tmp_path):
    weights = tiny.scripted(tmp_path / "m.gguf", "BCDE").read_bytes()
    params = json.dumps({"stop": ["D"], "num_ctx": 512, "top_p": 9}).encode()
    add_to_ollama(
        tmp_path,
        "registry.ollama.ai/library/mine/latest",
        model=weights,
        params=params,
        system=b"RULES",
    )
    with Running("mine", env=env) as server:
        assert server.chat("mine", "a")[0]["text"] == "BC"
        assert "RULES" in server.prompt_of("mine:latest", user("a"))
        assert server.card("mine")["context_length"] == 512


def test_a_file_for_ollamas_own_engine_says_so(env, tmp_path, llama):
    for architecture in ("gptoss", "mllama"):
        path = tiny.random_model(
            tmp_path / "m.gguf", metadata={"general.architecture": architecture}
        )
        add_to_ollama(
            tmp_path, f"registry.ollama.ai/library/{architecture}/latest", model=path.read_bytes()
        )
        result = cortexlite("serve", architecture, "--port=0", env=env)
        assert "only its own engine" in failure_line(result)
