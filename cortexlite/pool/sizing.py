"""Builds the `Load` that a worker is sent, from the flags, the catalog and the model's header."""

from typing import Any

from msgspec.structs import asdict

from cortexlite.ipc import limits
from cortexlite.ipc.devices import device_names, shares
from cortexlite.ipc.errors import Unservable
from cortexlite.ipc.loading import Load, LoadOptions, LongRope
from cortexlite.models.gguf.companions import companion
from cortexlite.models.gguf.header import Header
from cortexlite.models.model import Model
from cortexlite.pool import races
from cortexlite.pool.machine import total_memory

MEMORY_SHARE = 0.8  # of the machine's memory, as the default budget


def wanted_context(model: Model, asked: int | None, least: int = 0) -> int:
    usual = limits.USUAL_CONTEXT if model.header.task == "generation" else limits.POOLED_CONTEXT
    context = asked or model.entry.context or max(usual, least)
    return min(context, model.header.number("context_length") or context)


def describe_load(
    model: Model, options: LoadOptions, budget: int | None, least_context: int = 0
) -> Load:
    """A flag overrides the catalog's setting, and either overrides `least_context`."""
    header, entry = model.header, model.entry
    projector, why_no_projector, draft = None, "", model.usable_draft
    try:
        projector = model.projector
    except Unservable as error:
        why_no_projector = error.message
    settled: dict[str, Any] = {
        "context": wanted_context(model, options.context, least_context),
        "gpu_layers": _setting(options.gpu_layers, entry.gpu_layers),
        "devices": _setting(options.devices, device_names(entry.device)),
        "tensor_split": _setting(
            options.tensor_split, shares(entry.tensor_split, "'tensor_split'")
        ),
        "cpu_experts": _setting(options.cpu_experts, entry.cpu_experts),
        "slots": _setting(options.slots, entry.slots),
        "kv_type": options.kv_type or entry.kv_cache or "f16",
        "cells": options.cells if header.task == "generation" else 0,
        "cache_memory": 0,  # the pool sets it, once it knows what memory is spare
    }
    return Load(
        **asdict(options) | settled,
        path=str(model.files[0]),
        name=model.name,
        task=header.task,
        fixed_context=bool(options.context or model.entry.context),
        least_context=least_context,
        budget=int(MEMORY_SHARE * total_memory()) if budget is None else budget,
        budget_adds_gpus=budget is None,
        races=races.recall(),
        weights=header.weights,
        sizes=model.sizes,
        identity=model.identity,
        long_rope=_long_rope(header),
        projector=companion(projector) if projector else None,
        media=model.media,
        needs_projector=bool(entry.projector and projector),
        why_no_projector=why_no_projector,
        draft=companion(*draft.files) if draft and options.speculate else None,
    )


def _long_rope(header: Header) -> LongRope | None:
    if "rope_factors_long.weight" not in header.tensors:
        return None
    key = "rope.scaling.original_context_length"
    short_context = header.number(key, default=header.number("context_length"))
    return LongRope(short_context, f"{header.architecture}.{key}")


def _setting(flag: object, in_catalog: object) -> object:
    if flag is not None:
        return flag
    return None if in_catalog == "auto" else in_catalog


def cache_memory(options: LoadOptions, spare: int, state_bytes: int) -> int:
    """The checkpoint store's size: a tenth of RAM if the budget allows, and at least one chat's."""
    if options.cache_memory is not None:
        return options.cache_memory
    return max(min(total_memory() // 10, spare), 3 * state_bytes)
