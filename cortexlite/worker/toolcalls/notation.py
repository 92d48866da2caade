"""The ways that models spell values: JSON, and two near relatives of it."""

import json
from dataclasses import dataclass
from typing import Any

from cortexlite.worker.output.scanner import Reading, Scanner

GEMMA_QUOTE = '<|"|>'
BARE_KEY = r"""[^,:=\[\]{}()'"<\s](?:[^,:=\[\]{}()'"<\n]*[^,:=\[\]{}()'"<\s])?"""
ESCAPE = r"""\\([\\'"/bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-cefA-CEF][0-9a-fA-F]{3})"""
_TOKEN = rf"""\s*(?:(<\|"\|>|['"])|([\[\]{{}}(),:=])|({BARE_KEY})\s*(?=([,:=\]}})])))"""
_PUNCTUATION = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": "}
_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Notation:
    quote: str = '"'  # its own kind of string. A JSON string is always understood too.
    spaced: bool = True  # whether white space is the model's to choose
    bare_keys: bool = False
    keywords: bool = False  # the outermost object is `(key=value)`

    def spell(self, value: Any, *, outermost: bool = False) -> str:
        if outermost and self.keywords:
            return f"({', '.join(f'{key}={self.spell(inner)}' for key, inner in value.items())})"
        return json.dumps(value, ensure_ascii=False)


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
            depth += (mark in "[{(") - (mark in "]})")
        else:
            is_key = after in ":="
            scanner.emit("arguments", f'"{escape(word)}"' if is_key else _WORDS.get(word, word))
        if depth <= 0:
            return


def as_json(text: str) -> str:
    """A whole value, which may be in Python's notation."""
    parts = Scanner(read_value).feed(f"[{text}]", last=True)
    return "".join(piece for _, piece in parts)[1:-1]


def escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _read_string(scanner: Scanner, quote: str) -> Reading[None]:
    def send(text: str) -> None:
        scanner.emit("arguments", escape(text))

    scanner.emit("arguments", '"')
    ends = [quote] if quote == GEMMA_QUOTE else [quote, "\\"]
    while (yield from scanner.stream_until(send, *ends)) != quote:
        code = (yield from scanner.match("x..|u....|[^xu]"))[0]
        scanner.emit("arguments", code if code == "'" else "\\" + code.replace("x", "u00"))
    scanner.emit("arguments", '"')
