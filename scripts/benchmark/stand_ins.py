"""Races servers on stand-ins, which have real models' shapes and random weights.

Speed depends only on shapes and types. Random text defeats drafts, so none of this comes from them.
A CPU gets a quarter of a model's layers and vocabulary. A card gets all of it, and longer jobs.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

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


class Job(NamedTuple):
    prompt_tokens: int
    tokens: int  # in each choice
    choices: int = 1
    clients: int = 1


CPU_JOBS = {"Prefill": Job(384, 1), "One stream": Job(8, 48), "n=8": Job(8, 32, choices=8)}
CARD_JOBS = {
    "Prefill": Job(4096, 1),
    "One stream": Job(8, 192),
    "n=8": Job(512, 96, choices=8),
    "32 clients": Job(256, 96, clients=32),
}


def race(commands, rounds, only, folder, *, busy, whole):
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
            file = kept / (title.replace(" ", "-") + ("-whole" if whole else "")) / "model.gguf"
            write_once(file, name, changes if whole else changes | shapes.quarter(name))
            urls = [
                running.enter_context(serving(shlex.split(command), file))
                for command in commands.values()
            ]
            for url in urls:  # this also reads every expert into memory
                rate(url, Random(), Job(128, 1))
                rate(url, Random(), Job(8, 2, choices=8))
            if busy:
                hog = running.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
                running.callback(hog.kill)
            for job_title, job in (CARD_JOBS if whole else CPU_JOBS).items():
                rates = interleaved(urls, rounds, job)
                cells = [title, job_title, spread(rates[0], "{:,.0f}")]
                cells += [spread(rates[0] / other, "{:.2f}×") for other in rates[1:]]
                print(f"| {' | '.join(cells)} |", flush=True)


def write_once(file, name, changes):
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        shapes.write(file.with_suffix(".part"), name, weights=True, **changes).rename(file)


def interleaved(urls, rounds, job):
    rates = np.empty((len(urls), rounds))
    for turn in range(rounds):
        seed = Random().getrandbits(64)
        for index in np.roll(range(len(urls)), -turn):
            time.sleep(0.1)  # idle threads spin for a moment, and would slow the next server
            rates[index, turn] = rate(urls[index], Random(seed), job)
    return rates


def rate(url, random, job):
    """Tokens a second: of the prompt if there is one token to make, and else of the replies."""
    target = workloads.Target(url, url, url, "model", "")
    prompts = [random.choices(range(300, 30000), k=job.prompt_tokens) for _ in range(job.clients)]

    def ask(prompt, count):
        """How many tokens came back. Some servers' usage counts only the first choice."""
        body = {"prompt": prompt, "n": count, "max_tokens": job.tokens}
        reply = target.post("completions", **body, **workloads.SAMPLING)
        made = len(reply["choices"]) * job.tokens
        if reply["usage"]["completion_tokens"] not in (job.tokens, made):
            sys.exit(f"A reply from {url} ended early, so its time means nothing.")
        return made

    began = time.perf_counter()
    with suppress(httpx2.HTTPStatusError):
        made = sum(workloads.together(lambda prompt: ask(prompt, job.choices), prompts))
        if made == job.clients * job.choices * job.tokens:
            return (job.prompt_tokens if job.tokens == 1 else made) / (time.perf_counter() - began)
    began = time.perf_counter()  # a server that refuses or ignores n gets a request for each choice
    made = sum(workloads.together(lambda prompt: ask(prompt, 1), prompts * job.choices))
    return made / (time.perf_counter() - began)
