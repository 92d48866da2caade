"""Each of these must be answered without much work. Work is measured in CPU time and memory."""

import json
from pathlib import Path

import psutil
import pytest

from cortexlite.ipc import limits
from tests.kit.server import CHAT, EMBEDDER, Running, error_of, user

MB = 10**6
DEEP = '{"type": "array", "items": ' * 2000 + "{}" + "}" * 2000
WIDE = {"properties": {f"key_{n}": {"description": "a" * 99} for n in range(10_000)}}
OPTIONAL = {"properties": {f"key_{n}": {} for n in range(8000)}}
CHAIN = "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(3000))


def chat(text="a", **fields):
    return "chat/completions", {"model": CHAT, "messages": user(text), "max_tokens": 1, **fields}


def completion(prompt, **fields):
    return "completions", {"model": CHAT, "prompt": prompt, **fields}


def chunks():
    return (bytes(MB) for _ in range(200))


CASES = {
    "5 MB message": (lambda: chat("word " * MB), "prompt is too long"),
    "5 MB of one letter": (lambda: chat("a" * 5 * MB), "prompt is too long"),
    "100,000 of one letter": (lambda: chat("a" * 100_000), "prompt is too long"),
    "5 MB of control tokens": (lambda: chat("<|im_end|>" * 500_000), "prompt is too long"),
    "5 MB in 10,000 messages": (lambda: chat(messages=user("word " * 100) * 10_000), "too long"),
    "5 MB to embed": (
        lambda: ("embeddings", {"model": EMBEDDER, "input": "a " * 2_500_000}),
        "too long",
    ),
    "5 MB to tokenize": (lambda: ("tokenize", {"prompt": "word " * MB}), "tokens"),
    "10,000 stops": (lambda: chat(stop=[str(n) for n in range(10_000)]), "256"),
    "a long stop": (lambda: chat(stop="a" * MB), "1024"),
    "a deep schema": (lambda: ("completions", f'{{"guided_json": {DEEP}}}'), "nested"),
    "a deep schema in a string": (lambda: chat(guided_json=DEEP), "nested"),
    "a wide schema": (lambda: chat(guided_json=WIDE), "larger than"),
    "8,000 optional keys": (lambda: chat(guided_json=OPTIONAL), "500 optional"),
    "3,000 rules": (lambda: chat(guided_grammar=CHAIN), "1000 rules"),
    "a vast echo": (lambda: completion([9] * 2000, echo=True, n=128, logprobs=20), "'echo'"),
    "millions of arrays": (lambda: ("completions", "[" + "[]," * 5 * MB + "[]]"), "more than"),
    "millions of ids": (lambda: completion([1] * 5 * MB), "more than"),
    "prompts times n": (lambda: completion(["a"] * 17, n=128), "2048"),
    "5,000 inputs": (lambda: ("embeddings", {"model": EMBEDDER, "input": ["a"] * 5000}), "4096"),
    "200 MB": (lambda: ("completions", bytes(200 * MB)), "larger than"),
    "200 MB, chunked": (lambda: ("completions", chunks()), "larger than"),
}


@pytest.fixture(scope="module")
def fresh(starters):
    with Running(CHAT, EMBEDDER) as server:
        server.post(chat()[0], **chat()[1])
        yield server


def peak(process):
    """Resident memory at its highest, on Linux. Elsewhere, as it is now."""
    if not psutil.LINUX:
        return process.memory_info().rss
    status = Path(f"/proc/{process.pid}/status").read_text()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


@pytest.mark.parametrize("case", CASES)
def test_past_a_limit_the_answer_is_cheap(fresh, case):
    make, said = CASES[case]
    path, body = make()
    family = [psutil.Process(fresh.process.pid), fresh.worker(CHAT), fresh.worker(EMBEDDER)]

    def spent():
        return sum(sum(p.cpu_times()[:2]) for p in family), sum(map(peak, family))

    spent()
    seconds, memory = spent()
    reply = fresh.http.post(
        f"/v1/{path}", content=json.dumps(body) if isinstance(body, dict) else body
    )
    assert said in error_of(reply, 413 if case.startswith("200 MB") else 400).message
    after = spent()
    assert after[0] - seconds < 2
    assert after[1] - memory < 100 * MB


def test_up_to_the_limits_requests_work(lab):
    stops = [f"{n:0{limits.STOP_CHARS}}" for n in range(limits.STOPS)]
    body = {"prompt": ["a"] * 16, "n": 128, "stop": stops, "max_tokens": 2}
    assert len(lab.ask("completions", model="llama", **body)["choices"]) == limits.SEQUENCES
