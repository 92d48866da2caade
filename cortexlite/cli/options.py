"""Flags that several commands share. Each flag has a CORTEXLITE_* variable."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from cortexlite.models.library import Library


def flag(name: str, help: str, **settings: Any) -> Any:
    variable = "CORTEXLITE_" + name.partition("/")[0].removeprefix("--").upper().replace("-", "_")
    return typer.Option(name, help=help, envvar=variable, show_envvar=False, **settings)


def open_library(catalogs: list[Path] | None, folders: list[Path] | None) -> "Library":
    from cortexlite.models.library import Library

    return Library(catalogs or (), folders or ())


def loading_flags(invocation: typer.Context) -> dict[str, str]:
    """Those of a command's flags that say how to load a model, if they were typed, for `serve`."""
    names = ["context", "draft", "gpu_layers", "threads", "kv_cache", "kv_cells", "kernels"]
    names += ["cache_memory", "cache_dir", "cache_dir_size", "memory", "speculate"]
    sources = {name: invocation.get_parameter_source(name) for name in names}
    typed = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
    flags = {name: f"--{name.replace('_', '-')}={invocation.params[name]}" for name in typed}
    if "speculate" in flags:
        flags["speculate"] = "--speculate" if invocation.params["speculate"] else "--no-speculate"
    return flags


def _model_names(incomplete: str) -> list[str]:
    library = open_library(None, None)
    names = {*library.catalog, *(model.name for model in library.installed())}
    return sorted(name for name in names if name.startswith(incomplete))


def model_argument(help: str, **settings: Any) -> Any:
    return typer.Argument(help=help, autocompletion=_model_names, show_default=False, **settings)


Catalogs = Annotated[
    list[Path] | None, flag("--catalog", "A models.toml to add to the catalog.", metavar="FILE")
]
Folders = Annotated[
    list[Path] | None,
    flag("--models-dir", "A folder of GGUF files to use in place.", metavar="DIR"),
]
AsJson = Annotated[bool, flag("--json", "Print JSON, for programs.")]
Host = Annotated[str, flag("--host", "The server's address.")]
Port = Annotated[int, flag("--port", "The server's port.", min=0, max=65535)]
ApiKey = Annotated[str | None, flag("--api-key", "The key that clients must send.", metavar="KEY")]
ContextLength = Annotated[
    int | None,
    flag("--context", "Tokens of context, up to each model's trained length.", min=2, metavar="N"),
]
CpuKernels = Annotated[
    Literal["auto", "llama", "avx2", "avxvnni", "avx512bw", "avx512"],
    flag("--kernels", "The CPU kernels: our best, llama.cpp's, or ours for one instruction set."),
]
GpuLayers = Annotated[
    str | None, flag("--gpu-layers", "Layers to put on the GPU. Default: auto.", metavar="auto|N")
]
Threads = Annotated[
    int | None,
    flag("--threads", "Default: the usable physical cores.", min=1, max=512, metavar="N"),
]
KVCache = Annotated[
    Literal["f16", "q8_0", "q4_0"] | None,
    flag("--kv-cache", "How the KV cache is stored. Default: f16."),
]
KVCells = Annotated[
    int,
    flag(
        "--kv-cells",
        "Tokens that all requests share, if more than the context.",
        min=0,
        metavar="N",
        show_default=False,
    ),
]
CacheMemory = Annotated[
    str | None,
    flag(
        "--cache-memory",
        "For each model's evicted prefixes and checkpoints. Default: up to 10% of memory.",
        metavar="SIZE",
    ),
]
CacheDir = Annotated[
    Path | None,
    flag("--cache-dir", "Keep prompts' state here, across unloads and restarts.", metavar="DIR"),
]
CacheDirSize = Annotated[str, flag("--cache-dir-size", "The most that it holds.", metavar="SIZE")]
Speculate = Annotated[
    bool, flag("--speculate/--no-speculate", "Draft tokens, by prompt lookup or a draft model.")
]
Draft = Annotated[
    str | None,
    flag("--draft", "A small model with the same vocabulary, to draft with.", metavar="MODEL"),
]
Memory = Annotated[
    str | None,
    flag(
        "--memory",
        "The budget for all models, such as 12GB. Default: 80% of memory, plus the GPUs'.",
        metavar="SIZE",
    ),
]

DEFAULT_CACHE_DIR_SIZE = "20GB"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 3928
