"""How much longer a small chat takes beside the heaviest requests that the limits allow."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median

import httpx2

from tests.kit import heavy, shapes
from tests.kit.cards import Cards
from tests.kit.server import Running

LONGEST_WAIT = 60  # seconds, after which the heavy request is given up
LARGE_CARD, LARGE_CONTEXT = 24576, 32768


def report(only):
    print("| Beside | It got | Small chats | Median delay | Longest delay |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with heavy.serving(folder) as server:
            for kind in (kind for kind in heavy.KINDS if only in kind):
                _beside(server, kind, "chat/completions", heavy.body(kind))
        if only in (kind := "A cache write of 3 GB"):
            _beside_a_cache_write(folder, kind)


def _beside_a_cache_write(folder, kind):
    """A 30B mixture's whole context leaves a card that computes nothing, so only copies count."""
    model = shapes.write(folder / "mixture.gguf", "qwen3-coder-30b")
    flags = [f"--context={LARGE_CONTEXT}", "--cache-memory=0", "--cache-dir", folder / "cache"]
    prompts = [Random(seed).choices(range(256), k=LARGE_CONTEXT - 500) for seed in (0, 1, 0)]
    env = Cards(folder / "cards", LARGE_CARD, instant=True).env
    with Running(model, *flags, env=env) as server:
        body = {"model": model.stem, "prompt": prompts, "max_tokens": 1}
        _beside(server, kind, "completions", body)


def _beside(server, kind, path, body):
    def small_chat():
        start = time.perf_counter()
        server.ask("chat/completions", model=body["model"], **heavy.SMALL)
        return time.perf_counter() - start

    def send():
        with suppress(httpx2.TimeoutException):
            return server.http.post(f"/v1/{path}", content=data, timeout=LONGEST_WAIT).status_code
        return "Given up"

    data, delays = json.dumps(body).encode(), []
    small_chat()
    alone = median(small_chat() for _ in range(5))
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(send)
        while not delays or not outcome.done():
            delays.append(small_chat() - alone)
            time.sleep(0.1)
    cells = kind, outcome.result(), len(delays), f"{median(delays):.2f} s", f"{max(delays):.2f} s"
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    server.ask("models/stop", model=body["model"])  # so that no work of this row reaches the next
