from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pytest

from cortexlite.worker.llama.backend import ggml
from cortexlite.worker.llama.graph import Graph


@dataclass
class Case:
    """`cells` and `seen` have a leading axis of slices. A cell of -1 is padding."""

    queries: np.ndarray  # slice, head, token, dimension
    keys: np.ndarray  # head, cell, dimension
    values: np.ndarray
    seen: np.ndarray  # slice, token, entry
    cells: np.ndarray | None = None  # slice, entry
    kind: str = "F16"
    cap: float = 0.0
    sinks: np.ndarray | None = None
    bias: float = 0.0

    @property
    def scale(self):
        return self.keys.shape[-1] ** -0.5

    def __call__(self, graph, caches=None):
        caches = caches or [graph.tensor(part, self.kind) for part in (self.keys, self.values)]
        mask = graph.tensor(np.where(self.seen, self.bias, -np.inf)[:, None], "F16")
        lists = [] if self.cells is None else [graph.tensor(self.cells, "I32")]
        name = "flash_attn_ext_rows" if lists else "flash_attn_ext"
        tensors = graph.tensor(self.queries), *caches, mask, *lists
        node = graph.op(name, *tensors, self.scale, 0.0, self.cap)
        if self.sinks is not None:
            ggml("flash_attn_ext_add_sinks", node, graph.tensor(self.sinks))
        return node

    def reference(self, stored):
        group = self.queries.shape[1] // len(self.keys)
        keys, values = (
            stored(a, self.kind).repeat(group, axis=0) for a in (self.keys, self.values)
        )
        results = []
        for index, (queries, seen) in enumerate(zip(self.queries, self.seen, strict=True)):
            cells = slice(None) if self.cells is None else self.cells[index]
            scores = queries.astype(np.float32) @ keys[:, cells].transpose(0, 2, 1) * self.scale
            scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
            weights = np.exp(scores) * seen
            total = weights.sum(axis=2, keepdims=True)
            total += 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
            results.append((weights @ values[:, cells] / np.maximum(total, 1e-300)).swapaxes(0, 1))
        return np.ravel(results)


def random_case(random, seen, cells=None, sizes=(64, 64), heads=2, group=3, **options):
    count = seen.shape[2] if cells is None else cells.max() + 1
    queries = 2 * random.normal(size=(len(seen), heads * group, seen.shape[1], sizes[0]))
    keys, values = (random.normal(size=(heads, count, size)) for size in sizes)
    keys[:, random.random(count) < 0.02] *= 6
    keys[:, random.random(count) < 0.02] = 0
    return Case(queries, keys, values, seen, cells, **options)


def causal(tokens, length, window=10**6):
    distance = np.arange(length - tokens, length)[:, None] - np.arange(length)
    return ((distance >= 0) & (distance < window))[None]


def assert_matches(ours, stored, case, threads):
    np.testing.assert_allclose(ours(case, threads), case.reference(stored), rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    ("seed", "tokens"),
    [
        pytest.param(seed, tokens, marks=[pytest.mark.large] if tokens > 129 else [])
        for seed, tokens in zip(range(60), cycle([1, 2, 3, 7, 30, 129, 600]))
    ],
)
def test_attention_matches_float64(ours, stored, seed, tokens):
    random = np.random.default_rng(seed)
    kind = ("F16", "Q8_0")[seed % 2]
    sizes = [32, 64, 96, 128, 192, 256] + [40, 72, 80, 112] * (kind == "F16")
    size = int(random.choice(sizes))
    heads, group = int(random.integers(1, 3)), int(random.choice([1, 2, 3, 4, 7]))
    case = random_case(
        random,
        causal(tokens, tokens + random.integers(900), random.choice([10**6, 1, 50, 300])),
        sizes=(size, size if seed % 5 else int(random.choice(sizes))),
        heads=heads,
        group=group,
        kind=kind,
        cap=float(random.choice([0, 0, 5, 50])),
        sinks=3 * random.normal(size=heads * group) if seed % 3 == 0 else None,
    )
    assert_matches(ours, stored, case, int(random.integers(1, 17)))


@pytest.mark.parametrize("seed", range(8))
def test_forks_see_their_prefix_and_their_own_cells(ours, stored, seed):
    random = np.random.default_rng(seed)
    free = list(random.permutation(4000))
    lists = [[free.pop() for _ in range(random.integers(5, 700))]]
    for _ in range(9):
        parent = lists[random.integers(len(lists))]
        own = [free.pop() for _ in range(random.integers(2, 150))]
        lists.append(parent[: random.integers(len(parent) + 1)] + own)
    cells = np.array([own + [-1] * (2400 - len(own)) for own in lists])
    seen = np.array(
        [np.pad(causal(2, len(own))[0], ((0, 0), (0, 2400 - len(own)))) for own in lists]
    )
    assert_matches(ours, stored, random_case(random, seen, cells), seed + 1)


@pytest.mark.parametrize("density", [0, 0.02, 0.6])
def test_any_pattern_of_hidden_keys_is_obeyed(ours, stored, density):
    random = np.random.default_rng(0)
    assert_matches(ours, stored, random_case(random, random.random((1, 50, 330)) < density), 3)


def test_packed_inputs_see_only_themselves(ours, stored):
    owner = np.repeat(np.arange(5), [70, 1, 3, 140, 20])
    case = random_case(np.random.default_rng(0), (owner[:, None] == owner)[None], group=1)
    assert_matches(ours, stored, case, 2)


@pytest.mark.large
def test_a_long_context_and_a_wide_group_fit(ours, stored):
    random = np.random.default_rng(0)
    assert_matches(ours, stored, random_case(random, causal(2, 70_000), heads=1, group=2), 4)
    wide = random_case(random, causal(3, 300), sizes=(576, 512), heads=1, group=200)
    assert_matches(ours, stored, wide, 4)


def test_a_mask_with_biases_stays_with_llama_cpp(ours):
    case = random_case(np.random.default_rng(0), causal(4, 20), bias=-0.5)
    with Graph() as theirs:
        assert ours(case, nodes=0).tobytes() == theirs.compute(case(theirs))[0].tobytes()


@pytest.mark.parametrize("window", [10**6, 100])
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_a_token_gets_the_same_bits_whatever_its_cells_batch_and_threads(library, kind, window):
    length = 700
    whole = random_case(
        np.random.default_rng(0), causal(length, length, window), heads=1, kind=kind
    )

    def run(threads, cells, ends):
        results = []
        with library.in_use(), Graph(threads) as graph:
            caches = [graph.tensor(np.zeros((1000, 64)), kind) for _ in "kv"]
            for start, end in zip([0, *ends], ends, strict=False):
                written = graph.tensor(cells[start:end], "I64")
                stores = [
                    graph.op("set_rows", cache, graph.tensor(part[0, start:end]), written)
                    for cache, part in zip(caches, (whole.keys, whole.values), strict=True)
                ]
                order = np.argsort(cells[:end])  # as llama.cpp lists them
                seen, queries = whole.seen[:, start:end, order], whole.queries[:, :, start:end]
                step = Case(queries, whole.keys, whole.values, seen, cells[None, order])
                results += graph.compute(step(graph, stores))
        return np.concatenate(results).tobytes()

    scattered = np.random.default_rng(1).permutation(1000)
    at_once = run(1, np.arange(1000), [length])
    assert run(4, scattered, [1, 2, 70, 300, 301, 650, 653, 699, length]) == at_once
