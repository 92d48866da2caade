"""Flags whose effect no test of a feature shows."""

import json
from dataclasses import fields
from random import Random

import pytest

from cortexlite.cli.load_flags import LoadFlags
from tests.kit.server import Running, cortexlite, failure_line


def cached_tokens(server, seed):
    prompt = Random(seed).choices(range(256), k=400)
    usage = server.ask("completions", model="llama", prompt=prompt, max_tokens=1)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("flags", "cells", "reused"),
    [
        (["--cache-memory=0"], 768, 0),
        (["--cache-memory=10MB"], 768, 399),
        (["--cache-memory=0", "--kv-cells=1024"], 1024, 399),
    ],
)
def test_two_prompts_stay_cached_given_the_cells_or_the_memory(llama, flags, cells, reused):
    with Running(llama, "--context=512", *flags) as server:
        assert [cached_tokens(server, seed) for seed in (1, 2, 1)] == [0, 0, reused]
        assert server.metric("kv_cells", "llama") == cells
        assert "holds 512" in server.refused("completions", model="llama", prompt=[1] * 512).message


def test_the_cache_folder_keeps_the_newest_prompts_that_fit(llama, tmp_path):
    flags = ["--context=512", "--cache-memory=0", "--cache-dir", tmp_path, "--cache-dir-size=1MB"]
    with Running(llama, *flags) as server:
        for seed in range(8):  # each takes over 200 kB
            cached_tokens(server, seed)
        assert (cached_tokens(server, 6), cached_tokens(server, 0)) == (399, 0)
        server.ask("models/stop", model="llama")  # which waits for the last writes
        assert 0.7e6 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1e6


def test_a_flag_overrides_its_variable(llama, tmp_path):
    off = {"CORTEXLITE_SPECULATE": "0", "CORTEXLITE_STORE": "0", "CORTEXLITE_HOME": str(tmp_path)}
    body = {"model": "llama", "input": "a" * 40, "max_output_tokens": 40, "logit_bias": {"97": 99}}
    for flags, on in (([], False), (["--speculate", "--store"], True)):
        with Running(llama, *flags, env=off) as server:
            assert server.ask("responses", **body)["store"] is on
            assert (server.metric("draft_tokens_total", "llama") > 0) is on


@pytest.mark.parametrize("command", ["serve", "run", "batch"])
def test_each_command_that_loads_models_takes_every_load_flag(command):
    shown = cortexlite(command, "--help").stdout.split()
    flags = {f"--{field.name.replace('_', '-')}" for field in fields(LoadFlags)} - {"--invocation"}
    assert len(flags) >= 12
    assert flags <= set(shown)


def test_batch_hands_its_load_flags_to_its_own_server(tiny_folder, tmp_path):
    body = {"model": "llama", "prompt": [1] * 64}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (source := tmp_path / "in.jsonl").write_text(json.dumps(line))
    flags = ["--models-dir", tiny_folder, "--context=64", "--no-speculate", "--cache-memory=1MB"]
    cortexlite("batch", source, "--output", out := tmp_path / "out.jsonl", *flags)
    assert "holds 64" in json.loads(out.read_text())["response"]["body"]["error"]["message"]


def test_run_sends_its_system_prompt(llama):
    result = cortexlite("run", llama, "Hi", "--context=128", "--system", "a" * 200)
    assert "The prompt is too long" in failure_line(result)


def test_completion_is_installed_for_the_shell(tmp_path):
    env = {
        "HOME": str(tmp_path),
        "USERPROFILE": str(tmp_path),
        "_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION": "1",
    }
    assert cortexlite("--install-completion", "bash", env=env).returncode == 0
    assert "_CORTEXLITE_COMPLETE" in (tmp_path / ".bash_completions/cortexlite.sh").read_text()
