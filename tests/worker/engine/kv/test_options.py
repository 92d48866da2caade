"""No load option lets a cache change a result."""

import shutil
from dataclasses import fields
from random import Random

import numpy as np
import pytest

from cortexlite.cli.load_flags import LoadFlags
from cortexlite.ipc.loading import Prices
from tests.kit import tiny
from tests.kit.cards import Cards
from tests.kit.lending import Lending
from tests.kit.server import Running, with_prices

PROMPT = Random(0).choices(range(256), k=400)
SHORT_CONTEXT = 512
USUAL = {"context": SHORT_CONTEXT}
# Each flag with another value than its usual one, and whether the usual files still serve it.
CHANGES = {
    "context": (2048, False),
    "kv_cache": ("q8_0", False),
    "kernels": ("llama", False),
    "kv_cells": (4096, True),
    "slots": (3, True),
    "threads": (2, True),
    "memory": ("3GB", True),
    "cache_memory": ("0", True),
    "cache_dir_size": ("1GB", True),
    "draft": ("draft", True),
    "speculate": (False, True),
}
# These move the model from the one card that holds it.
MOVES = {
    "gpu_layers": "2",
    "device": "none",
    "tensor_split": "1,1",
    "cpu_experts": "all",
    "rpc": "{lender}",
}
FREE_COPIES = Prices(1, 1, 1, prefill_token=1, checkpoint=0, undo=0, draft=0)


def serve(model, cache, changes=None, **options):
    flags = ["--models-dir", model.parent, *(["--cache-dir", cache] if cache else [])]
    for name, value in (USUAL | (changes or {})).items():
        flag = name.replace("_", "-")
        flags.append(f"--no-{flag}" if value is False else f"--{flag}={value}")
    return Running(model, *flags, **options)


def ask(server, model):
    body = {"model": model.stem, "prompt": PROMPT, "seed": 1, "logprobs": 2, "max_tokens": 8}
    reply = server.ask("completions", **body, ignore_eos=True)
    server.ask("models/stop", model=model.stem)  # which writes the prompt's file
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def long_rope(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.random_model(folder / "draft.gguf", seed=1)
    factors = {"rope_factors_short.weight": np.ones(16), "rope_factors_long.weight": np.full(16, 8)}
    scaling = {"type": "longrope", "original_context_length": SHORT_CONTEXT}
    return tiny.random_model(
        folder / "long-rope.gguf",
        metadata={f"llama.rope.scaling.{key}": value for key, value in scaling.items()},
        change=lambda tensors: tensors.update(factors),
    )


@pytest.fixture(scope="module")
def usual(long_rope, tmp_path_factory):
    """A folder in which the usual options have left the prompt, and their cold reply."""
    with serve(long_rope, cache := tmp_path_factory.mktemp("cache")) as server:
        return cache, ask(server, long_rope)[0]


def test_every_load_flag_is_tried():
    flags = {field.name for field in fields(LoadFlags)} - {"invocation", "cache_dir"}
    assert flags == CHANGES.keys() | MOVES.keys()


@pytest.mark.parametrize("flag", CHANGES)
def test_a_prompt_from_disk_gives_its_cold_reply_or_is_not_restored(
    long_rope, usual, tmp_path, flag
):
    value, shares_files = CHANGES[flag]
    cache, usual_reply = usual
    with serve(long_rope, shutil.copytree(cache, tmp_path / "cache"), {flag: value}) as server:
        reply, cached = ask(server, long_rope)
    assert cached == (len(PROMPT) - 1 if shares_files else 0)
    assert (reply == usual_reply) == shares_files


def test_more_kv_cells_do_not_change_how_a_short_context_rotates(long_rope, usual):
    with serve(long_rope, None, {"kv_cells": 4096}) as server:
        assert ask(server, long_rope) == (usual[1], 0)


def test_a_prompt_from_disk_serves_only_a_model_that_lies_in_the_same_place(tmp_path):
    model, cache = tiny.random_model(tmp_path / "mixture.gguf", "qwen3moe"), tmp_path / "cache"
    options = {"env": Cards(tmp_path / "cards", 8192, 8192).env}
    options |= with_prices(FREE_COPIES, [model.stem])
    with serve(model, cache, **options) as server:
        cold, _ = ask(server, model)
        assert ask(server, model) == (cold, len(PROMPT) - 1)
    with Lending() as lender:
        for flag, value in MOVES.items():
            with serve(
                model, cache, {flag: value.format(lender=lender.address)}, **options
            ) as moved:
                assert ask(moved, model)[1] == 0, flag
