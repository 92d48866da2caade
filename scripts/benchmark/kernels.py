"""Our kernels and llama.cpp's without a server: one operation at a time, and whole steps."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from statistics import median

import numpy as np
from workloads import timed

from cortexlite.ipc.loading import Load
from cortexlite.worker.kernels.check import CACHE_TYPES, WEIGHT_TYPES, sample_rows
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.llama.context import Context, Run
from cortexlite.worker.llama.graph import Graph
from cortexlite.worker.llama.model import LlamaModel

RANDOM = np.random.default_rng(0)
UNCACHED = 256 * 2**20  # bytes that no cache holds
ROWS, DEPTH = 4096, 2048
HEADS, GROUP, HEAD_SIZE, KEYS = 8, 4, 128, 4096


def interleaved(actions, rounds):
    """Each action's median seconds, after one round to warm up."""
    _, *times = [list(map(timed, actions)) for _ in range(rounds + 1)]
    return list(map(median, zip(*times, strict=True)))


def peaks(library, threads, rounds):
    """Multiply-adds a second in each arithmetic, and bytes a second from memory."""

    def rate(work, arguments):
        with ThreadPoolExecutor(threads) as pool:
            done = sum(pool.map(work, arguments))
            return done / min(timed(lambda: [*pool.map(work, arguments)]) for _ in range(rounds))

    def read(part):
        library.native.read_memory(part.ctypes, ctypes.c_int64(len(part)))
        return part.nbytes

    found = {"memory": rate(read, np.array_split(np.ones(UNCACHED // 4, np.float32), threads))}
    for name in ("bytes", "words", "floats"):
        spin = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)((f"spin_{name}", library.native))
        found[name] = rate(spin, [2 * 10**7] * threads)
    return found


def copies(graph, shape, kind, size):
    """Tensors of the same random values that fill `size` bytes, and the bytes that they do fill."""
    some = sample_rows(kind, RANDOM.standard_normal((64, *shape[1:])))
    data = np.concatenate([some] * (shape[0] // len(some)))
    tensors = [graph.holding(data, shape, kind) for _ in range(max(2, size // data.nbytes))]
    return tensors, len(tensors) * data.nbytes


def products(kind, columns, graph):
    """Some nodes, their multiply-adds, and the bytes that they read."""
    matrices, size = copies(graph, (ROWS, DEPTH), kind, UNCACHED // max(1, columns // 8))
    x = RANDOM.normal(size=(columns, DEPTH))
    nodes = [graph.op("mul_mat", matrix, graph.tensor(x)) for matrix in matrices]
    return nodes, len(nodes) * ROWS * DEPTH * columns, size


def attention(kind, tokens, graph):
    caches, size = copies(graph, (KEYS, HEADS, HEAD_SIZE), kind, UNCACHED // max(1, tokens // 8))
    caches = [graph.op("permute", cache, 0, 2, 1, 3) for cache in caches]
    queries = graph.tensor(RANDOM.normal(size=(HEADS * GROUP, tokens, HEAD_SIZE)))
    hidden = np.triu(np.full((tokens, KEYS), -np.inf), KEYS - tokens + 1)
    settings = graph.tensor(hidden, "F16"), HEAD_SIZE**-0.5, 0.0, 0.0
    pairs = zip(caches[::2], caches[1::2], strict=False)
    nodes = [graph.op("flash_attn_ext", queries, *pair, *settings) for pair in pairs]
    work = 2 * len(nodes) * (hidden == 0).sum() * HEADS * GROUP * HEAD_SIZE
    return nodes, work, size * 2 * len(nodes) / len(caches)


def operations(kernels, threads, rounds, only):
    choice = choose(kernels)
    peak = peaks(choice.library, threads, rounds)
    print("Peaks, in G a second:", ", ".join(f"{k} {v / 1e9:.3g}" for k, v in peak.items()))
    print(f"\n| {choice.name} | 1 token | 8 tokens | 256 tokens |\n|---|---|---|---|")
    wide = {"F32": "floats", "F16": "words", "BF16": "words"}
    cases = [(k, partial(products, k), wide.get(k, "bytes")) for k in WEIGHT_TYPES]
    cases += [(f"Attention, {k}", partial(attention, k), "floats") for k in CACHE_TYPES]
    for name, build, arithmetic in (case for case in cases if re.search(only, case[0])):
        cells = []
        for tokens in (1, 8, 256):
            with ExitStack() as stack:
                with choice.in_use():
                    ours = stack.enter_context(Graph(threads))
                nodes, work, size = build(tokens, ours)
                graphs = ours, stack.enter_context(Graph(threads))
                own, other = interleaved([partial(g.run, *nodes) for g in graphs], rounds)
            amount, unit, top = (size, "GB", "memory") if tokens == 1 else (work, "G", arithmetic)
            rate = amount / own
            cells.append(f"{rate / 1e9:.0f} {unit}/s, {rate / peak[top]:.0%}, {other / own:.2f}×")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def steps(path, names, threads, rounds, prompt, chunk, rows):
    contexts = []
    for choice in map(choose, names):
        model = LlamaModel(str(path), repack=not choice.library)
        load = Load(path=str(path), task="generation", context=prompt + 512, threads=threads)
        with choice.in_use():
            contexts.append(Context(model, load, 8))
    tokens = RANDOM.integers(model.vocabulary.size, size=prompt).tolist()

    def prefill(context):
        for slot in range(8):
            context.truncate(slot, 0)
        for start in range(0, prompt, chunk):
            context.decode([Run(0, start, tokens[start : start + chunk], 0)])

    def decode(sequences, width, context):
        for slot in range(1, sequences):
            context.fork(0, slot)
        for _, start in zip(range(8), count(prompt, width), strict=False):
            context.decode([Run(slot, start, tokens[:width], width) for slot in range(sequences)])
        for slot in range(sequences):
            context.truncate(slot, 0 if slot else prompt)

    cases = [(f"Prefill of {prompt}", prefill, prompt), ("One stream", partial(decode, 1, 1), 8)]
    cases += [("Eight forks", partial(decode, 8, 1), 64)]
    cases += [(f"Steps of {n} rows", partial(decode, 1, n), 8 * n) for n in rows]
    print(f"| Tokens a second | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for name, action, done in cases:
        seconds = interleaved([partial(action, context) for context in contexts], rounds)
        print(f"| {name} | {' | '.join(f'{done / s:.4g}' for s in seconds)} |", flush=True)
