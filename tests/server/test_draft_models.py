import json
from random import Random

import pytest

from tests.kit import tiny
from tests.kit.server import Running, cortexlite, failure_line


def accepted(server, model):
    return server.metric("draft_tokens_accepted_total", model)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_draft_model_changes_no_token(tmp_path, architecture):
    # Both have the same weights, so the draft is often right. Padding makes it look cheap.
    draft = tiny.random_model(tmp_path / "small.gguf", architecture)
    (large := tmp_path / "large.gguf").write_bytes(
        draft.read_bytes() + bytes(20 * draft.stat().st_size)
    )
    (catalog := tmp_path / "models.toml").write_text(
        "[models.drafted]\nsource = 'large.gguf'\ndraft = 'small.gguf'"
    )
    with Running(large, "drafted", "--catalog", catalog, "--threads=1") as server:
        for temperature in (0, 0.2, 1):
            body = {"max_tokens": 60, "temperature": temperature, "ignore_eos": True}
            assert server.complete("drafted", "Hello", **body) == server.complete(
                "large", "Hello", **body
            )
        assert accepted(server, "drafted") > accepted(server, "large") + 20
        # It also serves several sequences at once.
        prompts = [Random(seed).choices(range(128), k=100) for seed in range(2)]
        body = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, "seed": 1, "logprobs": 1}
        for prompt, n in ((prompts[0], 3), (prompts, 1), (prompts, 2)):
            before = [accepted(server, name) for name in ("drafted", "large")]
            drafted, plain = (
                server.ask("completions", model=name, prompt=prompt, n=n, **body)["choices"]
                for name in ("drafted", "large")
            )
            assert drafted == plain
            assert (
                accepted(server, "drafted") - before[0] > accepted(server, "large") - before[1] + 10
            )
    plain, both = (
        json.loads(cortexlite("show", name, "--catalog", catalog, "--json").stdout)["memory"]
        for name in (large, "drafted")
    )
    assert both > plain + draft.stat().st_size


def test_another_vocabulary_is_refused_at_load(llama, tmp_path):
    other = tiny.random_model(tmp_path / "other.gguf", words=[b"word"])
    assert "token 259 is 'word'" in failure_line(
        cortexlite("serve", llama, "--draft", other, "--port=0")
    )
