"""How models write values: in JSON, in Python's syntax or in Gemma's. All are read to JSON."""

import json
from contextlib import suppress
from dataclasses import dataclass

from cortexlite.worker.output.scanner import DEPTH_CHANGE, Reading, Scanner

GEMMA_QUOTE = '<|"|>'
BARE_KEY = r"""[^,:=\[\]{}()'"<\s](?:[^,:=\[\]{}()'"<\n]*[^,:=\[\]{}()'"<\s])?"""
ESCAPE = r"""\\([\\'"/bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-cefA-CEF][0-9a-fA-F]{3})"""
# The groups: an opening quote, punctuation, a bare word, and the punctuation after that word.
_TOKEN = rf"""\s*(?:(<\|"\|>|['"])|([\[\]{{}}(),:=])|({BARE_KEY})\s*(?=([,:=\]}})])))"""
_PUNCTUATION = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": "}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Notation:
    quote: str = '"'  # around its strings. The parser reads JSON's strings too.
    spaced: bool = True  # whether the model may choose its own white space
    bare_keys: bool = False  # whether keys have no quotes
    keywords: bool = False  # whether the outermost object is `(key=value)`


JSON = Notation(spaced=False)
SPACED_JSON = Notation()
PYTHON = Notation("'", keywords=True)
GEMMA = Notation(GEMMA_QUOTE, bare_keys=True)


def read_value(scanner: Scanner) -> Reading[None]:
    """Emit the next object or array as JSON arguments, in whichever notation it is."""
    depth = 0
    while True:
        quote, mark, word, after = (yield from scanner.match(_TOKEN)).groups()
        if quote:
            yield from _read_string(scanner, quote)
        elif mark:
            scanner.emit("arguments", _PUNCTUATION.get(mark, mark))
            depth += DEPTH_CHANGE.get(mark, 0)
        elif after in ":=":  # the word is a key
            scanner.emit("arguments", f'"{escape(word)}"')
        else:
            scanner.emit("arguments", _PYTHON_CONSTANTS.get(word, word))
        if depth <= 0:
            return


def as_json(text: str) -> str:
    """One whole value, which may be in Python's notation, as JSON."""
    parts = Scanner(read_value).feed(f"[{text}]", last=True)
    return "".join(piece for _, piece in parts)[1:-1]


def parse_arguments(text: str) -> dict[str, object]:
    """A past call's arguments. Empty if they are not a JSON object, as when a limit cut them."""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    return {}


def escape(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _read_string(scanner: Scanner, quote: str) -> Reading[None]:
    def send(text: str) -> None:
        scanner.emit("arguments", escape(text))

    scanner.emit("arguments", '"')
    ends = [quote] if quote == GEMMA_QUOTE else [quote, "\\"]
    while (yield from scanner.stream_until(send, *ends)) != quote:
        # What follows a backslash. JSON has neither \' nor \x.
        code = (yield from scanner.match("x..|u....|[^xu]"))[0]
        scanner.emit("arguments", code if code == "'" else "\\" + code.replace("x", "u00"))
    scanner.emit("arguments", '"')
