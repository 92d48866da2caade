import ast
import json
import shlex
import tomllib

import pytest
import yaml

from tests.kit import tiny
from tests.kit.server import Running, cortexlite, failure_line

NAME = 'it\'s "$(odd)"'


def shell(text):
    return dict(word.split("=", 1) for word in shlex.split(text) if word != "export")


def python(text):
    return [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)]


READERS = {"codex": tomllib.loads, "opencode": json.loads, "continue": yaml.safe_load}
READERS |= dict.fromkeys(["claude-code", "open-webui"], shell)
READERS |= dict.fromkeys(["pydantic-ai", "litellm", "llamaindex"], python)
READERS["ai-sdk"] = lambda text: [json.loads(text.split("cortexlite(")[1].split(");")[0]), text]


@pytest.fixture(autouse=True)
def _posix_shell(monkeypatch):
    monkeypatch.setenv("SHELL", "bash")


@pytest.fixture(scope="module")
def running(tiny_folder):
    with Running(f"{NAME}={tiny_folder / 'llama.gguf'}", "--context=777", key="sesame") as server:
        yield server


@pytest.mark.parametrize("program", READERS)
def test_the_settings_parse_and_name_this_server(running, program):
    text = cortexlite("connect", program, "--port", running.address[1], "--api-key=sesame").stdout
    settings = json.dumps(READERS[program](text))
    assert all(json.dumps(part)[1:-1] in settings for part in (NAME, running.url, "sesame"))
    assert "777" in text or program == "open-webui"


def test_an_unknown_model_is_named(running):
    flags = ["--port", running.address[1], "--api-key=sesame", "--model=other"]
    assert "no chat model 'other'" in failure_line(cortexlite("connect", "codex", *flags))


def test_claude_code_is_told_the_context_and_its_user_that_it_is_small(lab, new_path):
    path = tiny.random_model(new_path(), metadata={"llama.context_length": 32768})
    lab.ask("models/start", model=path.stem, ctx_len=32768)
    result = cortexlite("connect", "claude-code", f"--model={path.stem}", env=lab.env)
    assert shell(result.stdout)["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "32768"
    assert "--context 65536" in result.stderr and "--bare" in result.stderr
    assert "too small" in cortexlite("connect", "claude-code", "--model=llama", env=lab.env).stderr
