"""Reads Ollama's Modelfile, and its parameters, into a catalog entry's keys."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cortexlite.ipc.errors import InvalidInput, did_you_mean
from cortexlite.ipc.jobs import Sampling
from cortexlite.models.catalog import LOADING_KEYS, CatalogEntry, path_or_name
from cortexlite.models.catalog_file import Table, read_text
from cortexlite.models.gguf.header import role_of

_KEYS = {"num_ctx": "context", "num_predict": "max_tokens", "num_gpu": "gpu_layers"}
_OWN_TEMPLATE = "the model's own Jinja template is used"
_LEFT_OUT = {
    "TEMPLATE": f"it is written in Go's language, and {_OWN_TEMPLATE}",
    "RENDERER": _OWN_TEMPLATE,
    "PARSER": _OWN_TEMPLATE,
    "MESSAGE": "a catalog entry holds no example turns. Put them in SYSTEM",
    "LICENSE": "a catalog entry holds no licence",
    "REQUIRES": "it is about Ollama's version",
}
_INSTRUCTIONS = ("FROM", "SYSTEM", "PARAMETER", "ADAPTER", "DRAFT", *_LEFT_OUT)
_NAMED = ("PARAMETER", "MESSAGE")  # a name or a role comes before their value


class _Line(NamedTuple):
    number: int
    instruction: str
    name: str
    value: str


@dataclass
class Modelfile:
    source: str | None = None
    table: Table = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # a sentence for each line


def set_parameter(table: Table, name: str, value: Any) -> bool:
    """Put one of Ollama's parameters in an entry. False if a catalog has no key for it."""
    try:
        if name == "stop":
            stops = msgspec.convert({"stop": value}, CatalogEntry).stops
            table["stop"] = [*table.get("stop", []), *stops]
        elif name in _KEYS:
            number = msgspec.convert(value, int, strict=False)
            if number > 0 or (number == 0 and name == "num_gpu"):  # the others mean the default
                table[_KEYS[name]] = number
        elif name in Sampling.__struct_fields__:
            given = msgspec.convert({name: value}, Sampling, strict=False).given
            table["sampling"] = table.get("sampling", {}) | given
        else:
            return False
    except msgspec.ValidationError as error:
        problem = str(error).partition(" - at ")[0]
        raise InvalidInput(f"{name} cannot be {str(value)[:50]!r}: {problem}.", name) from None
    return True


def read(path: Path) -> Modelfile:
    found, lines = Modelfile(), list(_lines(path))
    has_adapter = any(line.instruction == "ADAPTER" for line in lines)
    for line in lines:
        try:
            why = _apply(found, line, path.parent, has_adapter=has_adapter)
        except InvalidInput as error:
            raise InvalidInput(f"{path}, line {line.number}: {error.message}") from None
        if why:
            what = f"{line.instruction} {line.name}".strip()
            found.left_out.append(f"{path}, line {line.number}: {what} is left out: {why}.")
    return found


def _apply(found: Modelfile, line: _Line, folder: Path, *, has_adapter: bool) -> str | None:
    """Returns why the line is left out, if it is."""
    _, instruction, name, value = line
    if instruction == "SYSTEM" or (instruction, name) == ("MESSAGE", "system"):
        found.table["system"] = value
    elif instruction == "PARAMETER":
        if has_adapter and _KEYS.get(name) in LOADING_KEYS:
            return "an adapter shares its base's worker, so set that on the base"
        if not set_parameter(found.table, name, value):
            return "a catalog entry has no such setting"
    elif instruction in _LEFT_OUT:
        return _LEFT_OUT[instruction]
    else:
        given = path_or_name(value, folder)
        is_projector = Path(given).is_absolute() and role_of(Path(given)) == "projector"
        key = "projector" if is_projector else instruction.lower()
        if key in found.table or (key == "from" and found.source):
            raise InvalidInput(f"There is an earlier {instruction}, and a model takes one.")
        if key == "from":
            found.source = given
        else:
            found.table[key] = given
    return None


def _lines(path: Path) -> Iterator[_Line]:
    """A value ends with its line or, if it opens with quotes, with a line that ends in them."""
    numbered = enumerate(read_text(path).split("\n"), 1)
    for number, text in numbered:
        if not text.strip() or text.strip().startswith("#"):
            continue
        where = f"{path}, line {number}"
        word, value = _first_word(text)
        if (instruction := word.upper()) not in _INSTRUCTIONS:
            near = did_you_mean(word, _INSTRUCTIONS) or ' Put a value of several lines in """.'
            raise InvalidInput(f"{where}: {word[:50]!a} is not an instruction.{near}")
        name, value = _first_word(value) if instruction in _NAMED else ("", value)
        if not value.strip():
            raise InvalidInput(f"{where}: {f'{instruction} {name}'.strip()} has no value.")
        if value.startswith(tuple("“”")):
            raise InvalidInput(f"{where}: use straight quotes, not curly ones.")
        quotes = '"""' if value.startswith('"""') else '"' if value.startswith('"') else ""
        parts = [value.removeprefix(quotes)]
        while not parts[-1].rstrip().endswith(quotes):
            if (following := next(numbered, None)) is None:
                raise InvalidInput(f"{where}: its {quotes} is never closed at the end of a line.")
            parts.append(following[1])
        yield _Line(
            number, instruction, name.lower(), "\n".join(parts).rstrip().removesuffix(quotes)
        )


def _first_word(text: str) -> tuple[str, str]:
    word, *rest = re.split(r"\s+", text.lstrip(), maxsplit=1)
    return word, "".join(rest)
