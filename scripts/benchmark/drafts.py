"""A model's own head: its drafts against llama-server's, and what it costs or gains."""

import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random

import gguf
import numpy as np
import workloads
from offload import serving

from cortexlite.worker.llama.graph import quantise
from tests.kit import heads, shapes

DEPTH = 3
STAND_IN = "qwen3.5-4b"
CANDIDATE = re.compile(r"draft candidate +0, pos +(\d+): +(\d+)")


def peer_drafts(peer, file, prompt, tokens):
    """llama-server's greedy reply, and its drafts by the length of the reply so far."""
    flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(DEPTH), "--verbose"]
    with serving(peer, file, {}, [*flags, "--threads", "1", "--parallel", "1"]) as url:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "return_tokens": True}
        reply = workloads.CLIENT.post(f"{url}/completion", json=body).raise_for_status().json()
    log = file.with_name(f"{url.rpartition(':')[2]}.log").read_text(errors="replace")
    in_order = []
    for place, token in CANDIDATE.findall(log):
        if place == "0":
            in_order.append([])
        in_order[-1].append(int(token))
    drafts, length = {}, 1
    for draft in in_order:
        drafts[length] = draft
        pairs = enumerate(zip(draft, reply["tokens"][length:], strict=False))
        length += 1 + next((n for n, (guess, token) in pairs if guess != token), len(draft))
    return reply["tokens"], drafts


def compare(peer, tokens=100):
    print("| Model | Head | Prompt | The same reply | Equal drafts |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for architecture in heads.ARCHITECTURES:
            for hits, length in ((False, 40), (False, 500), (True, 40)):
                file = heads.model(Path(folder) / "model.gguf", architecture, hits=hits)
                prompt = Random(0).choices(range(128), k=length)
                theirs, drafts = peer_drafts(peer, file, prompt, tokens)
                reply, logits = heads.greedy_guesses(file, prompt, len(theirs), DEPTH)
                ours = logits.argmax(axis=2).tolist()
                equal = sum(ours[at - 1][: len(draft)] == draft for at, draft in drafts.items())
                kind, same = "Often right" if hits else "Random", "Yes" if reply == theirs else "No"
                print(f"| {architecture} | {kind} | {length} | {same} | {equal} of {len(drafts)} |")


def stand_in(path, *, hits, quarter):
    """Qwen3.5-4B's shape with a head. If it `hits`, the head gives the model's own next logits.

    For that, no layer adds anything and the head passes its token on. Zeros are no faster. The
    temperature then sets how often the head's likeliest token is the one that is drawn.
    """
    changes = shapes.with_head(STAND_IN, **(shapes.quarter(STAND_IN) if quarter else {}))
    # With tied weights and layers that add nothing, two tokens would alternate.
    shapes.write(path, STAND_IN, weights=True, tied=not hits, **changes)
    for tensor in gguf.GGUFReader(path, "r+").tensors if hits else ():
        if tensor.name.endswith(("attn_output.weight", "ssm_out.weight", "ffn_down.weight")):
            tensor.data[:] = 0
        elif tensor.name.endswith("eh_proj.weight"):
            tensor.data[:] = quantise(np.eye(*reversed(tensor.shape)), tensor.tensor_type.name)
    return path


def first_and_rest(url, model, random, prompt, tokens, temperature):
    """Seconds to the first token, and for the others."""
    body = {"model": model, "prompt": random.choices(range(300, 30000), k=prompt), "stream": True}
    body |= {"max_tokens": tokens, "temperature": temperature, "top_k": 40, "seed": 1}
    began = time.perf_counter()
    with workloads.CLIENT.stream("POST", f"{url}/v1/completions", json=body) as reply:
        times = [time.perf_counter() for line in reply.raise_for_status().iter_lines() if line]
    return times[0] - began, times[-1] - times[0]


def drafts_so_far(url):
    metrics = workloads.CLIENT.get(f"{url}/metrics").text
    counts = re.findall(r"^cortexlite_draft_tokens(?:_accepted)?_total\S* (\S+)", metrics, re.M)
    return [int(float(count)) for count in counts]


def speed(prompt, tokens, temperature, rounds, *, hits, quarter):
    """Against the same file with --no-speculate. No round is left out, so the first is cold."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        file = stand_in(Path(folder) / "headed.gguf", hits=hits, quarter=quarter)
        urls = [
            stack.enter_context(serving(None, file, {}, own_flags=flags))
            for flags in ([], ["--no-speculate"])
        ]
        for url in urls:  # this loads the weights, and is too short for the head to guess
            first_and_rest(url, file.stem, Random(), 8, 1, temperature)
        seconds = np.empty((2, rounds, 2))
        for turn in range(rounds):
            for index in np.roll([0, 1], turn):
                time.sleep(0.3)
                request = Random(turn), prompt, tokens, temperature
                seconds[index, turn] = first_and_rest(urls[index], file.stem, *request)
        offered, kept = drafts_so_far(urls[0])
    print(f"{kept} of {offered} drafted tokens were kept.\n")
    print("| Part | With the head | Without | Ratio of times | Each round |\n|---|---|---|---|---|")
    for part, (headed, plain) in zip(
        ("Prefill", "Decode"), seconds.transpose(2, 0, 1), strict=True
    ):
        ratios = headed / plain
        cells = [f"{np.median(headed):.3g} s", f"{np.median(plain):.3g} s"]
        cells += [f"{np.median(ratios):.3f}", " ".join(f"{ratio:.2f}" for ratio in ratios)]
        print(f"| {part} | {' | '.join(cells)} |")
