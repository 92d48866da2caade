"""Puts a model on its devices and builds the runner that serves it."""

from pathlib import Path

from cortexlite.ipc.loading import Build, Load, Prices, Probe, Profile, Race, Ready
from cortexlite.worker.engine.kv.disk import CacheFolder
from cortexlite.worker.engine.packer import CARD_PACK, CPU_PACK
from cortexlite.worker.engine.step_budget import on_cards, on_cpu
from cortexlite.worker.input.media_encoder import MediaEncoder
from cortexlite.worker.input.prompts import PromptBuilder
from cortexlite.worker.kernels.choice import KernelChoice, choose
from cortexlite.worker.kernels.library import KernelPositions
from cortexlite.worker.kernels.race import machine
from cortexlite.worker.llama import devices
from cortexlite.worker.llama.backend import features
from cortexlite.worker.llama.context import Context
from cortexlite.worker.llama.model import LlamaModel
from cortexlite.worker.llama.projector import Projector
from cortexlite.worker.load import predictors
from cortexlite.worker.load.cache_key import cache_key
from cortexlite.worker.load.cards import unused_cards, usable
from cortexlite.worker.load.prices import measure_prices, warm_up
from cortexlite.worker.tasks.embed import EmbeddingRunner, RerankRunner
from cortexlite.worker.tasks.generate import GenerationRunner
from cortexlite.worker.tasks.runner import Emit, Runner

_ANY_CELLS = 2**31 - 1


def describe_build(probe: Probe) -> Build:
    kernels = choose(probe.kernels)
    with devices.borrowing(probe.lenders):
        gpus = devices.describe(devices.gpu_names())
    here = machine(kernels.library) if kernels.library else None
    races = [race for race in probe.races if race.machine == here]
    names = [card.name for card in usable(gpus)]
    return Build(features(), gpus, unused_cards(), kernels.name, kernels.fallback, races, names)


def load_runner(load: Load, emit: Emit) -> tuple[Runner, PromptBuilder, Ready]:
    profile = load.profile
    assert profile
    load.context, load.cells = profile.max_length, profile.cells
    kernels = choose(load.kernels)
    lost = profile.lost_race
    # Neither our kernels nor a card can read weights that llama.cpp has repacked for its own.
    repack = bool(lost and lost.layout) or not (kernels.library or profile.cards)
    with devices.borrowing(load.lenders if profile.cards else []):
        model = LlamaModel(
            load.path, profile.placement, repack=repack, head=profile.head, metadata=_rope(load)
        )
    prompt_builder = PromptBuilder(model, load, _media_encoder(load, model, kernels))
    runner: Runner
    prices = None
    if load.task == "generation":
        prompt_builder.prepare_for_chats()
        runner, prices = _generation_runner(load, profile, model, kernels, prompt_builder, emit)
    else:
        kind = EmbeddingRunner if load.task == "embedding" else RerankRunner
        with kernels.in_use(but_for=lost.kind if lost else None):
            runner = kind(model, load, emit, CARD_PACK if profile.cards else CPU_PACK)
    devices.exit_with_lenders([card.device for card in profile.cards])
    ready = Ready(
        device=profile.where,
        why=profile.why,
        context=load.context,
        tokenizer=prompt_builder.describe(),
        kernels=_kernels_in_words(kernels, lost),
        fallback=kernels.fallback,
        slots=profile.slots,
        prices=prices,
        why_no_head=profile.why_no_head,
    )
    return runner, prompt_builder, ready


def _kernels_in_words(kernels: KernelChoice, lost: Race | None) -> str:
    if not lost:
        return kernels.name
    theirs = "repacked" if lost.layout else lost.kind
    return f"{kernels.name} and llama.cpp's {theirs}"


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
    # The model's own context is made last, since that is the one whose positions are kept.
    with kernels.in_use():
        drafting = predictors.open_context(load, profile, model, repack=not kernels.library)
    with kernels.in_use(but_for=profile.lost_race.kind if profile.lost_race else None):
        context = Context(model, load, profile.slots)
    context.places = KernelPositions(kernels.library) if kernels.library else None
    prices = None
    if profile.cards:
        warm_up(context)
        prices = load.prices or measure_prices(
            context, drafting.context if drafting else None, profile
        )
        step_budget = on_cards(prices, profile)
    else:
        step_bytes = predictors.step_bytes(load.sizes)
        our_products = bool(kernels.library) and not profile.llama_products
        step_budget = on_cpu(profile, step_bytes, our_kernels=our_products)
    predictor = predictors.predictor(load, drafting, context, prices) if drafting else None
    disk = None
    if load.cache_dir:
        key = cache_key(load, profile, kernels, skips_idle_cells=context.skips_idle_cells)
        disk = CacheFolder(Path(load.cache_dir), load.cache_dir_size, key)
    runner = GenerationRunner(
        model, context, load, prompt_builder, emit, step_budget, disk, predictor
    )
    return runner, prices


def _media_encoder(load: Load, model: LlamaModel, kernels: KernelChoice) -> MediaEncoder | None:
    def open_projector() -> Projector:
        assert load.projector
        with kernels.in_use():
            return Projector(load.projector.path, model, load.threads)

    media_encoder = MediaEncoder(open_projector) if load.projector else None
    if media_encoder and load.needs_projector:
        media_encoder.projector()  # opened now, so that a bad one fails the load
    return media_encoder
