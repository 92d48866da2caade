"""Races servers on stand-ins: a quarter of a model's layers and vocabulary, with random weights.

Speed depends only on shapes and types. Random text defeats drafts, so none of this comes from them.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

import httpx2
import numpy as np
import workloads
from launch import serving, spread

from tests.kit import shapes

MODELS = {
    "Qwen3.5-4B": ("qwen3.5-4b", {}),
    "gpt-oss-20b": ("gpt-oss-20b", {}),
    "Qwen3-Coder-30B": ("qwen3-coder-30b", {}),
    "Llama-3.2-3B Q4_K_M": ("llama3.2-3b", {}),
    "Llama-3.2-3B IQ4_XS": ("llama3.2-3b", {"quant": "IQ4_XS"}),
    "Llama-3.2-3B Q3_K_M": ("llama3.2-3b", {"quant": "Q3_K_M"}),
}
# Prompt tokens, choices, and tokens in each choice.
JOBS = {"Prefill": (384, 1, 1), "One stream": (8, 1, 48), "n=8": (8, 8, 32)}


def race(commands, rounds, only, folder, *, busy):
    """`commands` has a command line for each server's name, with {model} and {port} in it."""
    first, *others = commands
    against = " | ".join(f"Against {name}" for name in others)
    print(f"| Stand-in | Job | {first}, tokens a second | {against} |")
    print("|---" * (len(commands) + 2) + "|")
    for title, (name, changes) in MODELS.items():
        if only.lower() not in title.lower():
            continue
        with ExitStack() as running:
            kept = folder or Path(running.enter_context(tempfile.TemporaryDirectory()))
            file = kept / title.replace(" ", "-") / "model.gguf"
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                written = file.with_suffix(".part")
                shapes.write(written, name, weights=True, **shapes.quarter(name), **changes)
                written.rename(file)
            urls = [
                running.enter_context(serving(shlex.split(command), file))
                for command in commands.values()
            ]
            for url in urls:  # this also reads every expert into memory
                rate(url, Random(), 128, 1, 1)
                rate(url, Random(), 8, 8, 2)
            if busy:
                hog = running.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
                running.callback(hog.kill)
            for job, sizes in JOBS.items():
                rates = interleaved(urls, rounds, sizes)
                cells = [title, job, spread(rates[0], "{:,.0f}")]
                cells += [spread(rates[0] / other, "{:.2f}×") for other in rates[1:]]
                print(f"| {' | '.join(cells)} |", flush=True)


def interleaved(urls, rounds, sizes):
    rates = np.empty((len(urls), rounds))
    for turn in range(rounds):
        seed = Random().getrandbits(64)
        for index in np.roll(range(len(urls)), -turn):
            time.sleep(0.1)  # idle threads spin for a moment, and would slow the next server
            rates[index, turn] = rate(urls[index], Random(seed), *sizes)
    return rates


def rate(url, random, prompt_tokens, choices, tokens):
    """Tokens a second: of the prompt if there is one token to make, and else of the replies."""
    target = workloads.Target(url, url, url, "model", "")
    body = {"prompt": random.choices(range(300, 30000), k=prompt_tokens), "max_tokens": tokens}

    def ask(count):
        """How many tokens came back. Some servers' usage counts only the first choice."""
        reply = target.post("completions", n=count, **body, **workloads.SAMPLING)
        made = len(reply["choices"]) * tokens
        if reply["usage"]["completion_tokens"] not in (tokens, made):
            sys.exit(f"A reply from {url} ended early, so its time means nothing.")
        return made

    began = time.perf_counter()
    with suppress(httpx2.HTTPStatusError):
        if ask(choices) == choices * tokens:
            made = prompt_tokens if tokens == 1 else choices * tokens
            return made / (time.perf_counter() - began)
    began = time.perf_counter()  # a server that refuses or ignores n gets a request for each choice
    return sum(workloads.together(ask, [1] * choices)) / (time.perf_counter() - began)
