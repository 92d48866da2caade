"""The flags that say how models load. `serve`, `run` and `batch` all take these."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import typer

from cortexlite.cli.options import ContextLength, CpuKernels, FlagGroup, flag
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.loading import KVType, LoadOptions
from cortexlite.pool.machine import default_threads


@dataclass
class LoadFlags(FlagGroup):
    invocation: typer.Context
    context: ContextLength = None
    draft: Annotated[
        str | None,
        flag("--draft", "A small model with the same vocabulary, to draft with.", metavar="MODEL"),
    ] = None
    gpu_layers: Annotated[
        str | None,
        flag("--gpu-layers", "Layers to put on the GPU. Default: auto.", metavar="auto|N"),
    ] = None
    threads: Annotated[
        int | None,
        flag("--threads", "Default: the usable physical cores.", min=1, max=512, metavar="N"),
    ] = None
    kv_cache: Annotated[
        KVType | None,
        flag("--kv-cache", "How the KV cache is stored. Default: f16."),
    ] = None
    kv_cells: Annotated[
        int,
        flag(
            "--kv-cells",
            "Tokens that all requests share, if more than the context.",
            min=0,
            metavar="N",
            show_default=False,
        ),
    ] = 0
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
    speculate: Annotated[
        bool, flag("--speculate/--no-speculate", "Draft tokens, by prompt lookup or a draft model.")
    ] = True
    kernels: CpuKernels = "auto"
    memory: Annotated[
        str | None,
        flag(
            "--memory",
            "The budget for all models, such as 12GB. Default: 80% of memory, plus the GPUs'.",
            metavar="SIZE",
        ),
    ] = None

    def options(self) -> LoadOptions:
        return LoadOptions(
            threads=self.threads or default_threads(),
            context=self.context,
            gpu_layers=_layers(self.gpu_layers or "auto"),
            kv_type=self.kv_cache,
            speculate=self.speculate,
            kernels=self.kernels,
            cells=self.kv_cells,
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


def _layers(text: str) -> int | None:
    if not re.fullmatch(r"auto|\d{1,9}", text):
        raise InvalidInput(f"--gpu-layers is '{text}'. Give 'auto' or a number from 0 up.")
    return None if text == "auto" else int(text)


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
