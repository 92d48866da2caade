"""One home has every kind of bad entry and bad file at once. Each costs only itself."""

import json
import os
import shutil

import pytest

from tests.kit import tiny
from tests.kit.checkpoints import checkpoint
from tests.kit.fork import WINDOWS
from tests.kit.images import parts, plain
from tests.kit.server import (
    Running,
    cortexlite,
    error_of,
    eventually,
    failure_line,
    posix_only,
    user,
)

SOURCE = "source = 'good.gguf'\n"
# By name: the entry, and what must be said of it.
BAD_ENTRIES = {
    "no-source": ("system = 'Hi'", "needs a source"),
    "unknown-key": (SOURCE + "contxt = 9", "Did you mean 'context'"),
    "wrong-type": (SOURCE + "context = 'big'", "Expected `int"),
    "out-of-range": (SOURCE + "sampling.top_p = 7", "sampling.top_p"),
    "curly": ("source = “good.gguf”", "straight quotes"),
    "backslash": ('source = "C:\\Users\\m.gguf"', "single quotes"),
    "unclosed": (SOURCE + 'system = """Hi', "not valid TOML"),
    "twice": (SOURCE + "[models.twice]\n" + SOURCE, "twice"),
    "both": (SOURCE + "base = 'good'\nadapter = 'a.gguf'", "both 'source' and 'base'"),
    "half-adapter": ("base = 'good'", "needs both"),
    "adapter-loads": ("base = 'good'\nadapter = 'a.gguf'\nslots = 2", "on the base"),
    "bad-split": (SOURCE + "tensor_split = 'x'", "tensor_split"),
    "taken-alias": (SOURCE + "aliases = ['GOOD']", "already means good"),
    "loop": ("source = 'pool'", "loop -> pool -> loop"),
    "pool": ("source = 'loop'", "pool -> loop -> pool"),
    "child": ("source = 'unknown-key'", "unknown-key has a mistake"),
    "no-template": (SOURCE + "template = 'gone.jinja'", "gone.jinja cannot be read"),
    "bad-template": (SOURCE + "template = '{% if %}'", "not valid Jinja"),
    "no-encoding": (SOURCE + "tiktoken = 'cl100'", "cl100k_base"),
    "nul": ('source = "a\\u0000.gguf"', "NUL"),
    "mistyped-name": ("source = 'godo'", "Did you mean 'good'"),
    "mistyped-path": ("source = 'godo.gguf'", "no file or folder"),
    "long-path": (f"source = '{'a' * 300}.gguf'", "no file or folder"),
    "long-name": (f"source = '{'a' * 300}'", "not a catalog name"),
    "no-user": ("source = '~nobody-at-all/m.gguf'", "no file or folder"),
    "empty-folder": ("source = './empty'", "holds no GGUF"),
    "no-adapter": ("base = 'good'\nadapter = 'gone.gguf'", "gone.gguf is no GGUF file"),
    "long-adapter": (f"base = 'good'\nadapter = '{'a' * 300}.gguf'", "is no GGUF file"),
    "wrong-adapter": ("base = 'good'\nadapter = 'a.gguf'", "for another base"),
    "junk-adapter": ("base = 'good'\nadapter = 'junk.bin.gguf'", "not a GGUF file"),
    "projector": ("source = 'p.gguf'", "is a projector"),
}
# These are served, without the part that is bad.
LACKING = {
    "no-draft": (SOURCE + "draft = 'gone.gguf'", "without its draft"),
    "junk-draft": (SOURCE + "draft = 'junk.bin.gguf'", "without its draft"),
    "unpulled-draft": (SOURCE + "draft = 'acme/small'", "cortexlite pull unpulled-draft"),
    "no-projector": (SOURCE + "projector = 'gone.gguf'", "without images"),
    "junk-projector": (SOURCE + "projector = 'junk.bin.gguf'", "without images"),
}
BAD_FILES = {
    "html": "not a GGUF file",
    "nothing": "not a GGUF file",
    "cut": "cut short",
    "newer": "GGUF version 9",
    "diffusion": "diffusion",
    "lacks-a-part": "other parts are missing",
    "has-a-cut-part": "cut short",
    "qwen": "Qwen2ForCausalLM",
    "cut-checkpoint": "cannot be read",
    "odd-checkpoint": "not as transformers writes them",
}
BAD_LINKS = (
    {} if WINDOWS else {"dangling": "gone", "circular": "circular.gguf"}
)  # few may link there
BAD_FILES |= dict.fromkeys(BAD_LINKS, "which is gone")
SAID = {name: said for name, (_, said) in (BAD_ENTRIES | LACKING).items()} | BAD_FILES
SAID["mmproj-odd-header.gguf"] = "not a GGUF file"
if not WINDOWS:  # whose names are text, not bytes
    SAID["caf?"] = "not UTF-8"
SERVED = {"good", "last", "odd-header", *LACKING}


def fill(folder, whole):
    data = whole.read_bytes()
    files = {"html": b"<html>", "nothing": b"", "cut": data[:-99], "mmproj-odd-header": b"junk"}
    files |= {"newer": b"GGUF\x09" + data[5:]}
    if not WINDOWS:
        files["caf\udce9"] = data
    for name, content in files.items():
        (folder / f"{name}.gguf").write_bytes(content)
    tiny.scripted(folder / "odd-header.gguf", ["Hi"], metadata={"general.file_type": [1, 2]})
    tiny._write(folder / "diffusion.gguf", "llada", {}, {}, (), (), {})
    for name in ("lacks-a-part", "has-a-cut-part"):
        tiny.random_model(folder / f"{name}.gguf", split=8)
    (folder / "lacks-a-part-00002-of-00003.gguf").unlink()
    os.truncate(folder / "has-a-cut-part-00002-of-00003.gguf", 999)
    for name, target in BAD_LINKS.items():
        (folder / f"{name}.gguf").symlink_to(target)
    checkpoint(folder / "qwen", architectures=["Qwen2ForCausalLM"])
    checkpoint(folder / "odd-checkpoint", architectures=7)
    os.truncate(checkpoint(folder / "cut-checkpoint") / "model.safetensors", 999)


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    home, folder = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("folder")
    fill(folder, tiny.scripted(home / "good.gguf", ["Hi"]))
    tiny.adapter(home / "a.gguf")
    tiny.projector(home / "p.gguf")
    (home / "junk.bin.gguf").write_text("junk")
    (home / "empty").mkdir()
    entries = {"good": (SOURCE, ""), **BAD_ENTRIES, **LACKING, "last": ("source = 'good'", "")}
    text = "".join(f"[models.{name}]\n{entry}\n" for name, (entry, _) in entries.items())
    (home / "models.toml").write_text(text, "utf-8")
    return {
        "CORTEXLITE_HOME": str(home),
        "CORTEXLITE_MODELS_DIR": str(folder),
        "HF_HUB_CACHE": str(home / "cache"),
        "HF_HUB_OFFLINE": "1",
    }


@pytest.fixture(scope="module")
def mixed(env):
    with Running(env=env) as server:
        yield server


def unexplained(problems):
    return {name: problems.get(name) for name in SAID if SAID[name] not in problems.get(name, "")}


def test_every_listing_has_the_good_ones(mixed):
    assert {card.id for card in mixed.openai.models.list()} == SERVED
    tags = mixed.http.get("/api/tags").json()["models"]
    assert {tag["name"].removesuffix(":latest") for tag in tags} == SERVED
    assert mixed.chat("last", "?")[0]["text"] == "Hi"
    assert [model["name"] for model in mixed.http.get("/api/ps").json()["models"]] == [
        "good:latest"
    ]
    assert mixed.http.get("/metrics").is_success
    for name in SERVED:
        assert mixed.card(name)["id"] == name
        assert mixed.http.post("/api/show", json={"model": name}).is_success


def test_the_library_route_list_and_doctor_name_each_bad_one_alike(mixed, env):
    state = mixed.http.get("/v1/library").json()
    served = {found["name"]: found["problem"] for found in state["problems"]}
    assert (unexplained(served), served.keys()) == ({}, SAID.keys())
    assert not {offer["id"] for offer in state["catalog"]} & SAID.keys()
    rows = json.loads(cortexlite("list", "--json", env=env).stdout)
    assert {row["name"]: row["problem"] for row in rows if "problem" in row} == served
    assert {row["name"] for row in rows if "capabilities" in row} == SERVED
    found = json.loads(cortexlite("doctor", "--json", env=env).stdout)["problems"]
    assert {own["name"]: f"{own['problem']} {own['remedy']}" for own in found} == served
    assert all(own["remedy"] for own in found)
    printed = cortexlite("list", env=env).stdout
    assert [name for name, problem in served.items() if f"{name}: {problem}" not in printed] == []


def test_a_request_for_a_bad_one_is_a_400_with_its_cause(mixed):
    for name in (*BAD_ENTRIES, *BAD_FILES):
        refusal = mixed.refused("chat/completions", model=name, messages=user("?"))
        assert SAID[name] in refusal.message
        assert SAID[name] in error_of(mixed.http.get(f"/v1/models/{name}")).message
        assert mixed.http.post("/api/show", json={"model": name}).status_code == 400


def test_a_model_answers_without_its_draft_or_its_projector(mixed):
    for name in ("junk-draft", "no-projector"):
        assert mixed.chat(name, "?")[0]["text"] == "Hi"
    image = user(parts(plain("red"), "?"))
    refusal = mixed.refused("chat/completions", model="no-projector", messages=image)
    assert "gone.gguf cannot be read" in refusal.message


def test_the_commands_work_beside_them(mixed, env, llama):
    env = env | mixed.env
    result = cortexlite("run", "no-draft", "?", env=env)
    assert (result.stdout, "without its draft" in result.stderr) == ("Hi\n", True)
    for command in (
        ["ps"],
        ["add", llama],
        ["rm", "llama"],
        ["pull", "good"],
        ["connect", "litellm"],
    ):
        assert cortexlite(*command, env=env).returncode == 0, command
    for command in ("show", "pull", "rm", "serve"):
        refusal = failure_line(cortexlite(command, "unknown-key", "--port=0", env=env))
        assert "Did you mean 'context'" in refusal


def test_a_folder_starts_without_the_files_that_llama_cpp_refuses(llama, tmp_path):
    shutil.copy(llama, tmp_path)
    (tmp_path / "junk.gguf").write_text("junk")
    (alien := tmp_path / "alien.gguf").write_bytes(llama.read_bytes().replace(b"llama", b"vicua"))

    tiny.random_model(tmp_path / "aborts.gguf", words=[b"a"])  # it has the token "a" twice

    def problems():
        return {p["name"]: p["problem"] for p in server.http.get("/v1/library").json()["problems"]}

    with Running(tmp_path) as server:
        assert server.loaded() == {"llama"}
        assert problems().keys() == {"junk", "alien", "aborts"}
        assert "architecture 'vicua'" in cortexlite("doctor", env=server.env).stdout
        shutil.copy(llama, alien)
        assert problems().keys() == {"junk", "aborts"}


@posix_only("Windows deletes no loaded file")
def test_deleting_the_files_that_flags_name_costs_only_those(llama, tmp_path):
    tiny.adapter(adapter := tmp_path / "a.gguf")
    draft = shutil.copy(llama, tmp_path / "small.gguf")
    with Running(llama, f"--adapter=tuned={adapter}", "--draft", draft) as server:
        adapter.unlink()
        assert "a.gguf" in server.refused("completions", model="tuned", prompt="a").message
        draft.unlink()
        assert server.complete("llama", "a")
        assert [card.id for card in server.openai.models.list()] == ["llama"]
        problems = server.http.get("/v1/library").json()["problems"]
        assert [problem["name"] for problem in problems] == ["llama", "tuned"]


def test_following_the_advice_puts_a_served_model_right(hub, tmp_path):
    model = tiny.seeing(tmp_path / "eyes")
    (projector := model.with_name("mmproj-F32.gguf")).rename(away := tmp_path / "away")
    entry = f"[models.m]\nsource = '{model}'\nprojector = '{projector}'\n"
    (catalog := tmp_path / "models.toml").write_text(entry + "device = 'CUDA9'")
    body = {"model": "m", "messages": user(parts(plain("red"), "?")), "max_tokens": 1}
    env = hub.env | {"CORTEXLITE_DEVICE": ""}
    with Running("--catalog", catalog, env=env) as server:
        server.refused("chat/completions", **body)
        assert "CUDA9" in server.http.get("/v1/library").json()["problems"][0]["problem"]
        catalog.write_text(entry + "device = 'none'")
        assert "cannot see" in server.refused("chat/completions", **body).message
        away.rename(projector)
        eventually(lambda: server.post("chat/completions", **body).is_success)
        assert server.http.get("/v1/library").json()["problems"] == []


def test_removing_an_added_model_that_the_catalog_amends_locks_nothing(hub, llama, tmp_path):
    cortexlite("add", llama, "--name=vlm", env=hub.env)
    (tmp_path / "home/models.toml").write_text("[models.vlm]\nsystem = 'Hi'")
    assert "still has [models.vlm]" in cortexlite("rm", "vlm", env=hub.env).stdout
    assert "needs a source" in cortexlite("list", env=hub.env).stdout
    assert "Added vlm" in cortexlite("add", llama, "--name=vlm", env=hub.env).stdout


def test_a_file_that_is_bad_as_a_whole_costs_only_its_own_entries(hub, llama, tmp_path):
    cortexlite("add", llama, env=hub.env)
    (tmp_path / "home/models.toml").write_text("[models.a]\nsource = 'llama'", "utf-16")
    good, bad = json.loads(cortexlite("list", "--json", env=hub.env).stdout)
    assert (good["name"], bad["name"]) == ("llama", "models.toml")
    assert "Save it as UTF-8" in bad["problem"]
    for command in ("show", "serve"):
        assert "Save it as UTF-8" in failure_line(cortexlite(command, "a", "--port=0", env=hub.env))
