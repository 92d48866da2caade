"""The command table, and how a failure reaches the terminal."""

import io
import os
import sys
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cortexlite import __version__
from cortexlite.cli import (
    batch,
    connect,
    create,
    doctor,
    help_topics,
    lend,
    models,
    remote,
    remove,
    run,
    search,
    serve,
    storage,
)
from cortexlite.cli.options import with_flag_groups
from cortexlite.cli.output import printable
from cortexlite.ipc.errors import CortexliteError, InvalidInput

if TYPE_CHECKING:
    from cortexlite.pool.head_start import HeadStart

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_AUTOMATIC = "Leave it out, since that is automatic"
_LLAMA_SERVER = {
    ("-m", "--model", "-hf", "--hf-repo"): "Give the model with no flag before it",
    ("-c", "--ctx-size"): "Use --context",
    ("-ngl", "--n-gpu-layers"): "Use --gpu-layers",
    ("-dev", "-mg", "--main-gpu"): "Use --device",
    ("-ts",): "Use --tensor-split",
    ("-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe"): "Use --cpu-experts",
    ("-np", "--parallel"): "Use --slots, or leave it out",
    ("-t",): "Use --threads",
    ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"): "Use --kv-cache",
    ("-md", "--model-draft"): "Use --draft",
    ("-a", "--alias"): "Name a model as NAME=MODEL",
    ("--lora", "--lora-scaled"): "Use --adapter",
    ("--mmproj",): "A projector beside the model is found, or the catalog's 'projector' names one",
    ("--jinja", "-fa", "--flash-attn"): _AUTOMATIC,
    ("--embedding", "--embeddings"): _AUTOMATIC,
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cortexlite {__version__}")
        raise typer.Exit


@app.callback()
def cortexlite(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A local OpenAI-compatible server for GGUF models."""


_COMMANDS: dict[str, Callable[..., None]] = {
    "serve": serve.serve,
    "run": run.run,
    "search": search.search,
    "pull": models.pull,
    "list": models.list_models,
    "ls": models.list_models,
    "add": models.add,
    "create": create.create,
    "show": models.show,
    "rm": remove.rm,
    "clean": storage.clean,
    "ps": remote.ps,
    "stop": remote.stop,
    "lend": lend.lend,
    "batch": batch.batch,
    "connect": connect.connect,
    "doctor": doctor.doctor,
    "help": help_topics.help_with,
}
for name, command in _COMMANDS.items():
    app.command(name, hidden=name == "ls")(with_flag_groups(command))


def _redirect_llama_server_flags(arguments: list[str]) -> None:
    if arguments and (arguments[0] in ("serve", "run") or arguments[0].startswith("-")):
        for argument in takewhile(lambda argument: argument != "--", arguments):
            for flags, ours in _LLAMA_SERVER.items():
                if (flag := argument.partition("=")[0]) in flags:
                    raise InvalidInput(
                        f"{flag} is llama-server's flag. {ours}: see 'cortexlite serve -h'."
                    )


def _set_up_output() -> None:
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if not isinstance(stream, io.TextIOWrapper):
            continue
        if sys.platform == "win32" and not stream.isatty():
            # A pipe or a file gets the same bytes as elsewhere, not the ANSI code page and CRLF.
            encoding = stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8"
            stream.reconfigure(encoding=encoding, newline="\n")
        stream.reconfigure(errors=errors)  # its encoding may lack a model's characters


def _arguments() -> list[str]:
    """On Windows, Typer would expand `*`, `?`, `$` and `%` in each, even in a prompt or a key.

    Only a leading `~`, which those shells leave as it is, is expanded here.
    """
    given = sys.argv[1:]
    if sys.platform == "win32":
        return [str(Path(a).expanduser()) if a.startswith(("~/", "~\\")) else a for a in given]
    return given


def main(head_start: "HeadStart | None") -> None:
    _set_up_output()
    arguments = _arguments()
    try:
        _redirect_llama_server_flags(arguments)
        app(arguments, prog_name="cortexlite", obj=head_start)
    except CortexliteError as error:
        sys.exit(f"Error: {printable(' '.join(error.message.splitlines()))}")
