"""Models with a multi-token-prediction head, against the same models without one."""

import json
from random import Random

import pytest

from tests.kit import heads, images, tiny
from tests.kit.server import Running, cortexlite, user

PROMPT = Random(0).choices(range(128), k=60)
SAMPLED = {"max_tokens": 50, "temperature": 0.6, "seed": 1, "ignore_eos": True}


def accepted(server, model):
    """Drafts are counted for the worker, which an adapter shares with its base."""
    return server.metric("draft_tokens_accepted_total", model.removesuffix("-tuned"))


def same_with_more_drafts(server, headed, plain, path, **body):
    before = accepted(server, headed) - accepted(server, plain)
    ours, theirs = (server.ask(path, model=name, **SAMPLED | body) for name in (headed, plain))
    assert ours["choices"] == theirs["choices"]
    assert accepted(server, headed) - accepted(server, plain) > before


@pytest.mark.parametrize("architecture", heads.ARCHITECTURES)
def test_a_head_drafts_with_no_flag_and_changes_no_bit(lab, new_path, architecture):
    names = [heads.model(new_path(), architecture, blocks=blocks).stem for blocks in (1, 0)]
    same_with_more_drafts(lab, *names, "completions", prompt=PROMPT, logprobs=3)
    same_with_more_drafts(lab, *names, "completions", prompt=PROMPT, logprobs=3, seed=2)
    same_with_more_drafts(lab, *names, "completions", prompt=PROMPT[:50], logprobs=3, n=2)
    same_with_more_drafts(lab, *names, "completions", prompt=PROMPT[5:], logprobs=3, echo=True)


def test_it_drafts_after_an_image_and_with_an_adapter(tmp_path):
    tiny.projector(tmp_path / "mmproj.gguf")
    tiny.adapter(tmp_path / "lora.gguf", architecture="mellum")
    entries = []
    for blocks, name in enumerate(("plain", "headed")):
        controls = ["<|vision_start|>", "<|vision_end|>"]
        heads.model(tmp_path / f"{name}-eyes.gguf", blocks=blocks, controls=controls)
        heads.model(tmp_path / f"{name}.gguf", "mellum", blocks=blocks)
        entries += [
            f"[models.{name}-seeing]\nsource = '{name}-eyes.gguf'\nprojector = 'mmproj.gguf'",
            f"[models.{name}-tuned]\nbase = '{name}.gguf'\nadapter = 'lora.gguf'\nscale = 0.03",
        ]
    (catalog := tmp_path / "models.toml").write_text("\n".join(entries))
    with Running("--catalog", catalog, "--context=512") as server:
        messages = user(images.parts(images.plain("red"), "What is it?"))
        body = {"messages": messages, "logprobs": True}
        same_with_more_drafts(server, "headed-seeing", "plain-seeing", "chat/completions", **body)
        tuned = "headed-tuned", "plain-tuned"
        same_with_more_drafts(server, *tuned, "completions", prompt=PROMPT, logprobs=1)


def test_show_says_whether_the_head_drafts(tmp_path):
    one, two, none = (
        json.loads(
            cortexlite("show", heads.model(tmp_path / f"{n}.gguf", blocks=n), "--json").stdout
        )
        for n in (1, 2, 0)
    )
    assert "drafts with its" in one["head"] and "2 blocks" in two["head"] and "head" not in none


def test_a_model_whose_head_cannot_run_is_served_without_it(lab, new_path):
    name = heads.model(new_path(), blocks=2).stem
    assert lab.ask("completions", model=name, prompt=PROMPT, **SAMPLED)["choices"][0]["text"]
    (line,) = [line for line in lab.log.splitlines() if f"{name} does not draft with" in line]
    assert "it has 2 blocks" in line
