from ctypes import c_int64, c_size_t

import numpy as np
import pytest

HEADS, KEY_HEADS = 4, 2


def inputs(random, sequences, tokens, size):
    """Queries, keys, values, gates and rates, as (sequence, token, head, value)."""
    queries, keys = random.normal(size=(2, sequences, tokens, KEY_HEADS, size)) / np.sqrt(size)
    values = random.normal(size=(sequences, tokens, HEADS, size))
    gates, rates = random.random((2, sequences, tokens, HEADS, 1))
    return [part.astype(np.float32) for part in (queries, keys, values, -gates / 4, rates)]


def delta_net(parts, state):
    """The outputs, and the state after each token, latest first."""
    outputs, states = [], []
    for query, key, value, gate, rate in zip(*(p.swapaxes(0, 1) for p in parts), strict=True):
        query, key = (np.tile(part, (1, HEADS // KEY_HEADS, 1)) for part in (query, key))
        state = state * np.exp(gate.astype(np.float64))[..., None]
        change = (value - np.einsum("shvk,shk->shv", state, key)) * rate
        state = state + np.einsum("shv,shk->shvk", change, key)
        outputs.append(np.einsum("shvk,shk->shv", state, query) / np.sqrt(key.shape[-1]))
        states.insert(0, state)
    return np.stack(outputs, axis=1), np.array(states)


def net_of(parts, state, snapshots=1):
    return lambda g: g.op("gated_delta_net", *map(g.tensor, [*parts, state]), c_int64(snapshots))


def assert_close(got, wanted):
    np.testing.assert_allclose(got.ravel(), wanted.ravel(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("sequences", "tokens", "size", "snapshots"),
    [(1, 1, 128, 1), (3, 70, 32, 1), (2, 9, 96, 4), (2, 2, 64, 4)],
)
def test_the_delta_net_matches_float64(ours, sequences, tokens, size, snapshots):
    random = np.random.default_rng(tokens)
    parts = inputs(random, sequences, tokens, size)
    state = random.normal(size=(sequences, HEADS, size, size))
    outputs, states = delta_net(parts, state)
    wanted = np.concatenate([outputs.ravel(), states[:snapshots].ravel()])
    assert_close(ours(net_of(parts, state, snapshots), 5)[: wanted.size], wanted)


def test_the_delta_net_gives_the_same_bits_however_a_prompt_is_cut(ours):
    random = np.random.default_rng(0)
    parts, state = inputs(random, 1, 20, 64), random.normal(size=(1, HEADS, 64, 64))
    whole, pieces = ours(net_of(parts, state), 3), []
    for cut in (slice(0, 1), slice(1, 13), slice(13, 20)):
        result = ours(net_of([part[:, cut] for part in parts], state))
        pieces.append(result[: -state.size])
        state = result[-state.size :].reshape(state.shape)
    assert np.concatenate([*pieces, state.ravel()]).tobytes() == whole.tobytes()


@pytest.mark.parametrize(
    ("sources", "snapshots", "nodes"),
    [
        ([1, 2], 1, 3),
        ([0, 0], 1, 3),
        ([5, 10], 3, 3),
        ([2, 1], 1, 2),
        ([1, 1], 1, 2),
        ([1, 5], 3, 2),
    ],
    ids=[
        "steady",
        "forked from afar",
        "rolled back",
        "swapped",
        "forked",
        "forked and rolled back",
    ],
)
def test_states_go_from_any_cells_of_the_cache_to_their_own(ours, sources, snapshots, nodes):
    """The net works in the cache, and takes the store too, unless one overwrites another."""
    random = np.random.default_rng(0)
    parts, cache = inputs(random, 2, 5, 32), random.normal(size=(3, 4, HEADS, 32, 32))
    floats, outputs = cache[0, 0].size, parts[2].size

    def build(graph):
        def snapshots_in(tensor, cells, offset):
            sizes, strides = (floats, 2, snapshots), (4 * floats, 4 * floats * cells, 4 * offset)
            return graph.op("view_3d", tensor, *map(c_int64, sizes), *map(c_size_t, strides))

        held = graph.tensor(cache.reshape(12, -1))
        state = graph.op("get_rows", held, graph.tensor(np.array(sources), "I32"))
        state = graph.op("reshape_4d", state, *map(c_int64, (32, 32, HEADS, 2)))
        net = graph.op("gated_delta_net", *map(graph.tensor, parts), state, c_int64(snapshots))
        stored = graph.op("cpy", snapshots_in(net, 2, outputs), snapshots_in(held, 4, floats))
        return [stored, net, held]

    _, got, held = ours(build, 3, nodes)
    wanted, states = delta_net(parts, cache.reshape(12, HEADS, 32, 32)[sources])
    cache[:snapshots, 1:3] = states[:snapshots]
    assert_close(got[:outputs], wanted)
    assert_close(held, cache)


@pytest.mark.parametrize(
    ("sequences", "tokens", "channels"), [(1, 1, 16), (3, 2, 400), (2, 70, 272)]
)
def test_the_convolution_goes_on_from_its_stored_window(ours, sequences, tokens, channels):
    random = np.random.default_rng(tokens)
    window, taps = random.normal(size=(sequences, channels, 3)), random.normal(size=(channels, 4))
    x = random.normal(size=(sequences, tokens, channels))

    def build(graph):
        joined = graph.op("concat", graph.tensor(window), graph.op("transpose", graph.tensor(x)), 0)
        strides = 4 * (tokens + 3), 4 * (tokens + 3) * channels, 4 * tokens
        sizes = map(c_int64, (3, channels, sequences))
        last = graph.op("view_3d", joined, *sizes, *map(c_size_t, strides))
        stored = graph.op("cpy", last, graph.empty((sequences, 3 * channels), "F32"))
        return [stored, graph.op("ssm_conv", joined, graph.tensor(taps))]

    stored, got = ours(build, 4, nodes=3)
    joined = np.concatenate([window, x.swapaxes(1, 2)], axis=2)
    windows = np.lib.stride_tricks.sliding_window_view(joined, 4, axis=2)
    assert_close(stored, joined[..., -3:])
    assert_close(got, np.einsum("scti,ci->stc", windows, taps))
