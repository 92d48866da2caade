"""cortexlite create: a model of your own, from a checkpoint, a file or another model."""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from cortexlite.cli.models import summary
from cortexlite.cli.options import AsJson, Catalogs, Folders
from cortexlite.cli.output import print_result, progress_bars, say
from cortexlite.cli.remote import Remote
from cortexlite.ipc.errors import InvalidInput
from cortexlite.ipc.jobs import Sampling
from cortexlite.models import creation, modelfile
from cortexlite.models.catalog import PATH_KEYS, path_or_name
from cortexlite.models.catalog_file import Table, read_text
from cortexlite.models.library import Library
from cortexlite.models.model import Model
from cortexlite.models.resolve import only_model
from cortexlite.models.upkeep.health import in_models

_DEFAULT_FILE = Path("Modelfile")


def _option(name: str, metavar: str, help: str, *short: str) -> Any:
    """These describe one model, so no variable sets them."""
    return typer.Option(*short, name, help=help, metavar=metavar)


def create(
    name: Annotated[str, typer.Argument(help="The new model's name.", show_default=False)],
    source: Annotated[
        str | None,
        _option("--from", "SOURCE", "A checkpoint folder, a GGUF file, a model or a repo."),
    ] = None,
    file: Annotated[
        Path | None,
        _option(
            "--file", "FILE", "An Ollama Modelfile. Default: ./Modelfile, without --from.", "-f"
        ),
    ] = None,
    quantize: Annotated[
        str | None, _option("--quantize", "TYPE", "Quantise it, such as to Q4_K_M.", "-q")
    ] = None,
    system: Annotated[str | None, _option("--system", "TEXT", "Its system prompt.")] = None,
    context: Annotated[int | None, _option("--context", "N", "Its context, in tokens.")] = None,
    temperature: Annotated[float | None, _option("--temperature", "N", "0 is greedy.")] = None,
    settings: Annotated[
        list[str] | None,
        _option("--set", "KEY=VALUE", "Any other catalog key, such as top_k=20 or adapter=./lora."),
    ] = None,
    catalog: Catalogs = None,
    models_dir: Folders = None,
    as_json: AsJson = False,
    *,
    remote: Remote,
) -> None:
    """Make a model under a name of your own, with its settings. 'rm' removes it."""
    if not (source or file or _DEFAULT_FILE.exists()):
        raise InvalidInput("Give --from SOURCE, or -f with a Modelfile.")
    read = modelfile.read(file or _DEFAULT_FILE) if file or not source else modelfile.Modelfile()
    if not (source := source or read.source):
        raise InvalidInput(f"{file or _DEFAULT_FILE} has no FROM line. Add one, or give --from.")
    table = read.table
    for key, value in {"system": system, "context": context, "temperature": temperature}.items():
        if value is not None:
            _set(table, key, value)
    for setting in settings or []:
        _set(table, *_parse(setting))
    library = Library(catalog, models_dir)
    name = creation.free_name(library, name)  # before any download
    with progress_bars() as report:
        # A checkpoint at a path is converted once, into the new model's own folder.
        resolver = library.resolver(None if library.is_path(source) else report)
        found = library.resolver().as_listed(only_model(library.obtain(source, resolver), source))
        model = creation.create(library, name, found, table, quantize, report)
    for line in [*read.left_out, *(f.text for f in in_models(library.catalog, [model]))]:
        say(line)
    remote.offer(model.name)
    outcome = f"Created {model.name}. {_where(model, library)}"
    print_result(summary(model), outcome, as_json=as_json)


def _parse(setting: str) -> tuple[str, Any]:
    """A value is text if its key takes text, and else TOML, as it would be in models.toml."""
    key, equals, text = setting.partition("=")
    key = key.strip().replace("-", "_").removeprefix("sampling.")
    if not equals or key in ("source", "base", "created"):
        raise InvalidInput(f"--set is {setting!r}. Give KEY=VALUE, and the source with --from.")
    if key in PATH_KEYS:
        return key, path_or_name(text, Path())
    if key == "template" and "{" not in text:
        return key, read_text(Path(text))
    if key not in ("system", "description", "template"):
        with suppress(tomllib.TOMLDecodeError):
            return key, tomllib.loads(f"value = {text}")["value"]
    return key, [text] if key == "aliases" else text


def _set(table: Table, key: str, value: Any) -> None:
    if key in Sampling.__struct_fields__:
        table["sampling"] = table.get("sampling", {}) | {key: value}
    else:
        table[key] = value


def _where(model: Model, library: Library) -> str:
    if creation.own_folder(library, model.name):
        return f"It has its own weights, in {model.files[0]}"
    if model.base and (model.base.name in library.catalog or model.repo or model.app):
        return f"It shares the weights of {model.base.name}."
    return f"It uses {model.files[0]} where it lies, so keep that file."
