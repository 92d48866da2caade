"""Where real models' shapes go on cards that compute nothing, and what the commands say of it."""

import json
from random import Random

import pytest

from tests.kit import shapes
from tests.kit.cards import MIB, NO_REAL_CARDS
from tests.kit.server import Running, cortexlite, failure_line, posix_only

PROMPT = Random(0).choices(range(256), k=4000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("shapes")
    shapes.write(made / "hybrid.gguf", "qwen3.5-4b")
    shapes.write(made / "dense.gguf", "llama3.2-3b", vocabulary=4000)
    shapes.write(made / "mixture.gguf", "qwen3-coder-30b", vocabulary=4000)
    shapes.write(made / "quarter.gguf", "qwen3-coder-30b", layers=12, vocabulary=151936 // 4)
    yield made
    for file in made.iterdir():
        file.unlink()


@pytest.fixture
def show(folder, cards):
    def shown(model, mib, *flags):
        result = cortexlite("show", folder / f"{model}.gguf", "--json", *flags, env=cards(*mib).env)
        return json.loads(result.stdout)

    return shown


def placed(shown):
    return sum(card["weights"] for card in shown["cards"]) / MIB


# The figures are llama-server's, from `scripts/bench placement`.
@pytest.mark.parametrize(
    ("mib", "weights", "uploaded"), [([4096], 2293, 2672), ([4096, 1536], 2572, 57)]
)
def test_a_hybrid_on_small_cards_does_as_well_as_on_llama_server(
    folder, cards, mib, weights, uploaded
):
    small = cards(*mib, instant=True)
    with Running(folder / "hybrid.gguf", "--context=16384", env=small.env) as server:
        before = small.account()
        server.ask("completions", model="hybrid", prompt=PROMPT, max_tokens=1)
        after, planned = small.account(), server.card("hybrid")["worker"]["cards"]
        assert after.weights >= weights * MIB
        assert after.uploaded - before.uploaded <= uploaded * MIB
        assert after.attentions > before.attentions and not after.refused
        for card in planned:
            peak = small.account(card["device"].removeprefix("CARD")).peak
            assert card["memory"] == pytest.approx(peak, rel=0.01)


def test_a_head_is_counted_on_its_card_and_pushes_no_layer_off_it(folder, cards, show):
    shapes.write(
        folder / "headed.gguf",
        "qwen3.5-4b",
        **shapes.with_head("qwen3.5-4b", layers=8, vocabulary=4000),
    )
    flags = "--context=4096", "--slots=2"
    needed = show("headed", [4096], *flags)["gpu_memory"] // MIB + 1024  # with the reserve
    tight = show("headed", [needed - 80], *flags)
    assert "no memory" in tight["head"] and tight["plan"] == "Every layer fits the GPU."
    assert "no memory" in show("headed", [needed - 1024 - 80], *flags, "--gpu-layers=99")["head"]
    card = cards(4096, instant=True)
    with Running(folder / "headed.gguf", *flags, env=card.env) as server:
        server.ask(
            "completions", model="headed", prompt=PROMPT[:600], max_tokens=4, ignore_eos=True
        )
        (planned,) = server.card("headed")["worker"]["cards"]
        assert planned["memory"] == pytest.approx(card.account().peak, rel=0.02)


def test_a_mixture_keeps_experts_on_the_host_before_its_context_or_a_layer_gives_way(show):
    assert placed(show("quarter", [4096], "--context=16384")) >= 2346  # as on llama-server
    whole, large, small, two = (show("mixture", m) for m in ([24576], [16384], [8192], [8192] * 2))
    assert {(p["context"], p["gpu_layers"]) for p in (whole, large, small, two)} == {(32768, 49)}
    assert placed(small) < placed(two) < placed(large) < placed(whole)
    assert "CPU keeps experts of" in small["plan"] and whole["plan"] == "Every layer fits the GPU."
    assert [card["memory"] > 6800 * MIB for card in two["cards"]] == [True, True]


def test_the_context_shrinks_before_a_layer_leaves(show):
    roomy, tight, small = (show("dense", [mib]) for mib in (12288, 6144, 2048))
    assert (roomy["context"], roomy["gpu_layers"]) == (32768, 29)
    assert (tight["context"], tight["gpu_layers"]) == (16384, 29)
    assert "16384, to fit the GPU" in tight["plan"]
    assert small["context"] == 4096 and f"holds {small['gpu_layers']} of 29" in small["plan"]
    assert show("dense", [6144], "--context=32768")["gpu_layers"] < 29


def test_a_model_takes_as_few_cards_as_hold_it_unless_they_are_named(show):
    def layers(*flags):
        cards = show("dense", [8192, 12288], *flags)["cards"]
        return {card["device"]: card["layers"] for card in cards}

    assert layers() == {"CARD1": 29}
    assert layers("--device=card0") == {"CARD0": 29}
    assert layers("--device=CARD0,CARD1") == {"CARD0": 11, "CARD1": 18}
    assert layers("--tensor-split=3,1") == {"CARD0": 22, "CARD1": 7}
    assert layers("--device=none") == {}


def test_a_hybrid_gets_more_slots_from_a_large_card_or_from_the_flag(show):
    assert show("hybrid", [24576])["sequences"] >= 32
    assert show("hybrid", [], "--slots=20")["sequences"] == 20


def test_a_plan_for_the_cpu_is_the_same_beside_a_card(show):
    beside, alone = show("dense", [8192], "--gpu-layers=0"), show("dense", [])
    assert beside["memory"] == alone["memory"]
    assert beside["plan"] == "The CPU was asked for."


def test_catalog_keys_place_a_model_and_a_flag_overrides_them(folder, cards, tmp_path):
    (catalog := tmp_path / "models.toml").write_text(
        f"[models.mine]\nsource = '{folder}/quarter.gguf'\ndevice = ['CARD2', 'CARD0']\n"
        "tensor_split = [1, 3]\ncpu_experts = 5\nslots = 3"
    )

    def shown(*flags):
        arguments = "show", "mine", "--json", "--catalog", catalog, *flags
        return json.loads(cortexlite(*arguments, env=cards(9000, 9000, 9000).env).stdout)

    listed, flagged = shown(), shown("--cpu-experts=all", "--slots=1")
    assert listed["device"] == (
        "CARD2 (virtual card), CARD0 (virtual card), 13 of 13 layers (3 + 10), "
        "but experts of 5 layers on the CPU"
    )
    assert "experts of 12 layers" in flagged["device"]
    assert (listed["sequences"], flagged["sequences"]) == (3, 1)


@pytest.mark.parametrize("flash", [True, False])
def test_flash_attention_stays_on_beside_host_layers_if_the_card_has_it(llama, cards, flash):
    card = cards(4096, flash=flash)
    with Running(llama, "--gpu-layers=2", "--slots=64", env=card.env) as server:
        server.ask("completions", model="llama", prompt=PROMPT[:100], max_tokens=2)
        assert (card.account().attentions > 0) is flash


def test_with_no_layer_on_the_card_nothing_runs_there(llama, cards):
    card = cards(4096)
    with Running(llama, "--gpu-layers=0", env=card.env) as server:
        server.ask("completions", model="llama", prompt=PROMPT[:100], max_tokens=2)
        assert card.account().graphs == 0


def test_the_log_and_each_command_say_where_a_model_lies_and_why(folder, cards):
    card = cards(2048, instant=True)
    with Running(file := folder / "dense.gguf", env=card.env) as server:
        worker = server.card("dense")["worker"]
        assert worker["device"].startswith("CARD0 (virtual card), ")
        assert "The GPU has 1.1 GB to spare" in worker["why"]
        commands = ["ps"], ["show", file], ["doctor"]
        printed = [cortexlite(*command, env=server.env | card.env).stdout for command in commands]
        for text in (server.log, *printed):
            assert worker["device"] in text and worker["why"] in text
        assert printed[1].count(worker["device"]) == 2  # it is planned as it is loaded


@pytest.mark.parametrize(
    ("flag", "mib", "said"),
    [
        ("--device=CARD", [4096], "no device 'CARD'. Did you mean 'CARD0'?"),
        ("--tensor-split=1,1", [4096], "has 2 numbers, and needs one for each device: CARD0"),
        ("--tensor-split=1,-1", [4096], "Give each device's share"),
        ("--cpu-experts=some", [4096], "'auto', 'all' or a number"),
        ("--gpu-layers=1", [], "CORTEXLITE_BACKEND="),
        ("--rpc=http://far:1", [], "Give HOST:PORT"),
    ],
)
def test_what_cannot_be_is_refused_by_name(llama, cards, flag, mib, said):
    assert said in failure_line(cortexlite("serve", llama, "--port=0", flag, env=cards(*mib).env))


@posix_only("its stand-ins for NVIDIA's programs are shell scripts")
def test_a_card_that_the_build_cannot_use_is_named_with_the_fix(llama, tmp_path):
    for name, script in (("nvidia-smi", "echo NVIDIA GeForce RTX 4060"), ("nvcc", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = NO_REAL_CARDS | {"PATH": str(tmp_path)}
    with Running(llama, env=env) as server:
        for text in (server.log, cortexlite("doctor", env=env).stdout):
            assert "NVIDIA GeForce RTX 4060" in text
            assert "CORTEXLITE_BACKEND=cuda scripts/install" in text or "its driver" in text
