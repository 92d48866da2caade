"""Says which loads may share the files in --cache-dir: those that compute the same KV cells."""

from msgspec.structs import asdict

from cortexlite.ipc.loading import Load, Profile
from cortexlite.worker.kernels.choice import KernelChoice
from cortexlite.worker.llama.backend import features, versions

# Every other field of a `Load` is in the key, so a new one is safe until it is listed here.
_SHAPE_NO_CELL = {
    "name",
    "threads",
    "speculate",
    "draft",
    "prices",
    "cache_memory",
    "cache_dir",
    "cache_dir_size",
    "cells",
    "slots",
    # These only lead to the profile, whose outcome is in the key.
    "profile",
    "fixed_context",
    "least_context",
    "budget",
    "budget_adds_gpus",
    "neighbours",
    "most_on_cards",
    "races",
    "race_lock",
}


def cache_key(
    load: Load, profile: Profile, kernels: KernelChoice, *, skips_idle_cells: bool
) -> str:
    settings = {name: value for name, value in asdict(load).items() if name not in _SHAPE_NO_CELL}
    place = profile.placement, [card.description for card in profile.cards], profile.micro_batch
    build = (
        versions(),
        features(),
        kernels.library and kernels.library.digest,
        profile.llama_products,
    )
    return repr((settings, place, build, skips_idle_cells))
