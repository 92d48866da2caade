"""The starter model, served on an emulated Arm processor. `scripts/platforms arm` runs this."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cortexlite.pool import races
from scripts.emulation.arm import Arm
from tests.kit.server import CHAT, EMBEDDER, Running, cortexlite, user

# A Raspberry Pi 4's, a Graviton 2's, and one with every feature that qemu has.
PROCESSORS = {"cortex-a72": [], "neoverse-n1": ["dotprod"], "max": ["i8mm", "dotprod"]}
PROMPT = {"model": CHAT, "prompt": "The capital of France is", "max_tokens": 3, "logprobs": 3}


@pytest.fixture(scope="module")
def arm():
    (platform := Arm()).prepare()
    return platform


def on(arm, processor):
    """Options for a command or a server."""
    env = arm.variables() | {"QEMU_CPU": processor}
    return {"command": [*arm.command(), "-m", "cortexlite"], "cwd": arm.checkout, "env": env}


@pytest.fixture(scope="module", params=["neoverse-n1", "max"])
def emulated(request, arm, starters):
    kernels = PROCESSORS[request.param][0]
    with Running(
        CHAT, EMBEDDER, "--context=256", f"--kernels={kernels}", **on(arm, request.param)
    ) as running:
        assert f"{kernels} kernels" in running.log
        yield running


@pytest.mark.parametrize(("processor", "sets"), PROCESSORS.items())
def test_a_processor_is_offered_only_what_it_runs(arm, processor, sets):
    """Without llama.cpp, whose build here needs dot products."""
    code = (
        "import ctypes; library = ctypes.CDLL('cortexlite/worker/kernels/lib/processor.so'); "
        "runs = lambda name: ctypes.CFUNCTYPE(ctypes.c_bool)((f'runs_{name}', library))(); "
        "print(*filter(runs, ['i8mm', 'dotprod']))"
    )
    env = os.environ | {"QEMU_CPU": processor}
    said = subprocess.check_output([*arm.command(), "-c", code], cwd=arm.checkout, env=env)
    assert said.decode().split() == sets


def test_the_starter_says_what_it_says_on_this_machine(emulated, server):
    there, here = (s.openai.completions.create(**PROMPT, temperature=0) for s in (emulated, server))
    assert there.choices[0].text == here.choices[0].text
    assert "Paris" in there.choices[0].text
    logprobs = [reply.choices[0].logprobs.token_logprobs for reply in (there, here)]
    np.testing.assert_allclose(*logprobs, atol=0.2)


def test_a_seed_gives_the_same_bits_alone_and_under_load(emulated):
    def ask(seed, prompt):
        return emulated.ask("completions", **PROMPT | {"seed": seed, "prompt": prompt})["choices"]

    alone = ask(7, "Once upon a time")
    with ThreadPoolExecutor(4) as pool:
        crowd = [pool.submit(ask, n, "A b c d e"[: 2 * n + 1]) for n in range(3)]
        assert pool.submit(ask, 7, "Once upon a time").result() == alone
    assert all(job.result() for job in crowd)


def test_three_choices_stream(emulated):
    stream = emulated.openai.chat.completions.create(
        model=CHAT,
        messages=[{"role": "system", "content": "."}, *user("Hi")],
        n=3,
        max_tokens=2,
        stream=True,
    )
    ended = [c.index for chunk in stream for c in chunk.choices if c.finish_reason]
    assert sorted(ended) == [0, 1, 2]


def test_an_embedding_is_what_it_is_on_this_machine(emulated, server):
    there, here = (
        np.array(s.ask("embeddings", model=EMBEDDER, input="A cat")["data"][0]["embedding"])
        for s in (emulated, server)
    )
    assert there @ here > 0.999


def test_the_first_load_races_and_either_winner_replies_rightly(arm, starters):
    known = races.recall()
    with Running(CHAT, "--context=256", **on(arm, "max")) as emulated:
        assert "Paris" in emulated.ask("completions", **PROMPT, temperature=0)["choices"][0]["text"]
    (new,) = [race for race in races.recall() if race not in known]
    facts = json.loads(cortexlite("doctor", "--json", **on(arm, "max")).stdout)
    assert (facts["platform"], facts["kernels"]) == ("Linux aarch64", "i8mm")
    assert [race["weights"] for race in facts["races"]] == [new.kind]
