import json
import os

import pytest

from cortexlite.models.catalog import CatalogEntry
from tests.kit import tiny
from tests.kit.server import CHAT, EMBEDDER, Running, cortexlite, failure_line


def as_json(*arguments, **options):
    return json.loads(cortexlite(*arguments, "--json", **options).stdout)


def test_help_imports_nothing_heavy():
    result = cortexlite("-h", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint(
        {"numpy", "litestar", "huggingface_hub", "llama_cpp", "rich", "asyncio"}
    )


def test_list_and_show_describe_what_is_installed(starters):
    assert {CHAT, EMBEDDER} <= {model["name"] for model in as_json("list")}
    assert "gpt-oss-20b" in cortexlite("list", "--all").stdout
    facts = as_json("show", CHAT.upper())
    assert (facts["name"], facts["quantisation"], facts["trained_context"]) == (CHAT, "Q8_0", 8192)
    assert "llama" in cortexlite("show", CHAT).stdout


def test_show_has_every_setting_of_an_entry_whether_or_not_it_is_pulled(hub, llama, tmp_path):
    settings = {"system": "A\nB", "stop": "x", "max_tokens": 9, "aliases": ["other"]}
    settings |= {"truncate": False, "template": "{{ 1 }}", "tiktoken": "gpt2"}
    loading = {"context": 64, "gpu_layers": 0, "device": "none", "tensor_split": "1", "slots": 2}
    loading |= {
        "cpu_experts": 0,
        "kv_cache": "f16",
        "idle_timeout": 9,
        "projector": "",
        "draft": "",
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in (settings | loading).items()]
    lines += ["sampling.top_k = 3", "chat_template_kwargs.x = 1"]
    settings |= {"sampling": {"top_k": 3}, "chat_template_kwargs": {"x": 1}}
    others = {"source", "description", "download_gb", "base", "adapter", "scale"}
    others |= {"good_for", "created"}
    assert {*settings, *loading, *others} == set(CatalogEntry.__struct_fields__)
    for source in ("acme/absent", llama):
        text = "\n".join([f"[models.m]\nsource = '{source}'", *lines])
        (catalog := tmp_path / "models.toml").write_text(text)
        facts = as_json("show", "m", "--catalog", catalog, env=hub.env)
        assert facts["load_settings"] == loading
        assert facts["aliases"][0] == "other"
        assert {key: facts[key] for key in settings} == settings | {"aliases": facts["aliases"]}
    assert '"A\\nB"' in cortexlite("show", "m", "--catalog", catalog, env=hub.env).stdout


def test_serve_with_no_model_offers_all_that_is_installed(starters):
    with Running() as server:
        assert server.card(CHAT)["capabilities"] == ["completion", "chat", "tools"]
        assert server.card(EMBEDDER)["context_length"] == 512


def test_ps_and_stop_talk_to_a_running_server(llama):
    with Running(f"org/mine={llama}", key="k") as server:
        env = {"CORTEXLITE_PORT": str(server.address[1]), "CORTEXLITE_API_KEY": "k"}
        assert [card["id"] for card in as_json("ps", env=env)] == ["org/mine"]
        assert "CPU" in cortexlite("ps", env=env).stdout
        assert "API key" in failure_line(cortexlite("ps", "--api-key=wrong", env=env))
        assert cortexlite("stop", "org/mine", env=env).stdout == "Unloaded org/mine\n"
        assert as_json("ps", env=env) == []
        assert as_json("stop", "org/mine", env=env)["was_loaded"] is False
    assert "No cortexlite server" in failure_line(cortexlite("ps", env=env))


def test_doctor_reports_the_build_and_the_paths():
    facts = as_json("doctor")
    assert (facts["home"], "CPU" in facts["build"]) == (os.environ["CORTEXLITE_HOME"], True)


def test_the_shell_completes_model_names():
    env = {
        "_CORTEXLITE_COMPLETE": "complete_bash",
        "COMP_WORDS": "cortexlite pull smol",
        "COMP_CWORD": "2",
    }
    assert cortexlite(env=env).stdout.split() == ["smollm2-135m", "smollm2-360m", "smolvlm-256m"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["pull", "smolm2-360m"], "Did you mean 'smollm2-360m'"),
        (["show", "all-minlm"], "Did you mean 'all-minilm'"),
        (["show", "gpt-os-20b"], "Did you mean 'gpt-oss-20b'"),
        (["serve", "--port=0", "missing.gguf"], "no file or folder"),
        (["serve", "--port=0", "--memory=12"], "with its unit"),
        (["serve", "--port=0", "--gpu-layers=all"], "'auto' or a number"),
        (["list", "--catalog=missing.toml"], "cannot be read"),
        (["run", EMBEDDER, "Hi"], "not chat"),
        (["run", CHAT], "no prompt"),
        (["run", CHAT, "Hi", "--format=yaml"], "not 'json'"),
        (["serve", "-m", "a.gguf"], "no flag before it"),
        (["run", CHAT, "--ctx-size=99"], "Use --context"),
    ],
)
def test_an_expected_failure_is_one_line(starters, arguments, said):
    assert said in failure_line(cortexlite(*arguments))


def test_run_answers_an_argument_with_piped_text(starters):
    result = cortexlite(
        "run",
        CHAT,
        "--temperature=0",
        "--max-tokens=20",
        "What is my dog called?",
        stdin="My dog is Biscuit.",
    )
    assert "Biscuit" in result.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_piped_text_is_read_as_it_was_saved_or_else_remarked_on(lab, new_path, encoding):
    template = "{{ raise_exception(messages[0].content) }}"
    model = tiny.scripted(new_path(), ["a"], metadata={"tokenizer.chat_template": template})
    result = cortexlite("run", model, stdin="café".encode(encoding), env=lab.env)
    is_whole = encoding != "cp1252"
    assert ("café" if is_whole else "caf\ufffd") in failure_line(result)
    assert ("is not UTF-8" not in result.stderr) is is_whole


def test_a_model_cannot_drive_the_terminal(tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", ["\x1b[2J", "a\u2028b"])
    assert cortexlite("run", model, "?").stdout == "\ufffd[2Ja\u2028b\n"
    assert cortexlite("run", model, "?", env={"PYTHONIOENCODING": "ascii"}).stdout == "?[2Ja?b\n"
