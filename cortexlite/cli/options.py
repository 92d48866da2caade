"""Flags that several commands share. Each flag has a CORTEXLITE_* variable."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, isclass, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from cortexlite.ipc.loading import Kernels
from cortexlite.models.library import Library


class FlagGroup:
    """Flags that travel together. They are the parameters of a subclass's constructor."""


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer should see it: each FlagGroup parameter becomes the group's flags."""
    groups: dict[str, type[FlagGroup]] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if isclass(parameter.annotation) and issubclass(parameter.annotation, FlagGroup):
            groups[name] = parameter.annotation
            parameters += signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def expanded(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{k: arguments.pop(k) for k in signature(group).parameters})
        command(**arguments)

    expanded.__signature__ = Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    return expanded


def flag(name: str, help: str, **settings: Any) -> Any:
    variable = "CORTEXLITE_" + name.partition("/")[0].removeprefix("--").upper().replace("-", "_")
    return typer.Option(name, help=help, envvar=variable, show_envvar=False, **settings)


def _model_names(incomplete: str) -> list[str]:
    library = Library()
    names = {*library.catalog, *(model.name for model in library.installed())}
    return sorted(name for name in names if name.startswith(incomplete))


def model_argument(help: str, **settings: Any) -> Any:
    return typer.Argument(help=help, autocompletion=_model_names, show_default=False, **settings)


Catalogs = Annotated[
    list[Path] | None, flag("--catalog", "A models.toml to add to the catalog.", metavar="FILE")
]
Folders = Annotated[
    list[Path] | None,
    flag("--models-dir", "A folder of GGUF files or checkpoints, to use in place.", metavar="DIR"),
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
    Kernels,
    flag(
        "--kernels", "The CPU kernels: the fastest, llama.cpp's, or ours for one instruction set."
    ),
]
Lenders = Annotated[
    str | None,
    flag("--rpc", "Also use the devices that 'cortexlite lend' offers.", metavar="HOST:PORT,..."),
]

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 3928
