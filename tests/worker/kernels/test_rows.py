from ctypes import c_int32, c_int64, c_size_t

import numpy as np
import pytest

from cortexlite.worker.llama.backend import ggml
from cortexlite.worker.llama.graph import Graph


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def unit(x):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-5)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def gpt_oss(gate, up):
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


UNARY = {
    "rms_norm": (unit, 1e-5),
    "norm": (lambda x: unit(x - x.mean(axis=-1, keepdims=True)), 1e-5),
    "gelu": (gelu,),
    "sigmoid": (sigmoid,),
    "silu": (lambda x: x * sigmoid(x),),
    "softplus": (lambda x: np.logaddexp(0, x),),
    "soft_max": (softmax,),
    "sum_rows": (lambda x: x.sum(axis=-1),),
    "scale_bias": (lambda x: 0.3 * x - 2, 0.3, -2.0),
    "clamp": (lambda x: np.clip(x, -0.5, 3), -0.5, 3.0),
}
BINARY = {
    "add": (np.add,),
    "mul": (np.multiply,),
    "div": (np.divide,),
    "swiglu_split": (lambda gate, up: gate * sigmoid(gate) * up,),
    "geglu_split": (lambda gate, up: gelu(gate) * up,),
    "swiglu_oai": (gpt_oss, 1.702, 7.0),
}


def rows(random, *shape):
    x = random.normal(size=shape) * np.where(random.random(shape) < 0.01, 200, 1)
    x[random.random(shape[:-1]) < 0.1] = 0
    return x.astype(np.float32).astype(np.float64)


def shape_of(random, name):
    """Only norms need rows of whole vectors."""
    width = 16 * random.integers(1, 70) if "norm" in name else random.integers(1, 1100)
    return random.choice([1, 2, 9, 70]), random.integers(1, 10), width


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted.ravel(), rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", UNARY)
def test_an_operation_on_one_tensor_matches_float64(ours, name, seed):
    random = np.random.default_rng(seed)
    x, (reference, *settings) = rows(random, *shape_of(random, name)), UNARY[name]
    assert_close(ours(lambda g: g.op(name, g.tensor(x), *settings), 1 + 5 * seed), reference(x))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", BINARY)
def test_an_operation_on_two_tensors_matches_float64(ours, name, seed):
    random = np.random.default_rng(seed)
    shape = shape_of(random, name)
    a, b = rows(random, *shape), rows(random, *shape[0 if "glu" in name else seed % 3 :])
    if seed == 3 and "glu" not in name:
        b = b[..., :1]  # one number for each row
    b, (reference, *settings) = np.where(b, b, 1), BINARY[name]
    got = ours(lambda g: g.op(name, g.tensor(a), g.tensor(b), *settings), 1 + 5 * seed)
    assert_close(got, reference(a, b))


@pytest.mark.parametrize("name", ["swiglu", "swiglu_swapped"])
def test_gates_and_values_may_be_the_halves_of_one_tensor(ours, name):
    x = rows(np.random.default_rng(0), 40, 2, 150)
    gate, up = x.transpose(1, 0, 2)[:: -1 if "swapped" in name else 1]
    got = ours(lambda g: g.op(name, g.tensor(x.reshape(40, -1))), 3)
    assert_close(got, gate * sigmoid(gate) * up)


@pytest.mark.parametrize(("tokens", "experts", "used"), [(1, 128, 8), (300, 128, 8), (9, 30, 3)])
def test_experts_are_chosen_and_weighed(ours, tokens, experts, used):
    random = np.random.default_rng(tokens)
    logits = random.integers(-40, 40, (tokens, experts)) / 8  # with ties
    x, biases = rows(random, tokens, used, 72), rows(random, experts, 72)

    def build(graph):
        odds = graph.op("soft_max", graph.tensor(logits))
        chosen = graph.op("argsort_top_k", odds, used)
        odds = graph.op("reshape_3d", odds, *map(c_int64, (1, experts, tokens)))
        shares = graph.op("get_rows", odds, chosen)
        shares = graph.op("reshape_2d", shares, c_int64(used), c_int64(tokens))
        shares = graph.op("div", shares, graph.op("sum_rows", shares))
        shares = graph.op("reshape_3d", shares, *map(c_int64, (1, used, tokens)))
        biased = graph.op("add_id", graph.tensor(x), graph.tensor(biases), chosen)
        return graph.op("mul", biased, shares)

    chosen = np.argsort(-logits, kind="stable")[:, :used]
    shares = softmax(np.take_along_axis(logits, chosen, axis=1))
    assert_close(ours(build, 4, nodes=7), (x + biases[chosen]) * shares[..., None])


def test_an_empty_slot_gets_no_bias(ours):
    x, biases, ids = np.ones((1, 2, 20)), np.ones((3, 20)), np.array([[-1, 2]])
    got = ours(lambda g: g.op("add_id", g.tensor(x), g.tensor(biases), g.tensor(ids, "I32")))
    assert got.tolist() == [1] * 20 + [2] * 20


def test_rows_with_gaps_are_packed(ours):
    x = rows(np.random.default_rng(0), 50, 6, 70)

    def build(graph):
        swapped = graph.op("permute", graph.tensor(x), 0, 2, 1, 3)
        return graph.op("cont_2d", swapped, c_int64(70 * 50), c_int64(6))

    assert ours(build, 3).tolist() == x.transpose(1, 0, 2).ravel().tolist()


@pytest.mark.parametrize("size", [32, 64, 96, 256])
@pytest.mark.parametrize("divided", [False, True])
@pytest.mark.parametrize("mode", [0, 2])
def test_rope_turns_as_llama_cpp_does_at_far_positions(ours, mode, divided, size):
    random = np.random.default_rng(size)
    x, positions = rows(random, 20, 3, size), random.integers(130_000, size=20)

    def build(graph):
        divisors = graph.tensor(np.linspace(1, 8, size // 2)) if divided else None
        tensors = graph.tensor(x), graph.tensor(positions, "I32"), divisors
        return graph.op("rope_ext", *tensors, size, mode, 0, 5e5, 0.5, 0.0, 1.25, 32.0, 1.0)

    with Graph() as theirs:
        assert_close(ours(build, 3), theirs.compute(build(theirs))[0])


@pytest.mark.parametrize("whole_pairs", [False, True])
@pytest.mark.parametrize("yarn", [0.0, 1.0])
@pytest.mark.parametrize(
    ("mode", "rotated", "axes"),
    [
        (0, 64, None),
        (2, 32, None),
        (8, 128, (16, 24, 24, 0)),
        (40, 64, (11, 11, 10, 0)),
        (40, 64, (5, 9, 2, 3)),
    ],
)
def test_yarn_and_m_rope_turn_as_llama_cpp_does(ours, mode, rotated, axes, yarn, whole_pairs):
    random = np.random.default_rng(mode)
    x, positions = rows(random, 20, 3, 128), random.integers(500, size=80 if axes else 20)

    def build(graph):
        tensors = graph.tensor(x), graph.tensor(positions, "I32"), None, rotated
        settings = mode, 4096, 1.5e5, 1 / 32, yarn, 1.25, 32.0, 1.0
        if axes:
            turned = graph.op("rope_multi", *tensors, (c_int32 * 4)(*axes), *settings)
        else:
            turned = graph.op("rope_ext", *tensors, *settings)
        ggml("rope_set_truncate", turned, whole_pairs)
        return turned

    with Graph() as theirs:
        wanted = theirs.compute(build(theirs))[0]
    # llama.cpp's build may fuse the two products in an angle, which moves its last bit.
    assert np.linalg.norm(ours(build, 3) - wanted) < 2e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize("tokens", [1, 7, 64, 255])
def test_a_chain_may_regroup_and_overwrite_its_rows(ours, tokens):
    random = np.random.default_rng(tokens)
    x, gain = rows(random, tokens, 6 * 64), rows(random, 64)

    def build(graph):
        whole = graph.op("rms_norm", graph.tensor(x), 1e-5)
        heads = graph.op("reshape_2d", whole, c_int64(64), c_int64(6 * tokens))
        heads = graph.op("mul_inplace", graph.op("norm_inplace", heads, 1e-5), graph.tensor(gain))
        last = graph.op("view_1d", heads, c_int64(64), c_size_t(4 * (x.size - 64)))
        return graph.op("add", heads, last)  # every row needs another thread's result

    heads = UNARY["norm"][0](unit(x).reshape(-1, 64)) * gain
    assert_close(ours(build, 4, nodes=4), heads + heads[-1])


def test_rows_are_stored_in_their_cells_as_halves(ours):
    random = np.random.default_rng(0)
    x, cells = rows(random, 90, 192), random.permutation(200)[:90]

    def build(graph):
        cache = graph.tensor(np.ones((200, 192)), "F16")
        cache = graph.op("set_rows", cache, graph.tensor(x), graph.tensor(cells, "I64"))
        return graph.op("cast", cache, 0)

    wanted = np.ones((200, 192), np.float16)
    wanted[cells] = x
    assert ours(build, 3).tolist() == wanted.ravel().tolist()
