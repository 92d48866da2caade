"""Sends a server of its own a mix of requests and disconnects, and fails if anything leaks.

It needs the test tools: python -m scripts.soak
"""

import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Annotated

import httpx2
import psutil
import typer

import cortexlite
from tests.kit import tiny
from tests.kit.images import parts, plain
from tests.kit.server import user

SCHEMA = {"properties": {"fine": {"type": "boolean"}}, "required": ["fine"], "type": "object"}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA}}
GROWTH_MB = 15
SPARE_FILES = 2


def request(random):
    text = "Some words. " * random.randrange(1, 6) + str(random.randrange(1000))
    own = {"model": "chat", "stream": random.random() < 0.5, "max_tokens": random.randint(1, 16)}
    chat = own | {"messages": [{"role": "user", "content": text}], "n": random.randint(1, 3)}
    picture = plain((random.randrange(256), 0, 0))
    return random.choice(
        [
            ("chat/completions", chat | {"stop": [".", "e t"], "logprobs": True}),
            ("chat/completions", chat | {"guided_json": SCHEMA}),
            ("chat/completions", chat | {"tools": [TOOL], "tool_choice": "required"}),
            ("completions", own | {"prompt": [text, "And"], "echo": True}),
            ("completions", own | {"prompt": [-1]}),
            ("responses", own | {"input": text, "max_output_tokens": 8}),
            ("messages", own | {"messages": chat["messages"]}),
            ("api/chat", chat | {"options": {"num_predict": 8}, "format": SCHEMA}),
            ("chat/completions", chat | {"model": "tuned"}),
            ("chat/completions", chat | {"model": "eyes", "messages": user(parts(picture, text))}),
            ("embeddings", {"model": "all-minilm", "input": [text] * random.randint(1, 4)}),
        ]
    )


def send(client, seed):
    random = Random(seed)
    path, body = request(random)
    patience = random.uniform(0.001, 0.05) if random.random() < 0.25 else 120
    try:
        reply = client.post(path, json=body, timeout=httpx2.Timeout(120, read=patience))
    except httpx2.ReadTimeout:
        return "left" if patience < 120 else "hung"
    return "broken" if re.search(rb'event: error|\n{"error"', reply.content) else reply.status_code


def serve(model, folder):
    """With a tiny model that sees, and an adapter for another."""
    tiny.adapter(folder / "adapter.gguf")
    others = tiny.seeing(folder / "eyes"), tiny.random_model(folder / "base.gguf")
    options = ["--context=1024", f"--adapter=tuned={folder}/adapter.gguf,base=base"]
    return cortexlite.Server(f"chat={model}", "all-minilm", *others, options=options)


def family():
    return psutil.Process().children(recursive=True)


def main(model: Annotated[str, typer.Argument()] = "smollm2-135m", requests: int = 3000):
    """Compare memory and open files after the first third of the requests and at the end."""
    outcomes, memory, files = Counter(), [], []
    with TemporaryDirectory() as folder, serve(model, Path(folder)) as server:
        for seeds in (range(requests // 3), range(requests // 3, requests)):
            client = httpx2.Client(base_url=server.url, trust_env=False)
            with client, ThreadPoolExecutor(12) as pool:
                outcomes.update(pool.map(partial(send, client), seeds))
            time.sleep(1)
            memory.append(sum(process.memory_info().rss for process in family()) / 1e6)
            files.append(sum(process.num_fds() for process in family()))
        before = sum(sum(process.cpu_times()[:2]) for process in family())
        time.sleep(2)
        idle = (sum(sum(process.cpu_times()[:2]) for process in family()) - before) / 2
    print(f"Outcomes: {dict(outcomes)}")
    print(f"Memory: {memory[0]:.0f} MB, then {memory[1]:.0f}. Files: {files[0]}, then {files[1]}.")
    print(f"Idle CPU: {idle:.1%}")
    leaked = memory[1] - memory[0] > GROWTH_MB or files[1] - files[0] > SPARE_FILES
    if leaked or idle > 0.02 or outcomes.keys() - {200, 400, "left"}:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    typer.run(main)
