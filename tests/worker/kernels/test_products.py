from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64

import gguf
import numpy as np
import pytest

from cortexlite.worker.kernels.check import WEIGHT_TYPES, sample_rows
from cortexlite.worker.llama.graph import Graph

each_type = pytest.mark.parametrize("kind", WEIGHT_TYPES)


# Where many activations are near their peak, these get fewer levels, so that sums fit in words.
COARSER = dict.fromkeys(("Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "IQ2_XXS", "IQ2_XS", "IQ2_S"), 1.5)
COARSER |= {"IQ3_XXS": 2, "IQ4_XS": 2.5}


def values(random, *shape):
    """Normal numbers, with outliers, blocks of zeros and rows of very different sizes."""
    x = random.normal(size=shape) * np.where(random.random(shape) < 0.005, 60, 1)
    x *= 10 ** random.uniform(-2, 1, (*shape[:-1], 1))
    blocks = x.reshape(-1, 32)
    blocks[random.random(len(blocks)) < 0.1] = 0
    return x.astype(np.float32)


def record(kind):
    """The weights in a block. Our kernels take floats 32 at a time."""
    return max(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0], 32)


def depth(random, kind, most=2600):
    return record(kind) * int(random.integers(1, most // record(kind) + 1))


def assert_product(got, weights, x, kind):
    """Within six deviations of what rounding each block to the type's precision explains."""

    def peaks(a):
        size = record(kind)
        return np.abs(a).reshape(len(a), -1, size).max(axis=2).repeat(size, axis=1)

    x = x.astype(np.float64)
    step = {"F32": 0, "F16": 2**-11, "BF16": 2**-11}.get(kind, 1 / 127)
    step *= COARSER.get(kind, 1)
    variance = (step * peaks(x)) ** 2 @ weights.T**2
    if kind.endswith("F16"):
        variance += x**2 @ (2**-14 * peaks(weights.astype(np.float64))).T ** 2
    allowed = 6 * np.sqrt(variance / 12) + 2e-6 * peaks(x) @ peaks(weights).T
    assert (np.abs(got.reshape(len(x), -1) - x @ weights.T) <= allowed).all()


def matrix_of(graph, weights, kind):
    return graph.holding(sample_rows(kind, weights), weights.shape, kind)


def product(weights, kind, x):
    return lambda graph: graph.op("mul_mat", matrix_of(graph, weights, kind), graph.tensor(x))


@each_type
@pytest.mark.parametrize(
    "columns",
    [*range(1, 10), 13, 64, *(pytest.param(n, marks=pytest.mark.large) for n in (255, 600))],
)
def test_a_product_matches_float64(ours, stored, kind, columns):
    random = np.random.default_rng([columns, WEIGHT_TYPES.index(kind)])
    size, rows, threads = depth(random, kind), random.integers(1, 100), random.integers(1, 17)
    weights, x = values(random, rows, size), values(random, columns, size)
    got = ours(product(weights, kind, x), int(threads))
    assert_product(got, stored(weights, kind), x, kind)


@each_type
def test_the_largest_sums_do_not_overflow(ours, stored, kind):
    signs = [np.ones(512), -np.ones(512), *(np.resize([1] * n + [-1] * n, 512) for n in (1, 2, 16))]
    signs += [np.resize([sign] * 31 + [-sign], 512) for sign in (1, -1)]
    signs += [np.resize([1] * n + [0] * (32 - n), 512) for n in (1, 2, 4, 31)]
    both = np.array(signs, np.float32)
    assert_product(ours(product(both, kind, both)), stored(both, kind), both, kind)


@pytest.mark.parametrize("kind", [k for k in WEIGHT_TYPES if "F16" not in k and k != "F32"])
@pytest.mark.parametrize("columns", [1, 11])
def test_any_bytes_are_read_as_the_gguf_package_reads_them(ours, kind, columns):
    """Quantised normal numbers never reach most codebook entries, or the largest sums."""
    random, named = np.random.default_rng(7), gguf.GGMLQuantizationType[kind]
    size, length = gguf.GGML_QUANT_SIZES[named]
    records = random.integers(256, size=(96 * 2048 // size, length), dtype=np.uint8)
    extremes = np.uint8([0, 255, 0x80, 0x7F, 0x88, 0x77, 0x0F, 0xF0])
    records[: len(records) // 12] = extremes.repeat(2048 // size)[:, None]
    scales = {"Q2_K": [81, 83], "Q3_K": [109], "Q6_K": [209], "MXFP4": [0]}
    scales |= dict.fromkeys(("Q4_K", "Q5_K", "Q4_1", "Q5_1"), (1, 3))
    records[:, scales.get(kind, [1])] = 127 if kind == "MXFP4" else 0x2C
    weights = gguf.dequantize(records.reshape(96, -1), named).astype(np.float64)
    x = values(random, columns, 2048)
    x[-1], x[1:9] = 1, np.sign(weights[: len(x[1:9])])

    def build(graph):
        return graph.op("mul_mat", graph.holding(records, weights.shape, kind), graph.tensor(x))

    assert_product(ours(build, 2), weights, x, kind)


@each_type
def test_a_column_gets_the_same_bits_in_any_batch(ours, kind):
    random = np.random.default_rng(1)
    weights, x = values(random, 70, 2304), values(random, 41, 2304)
    whole = ours(product(weights, kind, x), 3).reshape(41, -1)
    for count in range(1, 10):
        part = ours(product(weights, kind, x[count : 2 * count]), count)
        assert part.tobytes() == whole[count : 2 * count].tobytes()


@each_type
@pytest.mark.parametrize(("tokens", "used", "own_inputs"), [(1, 1, 0), (1, 4, 0), (70, 3, 1)])
def test_each_token_gets_its_own_experts(ours, stored, kind, tokens, used, own_inputs):
    random = np.random.default_rng(tokens)
    size = depth(random, kind, 800)
    experts = values(random, 9, 37, size)
    x = values(random, tokens, used if own_inputs else 1, size)
    ids = np.array([random.permutation(9)[:used] for _ in range(tokens)])
    ids[1:][ids[1:] == 4] = -1  # ggml's way to leave a slot empty

    def build(graph):
        tensors = matrix_of(graph, experts, kind), graph.tensor(x), graph.tensor(ids, "I32")
        return graph.op("mul_mat_id", *tensors)

    got = ours(build, 5).reshape(tokens, used, -1)
    assert not got[ids == -1].any()
    inputs = np.broadcast_to(x, (tokens, used, size))
    for expert in np.unique(ids[ids >= 0]):
        chosen = ids == expert
        assert_product(got[chosen], stored(experts[expert], kind), inputs[chosen], kind)


def test_a_stack_of_matrices_is_shared_out_among_a_larger_stack_of_inputs(ours, stored):
    random = np.random.default_rng(2)
    weights, x = values(random, 2, 20, 64), values(random, 6, 5, 64)
    got = ours(product(weights, "Q8_0", x), 2).reshape(6, 5, 20)
    for index in range(6):
        assert_product(got[index], stored(weights[index // 3], "Q8_0"), x[index], "Q8_0")


def test_products_of_one_input_each_get_their_own_result(ours, stored):
    random = np.random.default_rng(3)
    matrices = [
        (values(random, rows, 256), k) for rows, k in [(50, "Q4_K"), (7, "Q4_K"), (33, "Q6_K")]
    ]
    x = values(random, 10, 256)

    def build(graph):
        shared = graph.tensor(x)
        return [graph.op("mul_mat", graph.tensor(*matrix), shared) for matrix in matrices]

    for got, (weights, kind) in zip(ours(build, 3, nodes=3), matrices, strict=True):
        assert_product(got, stored(weights, kind), x, kind)


@each_type
def test_a_nan_spoils_its_own_column_alone(ours, kind):
    random = np.random.default_rng(4)
    weights, x = values(random, 20, 256), values(random, 3, 256)
    x[1, 77] = np.nan
    spoilt = np.isnan(ours(product(weights, kind, x))).reshape(3, 20)
    assert spoilt.sum(axis=1).tolist() == [0, 20, 0]


@pytest.mark.parametrize("kind", ["F16", "BF16", "F32"])
def test_rows_of_any_length_match_float64_with_the_same_bits_in_any_batch(ours, stored, kind):
    random = np.random.default_rng(6)
    for size in [*range(1, 66), 200, 4304]:
        weights, x = random.normal(size=(70, size)), random.normal(size=(11, size))
        whole = ours(product(weights, kind, x), 3).reshape(11, -1)
        assert np.abs(whole - x @ stored(weights, kind).T).max() < 1e-3 * np.sqrt(size)
        assert ours(product(weights, kind, x[4:5])).tobytes() == whole[4].tobytes()


@pytest.mark.parametrize(("kind", "size", "stride"), [("TQ2_0", 256, 1), ("F16", 64, 2)])
def test_other_types_and_shapes_stay_with_llama_cpp(ours, kind, size, stride):
    random = np.random.default_rng(5)
    weights, x = random.normal(size=(16, size)), random.normal(size=(3, size))

    def build(graph):
        matrix = graph.tensor(weights, kind)
        if stride > 1:
            view = map(c_int64, (size, 16 // stride, 2 * size * stride, 0))
            matrix = graph.op("view_2d", matrix, *view)
        return graph.op("mul_mat", matrix, graph.tensor(x))

    with Graph() as theirs:
        assert ours(build, nodes=0).tobytes() == theirs.compute(build(theirs))[0].tobytes()


def test_two_contexts_compute_at_once(library):
    random = np.random.default_rng(6)
    builds = [product(values(random, 200, 512), "Q4_K", values(random, n, 512)) for n in (9, 30)]

    def repeat(build):
        with library.in_use(), Graph(2) as graph:
            result = build(graph)
            return {graph.compute(result)[0].tobytes() for _ in range(30)}

    alone = list(map(repeat, builds))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(repeat, builds)) == alone
    assert list(map(len, alone)) == [1, 1]
