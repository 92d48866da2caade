"""Measures and opens what a model drafts with: a draft model, or else its own head."""

from contextlib import closing
from itertools import zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from cortexlite.ipc.devices import Placement
from cortexlite.ipc.errors import Unservable
from cortexlite.ipc.loading import Load, Prices, Profile, Sizes
from cortexlite.worker.engine.speculation import draft_model, head
from cortexlite.worker.engine.speculation.drafter import MOST_DRAFTING, Predictor
from cortexlite.worker.llama.context import BATCH_ROWS, Context, ContextShape
from cortexlite.worker.llama.dry_run import ContextMemory, measure
from cortexlite.worker.llama.model import ON_THE_CPU, LlamaModel

_EVERY_LAYER = 999
_OVERHEAD = 0.03  # of a predictor's step on the CPU, beyond its share of the weights
# Those whose head has been run. llama.cpp aborts on one that it cannot run, and has no way to ask.
_ARCHITECTURES = {
    "cohere2moe",
    "deepseek2",
    "deepseek32",
    "deepseek4",
    "glm-dsa",
    "glm4moe",
    "hy_v3",
    "mellum",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "qwen4exp",
    "xing4_0",
}


class PredictorContext(NamedTuple):
    model: LlamaModel
    context: Context


def wants_head(load: Load) -> bool:
    return bool(load.sizes.head) and load.task == "generation" and load.speculate and not load.draft


def head_refusal(load: Load, model: LlamaModel) -> str | None:
    """Why the file's head cannot run, as it would follow "because"."""
    assert load.sizes.head
    architecture, blocks = model.metadata("general.architecture"), len(load.sizes.head.blocks)
    if architecture not in _ARCHITECTURES:
        return f"none is supported for the architecture '{architecture}'"
    if blocks > 1:
        return f"it has {blocks} blocks, and only a head of one is supported"
    if architecture == "deepseek2":
        query_rank, split_keys, temperature = (
            float(model.metadata(f"deepseek2.attention.{key}") or 0)
            for key in ("q_lora_rank", "key_length_mla", "temperature_scale")
        )
        if not query_rank or not split_keys or temperature:
            return "llama.cpp runs none with this file's kind of attention"
    return None


def with_head(sizes: Sizes) -> Sizes:
    assert sizes.head
    return replace(sizes, layers=sizes.layers[: -len(sizes.head.blocks)] + sizes.head.blocks)


def head_memory(load: Load, dry_run: LlamaModel) -> ContextMemory:
    """The head's context, and the model's hidden states: those of a batch, and those kept."""
    memory = measure(dry_run, _settings(load), head.SHAPE)
    states = 4 * dry_run.dimensions * (BATCH_ROWS + head.KEPT_STATES)
    return memory._replace(host_compute=memory.host_compute + states)


def draft_model_bytes(load: Load, target: LlamaModel) -> int:
    """The memory of the draft model, if there is one. It must have the target's vocabulary."""
    if not load.draft:
        return 0
    with closing(LlamaModel(load.draft.path, repack=False, dry_run=True)) as draft:
        pieces = zip_longest(draft.vocabulary.all_pieces(), target.vocabulary.all_pieces())
        for token, pair in enumerate(pieces):
            # Models of one family pad their vocabularies to different sizes.
            own, other = (b"" if not p or p.startswith(b"[PAD") else p for p in pair)
            if own != other:
                raise Unservable(
                    f"{draft.path} cannot draft for {load.name}, because their vocabularies "
                    f"differ: token {token} is {own.decode(errors='replace')!r} in one and "
                    f"{other.decode(errors='replace')!r} in the other."
                )
        return load.draft.size + measure(draft, _settings(load), _draft_shape(load)).total


def open_context(
    load: Load, profile: Profile, target: LlamaModel, *, repack: bool
) -> PredictorContext | None:
    if profile.head:
        model, shape = target, head.SHAPE
    elif load.draft:
        card = profile.placement.companions
        placement = Placement(((card, _EVERY_LAYER),)) if card else ON_THE_CPU
        model, shape = LlamaModel(load.draft.path, placement, repack=repack), _draft_shape(load)
    else:
        return None
    return PredictorContext(model, Context(model, _settings(load), shape.slots, shape))


def predictor(
    load: Load, opened: PredictorContext, target: Context, prices: Prices | None
) -> Predictor:
    model, context = opened
    cost = prices.draft / prices.one_row if prices else _cost_on_cpu(load)
    if load.draft:
        return draft_model.DraftModel(
            context,
            min(context.vocabulary_size, target.vocabulary_size),
            cost,
            visible=min(load.context, model.trained_context or load.context, draft_model.VISIBLE),
            recurrent=model.recurrent,
        )
    assert load.profile
    # A cached prompt may come without its hidden states. Where drafts move the logits' last bits,
    # it gets the reply that it got cold only if the head reads no prompt at all.
    return head.Head(context, target, cost, reads_prompts=not load.profile.seed_caveat)


def step_bytes(sizes: Sizes) -> int:
    """What one row reads: every weight once, but only about an eighth of any experts."""
    unread = sum(block.size for block in sizes.head.blocks) if sizes.head else 0
    return max(sizes.total - unread - sizes.experts * 7 // 8, 1)


def _cost_on_cpu(load: Load) -> float:
    """A step costs what it reads."""
    if load.draft:
        read = load.draft.size
    else:
        assert load.sizes.head
        block = load.sizes.head.blocks[0]
        unread = load.sizes.head.tables + sum(block.experts.values()) * 7 // 8
        read = block.size - unread + load.sizes.output
    return read / step_bytes(load.sizes) + _OVERHEAD


def _settings(load: Load) -> Load:
    return replace(load, kv_type="f16", profile=None)


def _draft_shape(load: Load) -> ContextShape:
    cells = min(MOST_DRAFTING * load.context, draft_model.CELLS)
    return ContextShape(cells, MOST_DRAFTING, outputs=MOST_DRAFTING)
