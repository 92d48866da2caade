"""The real Claude Code, set up as `connect` prints. `scripts/platforms claude-code` runs this."""

import json
import os
import subprocess

import pytest

from tests.kit import tiny
from tests.kit.server import Running, cortexlite

SECRET = "The heron lands at dawn."
# A scripted model's reply depends only on its prompt's last token. So this template ends in a cue
# for the next step: 1 once the deferred tool is offered, 2 once that has answered, and 3 once a
# tool's result has the secret. It shortens long texts, since the model has a token for each byte.
TEMPLATE = (
    "{# <tool_call> <args-json> <think> #}"
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description[:40] }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content[:2000] }}{{ m.reasoning_content }}"
    "{{ m.tool_calls }}<|eot_id|>{% endfor %}<|turn|>"
    "{% set results = messages | selectattr('role', 'eq', 'tool') | list %}"
    f"{{% if '{SECRET}' in results | map(attribute='content') | join %}}3"
    "{% elif 'CronList' in results | map(attribute='name') %}2"
    "{% elif 'CronList' in (tools or []) | map(attribute='function.name') %}1{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def agent(tmp_path):
    """A model that thinks, loads a deferred tool, calls it, reads a file, and says that it has."""
    (note := tmp_path / "note.txt").write_text(SECRET)
    script = ["<think>\nHm.\n</think>\n\n", call("ToolSearch", query="select:CronList")]
    script += ["<|eot_id|>", "1", call("CronList"), "<|end|>", "2"]
    script += [call("Read", file_path=str(note)), "<|im_end|>", "3", "I have read it."]
    metadata = {"tokenizer.chat_template": TEMPLATE, "llama.context_length": 65536}
    return tiny.scripted(tmp_path / "agent.gguf", script, ["<|end|>", "<|im_end|>"], metadata)


def claude(server, home, prompt, then=""):
    """The events of one run. It is given only our server, and a home of its own.

    `then` is a line for the shell, after those that `connect` prints.
    """
    settings = cortexlite("connect", "claude-code", "--api-key=sesame", env=server.env).stdout
    env = {"PATH": os.environ["PATH"], "HOME": str(home)}
    env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    command = [os.environ["CLAUDE_PROGRAM"], "--print", "--verbose", "--output-format=stream-json"]
    result = subprocess.run(
        ["bash", "-c", f'{settings}\n{then}\nexec "$@"', "bash", *command, "--max-turns=6"],
        input=prompt,
        env=env,
        cwd=home,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.stdout, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_it_loads_a_deferred_tool_and_completes_its_rounds(agent, tmp_path):
    with Running(agent, "--context=65536", key="sesame") as server:
        *events, end = claude(server, tmp_path, "What does the note say?")
        # It would try again without its newer fields, so a refusal need not show in its result.
        assert server.metric("requests_total", "agent") == 4, server.log
    blocks = [b for e in events if e["type"] == "assistant" for b in e["message"]["content"]]
    called = [block["name"] for block in blocks if block["type"] == "tool_use"]
    assert (called, end["result"]) == (["ToolSearch", "CronList", "Read"], "I have read it.")
    assert end["modelUsage"]["agent"]["contextWindow"] == 65536
    assert end["usage"]["cache_read_input_tokens"] > end["usage"]["input_tokens"] / 2


def test_it_reads_the_numbers_of_a_prompt_that_is_too_long(agent, tmp_path):
    with Running(agent, "--context=2048", key="sesame") as server:
        # If it knew the context, it would refuse the prompt by itself.
        end = claude(server, tmp_path, "Hello", "unset CLAUDE_CODE_MAX_CONTEXT_TOKENS")[-1]
        assert server.metric("requests_total", "agent")
    assert end["result"].startswith("Prompt is too long") and "limit 2048" in end["result"], end[
        "result"
    ]
