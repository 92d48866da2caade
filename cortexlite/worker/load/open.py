"""Puts a model on its devices and builds the runner that serves it."""

from pathlib import Path

from cortexlite.ipc.devices import Placement
from cortexlite.ipc.loading import Build, Load, Prices, Probe, Profile, Ready
from cortexlite.worker.engine.kv.disk import CacheFolder
from cortexlite.worker.engine.packer import CARD_PACK, CPU_PACK
from cortexlite.worker.engine.speculation.draft_model import DraftModel
from cortexlite.worker.engine.step_budget import LLAMA_CPU, OUR_CPU, on_cards
from cortexlite.worker.input.image_encoder import ImageEncoder
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.kernels.choice import KernelChoice, choose
from cortexlite.worker.kernels.library import KernelPositions
from cortexlite.worker.llama import devices
from cortexlite.worker.llama.backend import features
from cortexlite.worker.llama.context import Context
from cortexlite.worker.llama.model import ON_THE_CPU, LlamaModel
from cortexlite.worker.llama.projector import Projector
from cortexlite.worker.load.cache_key import cache_key
from cortexlite.worker.load.cards import unused_cards
from cortexlite.worker.load.measure import draft_load
from cortexlite.worker.load.prices import measure_prices, warm_up
from cortexlite.worker.tasks.embed import EmbeddingRunner, RerankRunner
from cortexlite.worker.tasks.generate import GenerationRunner
from cortexlite.worker.tasks.runner import Emit, Runner

_EVERY_LAYER = 999
_ANY_CELLS = 2**31 - 1
_DRAFT_OVERHEAD = 0.03  # of a draft model's step on the CPU, beyond its share of the weights


def describe_build(probe: Probe) -> Build:
    kernels = choose(probe.kernels)
    with devices.borrowing(probe.lenders):
        gpus = devices.describe(devices.gpu_names())
    return Build(features(), gpus, unused_cards(), kernels.name, kernels.fallback)


def load_runner(load: Load, emit: Emit) -> tuple[Runner, PromptBuilder, Ready]:
    profile = load.profile
    assert profile
    load.context, load.cells = profile.max_length, profile.cells
    kernels = choose(load.kernels)
    # A card cannot take up weights that llama.cpp has repacked for the CPU.
    repack = kernels.repacks(load.weights) and not profile.cards
    with devices.borrowing(load.lenders if profile.cards else []):
        model = LlamaModel(load.path, profile.placement, repack=repack, metadata=_rope(load))
    prompt_builder = PromptBuilder(model, load, _image_encoder(load, model, kernels))
    runner: Runner
    prices = None
    with kernels.in_use():
        if load.task == "generation":
            runner, prices = _generation_runner(load, profile, model, kernels, prompt_builder, emit)
        else:
            kind = EmbeddingRunner if load.task == "embedding" else RerankRunner
            runner = kind(model, load, emit, CARD_PACK if profile.cards else CPU_PACK)
    devices.exit_with_lenders([card.device for card in profile.cards])
    ready = Ready(
        device=profile.where,
        why=profile.why,
        context=load.context,
        tokenizer=prompt_builder.describe(),
        kernels=kernels.name,
        fallback=kernels.fallback,
        slots=profile.slots,
        prices=prices,
    )
    return runner, prompt_builder, ready


def _rope(load: Load) -> dict[str, int]:
    """Metadata that keeps a short context's rotation, since llama.cpp picks one by the KV cells."""
    if load.long_rope and load.context <= load.long_rope.short_context:
        return {load.long_rope.key: _ANY_CELLS}
    return {}


def _generation_runner(
    load: Load,
    profile: Profile,
    model: LlamaModel,
    kernels: KernelChoice,
    prompt_builder: PromptBuilder,
    emit: Emit,
) -> tuple[Runner, Prices | None]:
    small = _draft_weights(load, profile, kernels)
    draft_context = Context(small, draft_load(load), slots=1) if small else None
    context = Context(model, load, profile.slots)
    context.places = KernelPositions(kernels.library) if kernels.library else None
    prices = None
    if profile.cards:
        warm_up(context)
        prices = load.prices or measure_prices(context, draft_context, profile)
        step_budget = on_cards(prices, profile)
    else:
        step_budget = OUR_CPU if kernels.library else LLAMA_CPU
    draft = None
    if small and draft_context:
        cost = prices.draft / prices.one_row if prices else _draft_cost_on_cpu(load)
        vocabulary = min(small.vocabulary.size, model.vocabulary.size)
        draft = DraftModel(draft_context, vocabulary, cost, recurrent=small.recurrent)
    disk = None
    if load.cache_dir:
        key = cache_key(load, profile, kernels, skips_idle_cells=context.skips_idle_cells)
        disk = CacheFolder(Path(load.cache_dir), load.cache_dir_size, key)
    runner = GenerationRunner(model, context, load, prompt_builder, emit, step_budget, disk, draft)
    return runner, prices


def _image_encoder(load: Load, model: LlamaModel, kernels: KernelChoice) -> ImageEncoder | None:
    def open_projector() -> Projector:
        assert load.projector
        with kernels.in_use():
            return Projector(load.projector.path, model, load.threads)

    image_encoder = ImageEncoder(open_projector) if load.projector else None
    if image_encoder and load.needs_projector:
        _ = image_encoder.projector  # opened now, so that a bad one fails the load
    return image_encoder


def _draft_weights(load: Load, profile: Profile, kernels: KernelChoice) -> LlamaModel | None:
    if not load.draft:
        return None
    card = profile.placement.companions
    placement = Placement(((card, _EVERY_LAYER),)) if card else ON_THE_CPU
    return LlamaModel(load.draft.path, placement, repack=not kernels.library)


def _draft_cost_on_cpu(load: Load) -> float:
    """A step costs what it reads: every weight once, but only about an eighth of any experts."""
    assert load.draft
    return load.draft.size / (load.sizes.total - load.sizes.experts * 7 // 8) + _DRAFT_OVERHEAD
