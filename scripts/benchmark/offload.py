"""cortexlite against llama-server beside a card: what each places, and the host's share of a step.

Both serve stand-ins of real models, whose weights are holes in the file. So on a real card the
speed is right, and the text is nonsense.
"""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random

import launch
import workloads

from tests.kit import shapes
from tests.kit.cards import MIB, Cards

CONTEXT = 16384
HYBRID = ("qwen3.5-4b", {})
QUARTER_MIXTURE = ("qwen3-coder-30b", {"layers": 12, "vocabulary": 151936 // 4})
PLACEMENTS = {
    "Qwen3.5-4B on 4 GiB": (HYBRID, [4096]),
    "Qwen3.5-4B on 4 and 1.5 GiB": (HYBRID, [4096, 1536]),
    "A quarter of Qwen3-Coder-30B on 4 GiB": (QUARTER_MIXTURE, [4096]),
}
LARGE_CARD = 24576


def serving(program, file, env, peer_flags=(), own_flags=()):
    """`program` is the path of llama-server, or None for cortexlite."""
    command = [sys.executable, "-m", "cortexlite", "serve", file, "--context", CONTEXT, *own_flags]
    if program:
        command = [program, "--model", file, "--ctx-size", CONTEXT, *peer_flags]
    return launch.serving([*command, "--port", "{port}"], file, env)


def servers(peer):
    return {"cortexlite": None} | ({"llama-server": peer} if peer else {})


def placement(peer):
    print("| Case | Server | MiB of weights placed | MiB used | MiB uploaded for 4,000 tokens |")
    print("|---|---|---|---|---|")
    prompt = Random(0).choices(range(300, 30000), k=4000)
    for title, ((model, changes), sizes) in PLACEMENTS.items():
        for name, program in servers(peer).items():
            with tempfile.TemporaryDirectory() as folder:
                file = shapes.write(Path(folder, "model.gguf"), model, **changes)
                cards = Cards(Path(folder, "cards"), *sizes, instant=True)
                with serving(program, file, cards.env) as url:
                    before = cards.account()
                    target = workloads.Target(name, url, url, "model", "")
                    target.post("completions", prompt=prompt, max_tokens=1)
                    after = cards.account()
            uploaded = f"{(after.uploaded - before.uploaded) / MIB:,.1f}"
            if changes:  # a card that computes nothing routes every token to the same experts
                uploaded = "not measured"
            sizes_in_mib = f"{after.weights / MIB:,.0f} | {after.used / MIB:,.0f} | {uploaded}"
            print(f"| {title} | {name} | {sizes_in_mib} |", flush=True)


def streams(peer, counts, tokens, rounds, *, real):
    names = list(servers(peer))
    print(f"| Streams | {' | '.join(f'{name}, tokens a second' for name in names)} | Ratio |")
    print("|---" * (len(names) + 2) + "|")
    with tempfile.TemporaryDirectory() as folder:
        file = shapes.write(Path(folder, "model.gguf"), HYBRID[0])
        for count in counts:
            with ExitStack() as running:
                urls = []
                for name, program in servers(peer).items():
                    env = {} if real else Cards(Path(folder, name), LARGE_CARD, instant=True).env
                    flags = ["--parallel", str(count), "--kv-unified"]
                    urls.append(running.enter_context(serving(program, file, env, flags)))
                # The first round warms each server up, and is dropped.
                _, *rates = [[rate(url, count, tokens) for url in urls] for _ in range(rounds + 1)]
            cells = [launch.spread(column, "{:,.0f}") for column in zip(*rates, strict=True)]
            ratio = (
                launch.spread([ours / other for ours, other in rates], "{:.2f}×") if peer else ""
            )
            print(f"| {count} | {' | '.join(cells)} | {ratio} |", flush=True)


def rate(url, count, tokens):
    """Tokens a second over `count` streams, by the usage that the server reports."""

    def stream(prompt):
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "stream": True}
        body |= workloads.SAMPLING | {"min_p": 0, "stream_options": {"include_usage": True}}
        with workloads.CLIENT.stream("POST", f"{url}/v1/completions", json=body) as reply:
            events = b"".join(reply.raise_for_status().iter_raw()).split(b"data: ")
        return json.loads(events[-2])["usage"]["completion_tokens"]

    time.sleep(0.3)  # the other server's idle threads spin for a moment
    prompts = [Random().choices(range(300, 30000), k=24) for _ in range(count)]
    began = time.perf_counter()
    made = sum(workloads.together(stream, prompts))
    return made / (time.perf_counter() - began)
