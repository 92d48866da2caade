"""Tiny models with a multi-token-prediction head, and the drafts that such a head makes."""

import numpy as np

from cortexlite.ipc.loading import LoadOptions
from cortexlite.models.model import Model
from cortexlite.pool.sizing import describe_load
from cortexlite.worker.engine.speculation.drafter import Decoded
from cortexlite.worker.kernels.choice import choose
from cortexlite.worker.llama.context import Context, Run
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.load import predictors
from cortexlite.worker.load.measure import Measurer
from tests.kit import tiny
from tests.kit.engine import job

_WIDTH, _HEAD, _FEED = 64, 32, 96
_HEAD_NORMS = {"attn_q_norm": (_HEAD,), "attn_k_norm": (_HEAD,), "attn_norm": (_WIDTH,)}
_ATTENTION = {f"attn_{name}": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "output")} | _HEAD_NORMS
_WIDE = {"ffn_gate": (_FEED, _WIDTH), "ffn_up": (_FEED, _WIDTH), "ffn_down": (_WIDTH, _FEED)}
_QWEN = _WIDE | {"attn_norm": (_WIDTH,), "post_attention_norm": (_WIDTH,)}
_GATED = _QWEN | _ATTENTION | {"attn_q": (2 * _WIDTH, _WIDTH)}
_DELTA_NET = _QWEN | {"attn_qkv": (128, _WIDTH), "ssm_conv1d": (128, 4), "ssm_norm": (_HEAD,)}
_DELTA_NET |= dict.fromkeys(("attn_gate", "ssm_out"), (_WIDTH, _WIDTH))
_DELTA_NET |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (2, _WIDTH))
_DELTA_NET |= dict.fromkeys(("ssm_dt.bias", "ssm_a"), (2,))
_STATE = {
    "conv_kernel": 4,
    "inner_size": 64,
    "state_size": 32,
    "time_step_rank": 2,
    "group_count": 1,
}
_MIXTURE = _ATTENTION | {f"{name}_exps": (4, *shape) for name, shape in _WIDE.items()}
_MIXTURE |= {"ffn_gate_inp": (4, _WIDTH), "ffn_norm": (_WIDTH,)}
_ROUTING = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": _FEED}
_NEXT = dict.fromkeys(("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"), (_WIDTH,))
_NEXT |= {"nextn.eh_proj": (_WIDTH, 2 * _WIDTH)}
ARCHITECTURES = {
    "qwen35": (  # hybrid
        {f"ssm.{key}": value for key, value in _STATE.items()}
        | {"full_attention_interval": 2, "rope.dimension_sections": [4, 6, 6, 0]},
        [_DELTA_NET, _GATED],
    ),
    "mellum": (_ROUTING, [_MIXTURE, _MIXTURE]),
}
_INTO_THE_RESIDUAL = ("attn_output", "ssm_out", "ffn_down", "ffn_down_exps")


def model(path, architecture="qwen35", *, hits=True, blocks=1, controls=(), change=None):
    """A random model, whose head is right about two times in three if it `hits`.

    Then its layers add little, so a token mostly decides the next, and the head passes the token
    on. The file is padded, so that the head looks as cheap as a real one. With no `blocks` it is
    the same model with no head.
    """
    settings, layers = ARCHITECTURES[architecture]
    size, random = 259 + len(controls), np.random.default_rng(0)
    shapes = {"token_embd": (size, _WIDTH), "output": (size, _WIDTH), "output_norm": (_WIDTH,)}
    for index, layer in enumerate([*layers, *[layers[-1] | _NEXT] * blocks]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    tensors = {}
    for name, shape in shapes.items():
        tensor = random.normal(size=shape) / np.sqrt(shape[-1])
        if name.endswith("norm"):
            tensor = np.ones(shape)
        elif name.endswith("ssm_a"):
            tensor = -0.1 * np.abs(tensor)
        elif name in ("token_embd", "output"):
            tensor *= 8
        elif hits and name.endswith(_INTO_THE_RESIDUAL):
            tensor *= 0.12
        elif hits and name.endswith("eh_proj"):
            tensor = 0.1 * tensor + np.eye(*shape)
        tensors[name if name.endswith(("bias", "ssm_a")) else f"{name}.weight"] = tensor
    tensors["output.weight"][128:] = 0  # so a greedy reply is ASCII, and never ends
    tensors["token_embd.weight"] = tensors.pop("token_embd.weight")  # last, so the padding is its
    if change:
        change(tensors)
    sizes = {"embedding_length": _WIDTH, "feed_forward_length": _FEED, "attention.head_count": 2}
    sizes |= {"block_count": len(layers) + blocks, "nextn_predict_layers": blocks}
    writer = tiny.writer_for(path, architecture, sizes | settings, controls=controls)
    tiny.finish(path, writer, tensors)
    with path.open("r+b") as file:
        file.truncate(20 * path.stat().st_size)
    return path


def opened(path, **options):
    """A model's profile, context and head, in this process."""
    options = LoadOptions(threads=1, devices=[], slots=8, context=4096, **options)
    load = describe_load(Model(path.stem, (path,)), options, None)
    load.profile = profile = Measurer(load).profile(load)
    assert profile.head, profile.why_no_head
    weights = LlamaModel(load.path, repack=False, head=True)
    with choose(load.kernels).in_use():
        drafting = predictors.open_context(load, profile, weights, repack=False)
        context = Context(weights, load, profile.slots)
    return profile, context, predictors.predictor(load, drafting, context, None)


def greedy_guesses(path, prompt, tokens, depth):
    """A greedy reply, decoded with no drafts, and the head's logits after each of its tokens."""
    _, context, head = opened(path)
    (sequence,), start, guesses = job(0, [prompt], 1, 10**6), 0, []
    for _ in range(tokens):
        run = Run(0, start, sequence.tokens(start, len(sequence)), outputs=1)
        token = int(context.decode([run]).argmax())
        head.observe([Decoded(sequence, start, run)], suspended=False)
        start = len(sequence)
        sequence.output.append(token)
        rows = [head.begin([sequence])[0].copy()]
        while len(rows) < depth:
            rows.append(head.follow({sequence: int(rows[-1].argmax())})[0].copy())
        guesses.append(rows)
    return sequence.output, np.array(guesses)
