"""The flags that say how models load. `serve`, `run` and `batch` take all, and `show` some."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from cortexlite.cli.options import ContextLength, CpuKernels, FlagGroup, Lenders, flag
from cortexlite.ipc import limits
from cortexlite.ipc.devices import device_names, endpoints, shares
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.loading import KVType, LoadOptions
from cortexlite.pool.machine import default_threads

Threads = Annotated[
    int | None,
    flag("--threads", "Default: the usable physical cores.", min=1, max=512, metavar="N"),
]
Devices = Annotated[
    str | None,
    flag(
        "--device",
        "The GPUs to use, as 'doctor' names them, or none. Default: as few as will do.",
        metavar="NAME,...",
    ),
]


@dataclass(kw_only=True)
class PlanFlags(FlagGroup):
    """Those that decide a model's size and place."""

    context: ContextLength = None
    gpu_layers: Annotated[
        str | None,
        flag("--gpu-layers", "Layers to put on the GPU. Default: auto.", metavar="auto|N"),
    ] = None
    device: Devices = None
    tensor_split: Annotated[
        str | None,
        flag(
            "--tensor-split",
            "Each GPU's share of the layers, such as 3,1. Default: by their free memory.",
            metavar="N,...",
        ),
    ] = None
    cpu_experts: Annotated[
        str | None,
        flag(
            "--cpu-experts",
            "Layers of a mixture whose experts stay on the CPU. Default: auto.",
            metavar="auto|all|N",
        ),
    ] = None
    slots: Annotated[
        int | None,
        flag(
            "--slots",
            "Sequences that a model runs at once. Default: up to 64, as memory allows.",
            min=1,
            max=limits.SLOTS,
            metavar="N",
        ),
    ] = None
    rpc: Lenders = None
    kv_cache: Annotated[
        KVType | None,
        flag("--kv-cache", "How the KV cache is stored. Default: f16."),
    ] = None
    kv_cells: Annotated[
        int,
        flag(
            "--kv-cells",
            "Tokens that all requests share. Default: the context, and 256 more.",
            min=0,
            metavar="N",
            show_default=False,
        ),
    ] = 0
    kernels: CpuKernels = "auto"
    threads: Threads = None
    speculate: Annotated[
        bool,
        flag(
            "--speculate/--no-speculate", "Draft tokens, from the prompt, a head or a draft model."
        ),
    ] = True

    def options(self) -> LoadOptions:
        every_layer = self.cpu_experts == "all"
        return LoadOptions(
            threads=self.threads or default_threads(),
            speculate=self.speculate,
            context=self.context,
            gpu_layers=_layers(self.gpu_layers, "--gpu-layers", "'auto'"),
            devices=device_names(self.device),
            tensor_split=shares(self.tensor_split, "--tensor-split"),
            cpu_experts="all"
            if every_layer
            else _layers(self.cpu_experts, "--cpu-experts", "'auto', 'all'"),
            slots=self.slots,
            lenders=endpoints(self.rpc or ""),
            kv_type=self.kv_cache,
            cells=self.kv_cells,
            kernels=self.kernels,
        )


@dataclass(kw_only=True)
class LoadFlags(PlanFlags):
    invocation: typer.Context
    draft: Annotated[
        str | None,
        flag("--draft", "A small model with the same vocabulary, to draft with.", metavar="MODEL"),
    ] = None
    cache_memory: Annotated[
        str | None,
        flag(
            "--cache-memory",
            "For each model's evicted prefixes and checkpoints. Default: up to 10% of memory.",
            metavar="SIZE",
        ),
    ] = None
    cache_dir: Annotated[
        Path | None,
        flag(
            "--cache-dir", "Keep prompts' state here, across unloads and restarts.", metavar="DIR"
        ),
    ] = None
    cache_dir_size: Annotated[
        str, flag("--cache-dir-size", "The most that it holds.", metavar="SIZE")
    ] = "20GB"
    memory: Annotated[
        str | None,
        flag(
            "--memory",
            "The budget for all models, such as 12GB. Default: 80% of memory, plus the GPUs'.",
            metavar="SIZE",
        ),
    ] = None

    def options(self) -> LoadOptions:
        return replace(
            super().options(),
            cache_memory=parse_size(self.cache_memory, "--cache-memory"),
            cache_dir=str(self.cache_dir.expanduser().absolute()) if self.cache_dir else None,
            cache_dir_size=parse_size(self.cache_dir_size, "--cache-dir-size") or 0,
        )

    def typed(self) -> dict[str, str]:
        """Those that were on the command line, by field, as arguments for another `serve`."""
        arguments = {}
        for field in fields(self):
            source = self.invocation.get_parameter_source(field.name)
            if source and source.name == "COMMANDLINE":
                name, value = field.name.replace("_", "-"), getattr(self, field.name)
                if isinstance(value, bool):
                    arguments[field.name] = f"--{name}" if value else f"--no-{name}"
                else:
                    arguments[field.name] = f"--{name}={value}"
        return arguments


def _layers(text: str | None, name: str, words: str) -> int | None:
    if not text or text == "auto":
        return None
    if not re.fullmatch(r"\d{1,9}", text):
        raise InvalidInput(f"{name} is '{text}'. Give {words} or a number from 0 up.")
    return int(text)


def parse_size(text: str | None, name: str) -> int | None:
    if text is None:
        return None
    if text.strip() == "0":
        return 0
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mgt])(i?)b?", text.strip().lower())
    if not found:
        raise InvalidInput(f"{name} is '{text}'. Give a size with its unit, such as 800MB or 12GB.")
    number, unit, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** {"m": 2, "g": 3, "t": 4}[unit])
