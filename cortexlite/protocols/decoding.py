"""Decodes a request's JSON into its Struct, within the size limits, and words the errors."""

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Annotated, Any, TypeVar

import msgspec

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.protocols.spelling import respelled, takes_any_case

REFUSED = "A 400, unless it changes nothing."
Unsupported = Annotated[Any, msgspec.Meta(description=REFUSED)]
"""The type of a field that an API defines and this server lacks. See `refuse_unsupported`."""

_T = TypeVar("_T")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH, _LOW, _LOW, _HIGH))


def replace_lone_surrogates(text: bytes) -> bytes:
    """Put U+FFFD for each lone surrogate in JSON. JavaScript writes one when it cuts an emoji."""
    if not _SURROGATE.search(text):
        return text
    # Escaped backslashes are respelled first, so that none is taken for the start of an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(rb"\\", rb"\u005c"))


def decode(body: bytes, kind: type[_T]) -> _T:
    _check_shape(body)
    body = replace_lone_surrogates(body).removeprefix(codecs.BOM_UTF8)
    try:
        if not takes_any_case(kind):
            with suppress(msgspec.ValidationError):  # most requests need no respelling
                return msgspec.json.decode(body, type=kind)
        return msgspec.convert(respelled(msgspec.json.decode(body), kind), kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"The body is not valid JSON: {error}.") from None


def invalid_field(error: msgspec.ValidationError) -> InvalidInput:
    problem, _, path = str(error)[:1000].partition(" - at ")
    where = re.search(r"`\$\.(.*?)(\[\.\.\.\])?`", path)
    missing = re.search("missing required field `(.*?)`", problem)
    param = ".".join(found[1] for found in (where, missing) if found)
    subject = f"'{param}'" if param else "The request"
    verdict = "is missing" if missing else f"is not valid: {problem}"
    hint = " /docs lists the values." if "enum" in problem else ""
    return InvalidInput(f"{subject} {verdict}.{hint}", param or None)


def _check_shape(body: bytes) -> None:
    """Refuse, before decoding it, a body whose objects would take far more memory than it does."""
    if body.count(b"[") + body.count(b"{") <= limits.NESTING and len(body) <= limits.JSON_VALUES:
        return
    # Only brackets, commas and unescaped quotes are kept.
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') > 2 * limits.JSON_VALUES:
        raise InvalidInput(f"The body has more than {limits.JSON_VALUES} values.")
    marks = marks.replace(b'""', b"")  # this leaves the strings that hold brackets or commas
    if marks.count(b'"') > 2 * limits.JSON_CONTAINERS:
        raise InvalidInput(f"The body has more than {limits.JSON_CONTAINERS} texts.")
    structure = b"".join(marks.split(b'"')[::2])  # what lies outside the strings
    brackets = structure.replace(b",", b"")
    if len(structure) - len(brackets) > limits.JSON_VALUES:
        raise InvalidInput(f"The body has more than {limits.JSON_VALUES} values.")
    if len(brackets) > 2 * limits.JSON_CONTAINERS:
        raise InvalidInput(f"The body has more than {limits.JSON_CONTAINERS} arrays and objects.")
    if max(accumulate(map(_DEPTH.__getitem__, brackets)), default=0) > limits.NESTING:
        raise InvalidInput(f"The body is nested more than {limits.NESTING} levels deep.")


def split_inputs(given: str | list[str | int | list[int]], param: str) -> list[str | list[int]]:
    """One entry for each input, from a string, strings, token ids or lists of token ids."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if len(kinds) != 1:
        problem = "mixes different kinds of entry" if given else "is an empty list"
        raise InvalidInput(
            f"'{param}' {problem}. Send a string, strings, token ids or lists of token ids.", param
        )
    texts: list[Any] = [given] if kinds == {int} else given
    if [] in texts:
        raise InvalidInput(f"'{param}[{texts.index([])}]' is an empty list of token ids.", param)
    return texts


def refuse_unsupported(request: object, harmless: dict[str, Iterable[object]]) -> None:
    """Refuse each named field that is set to anything but null or one of its harmless values."""
    for name, values in harmless.items():
        if getattr(request, name) not in (None, *values):
            raise unsupported(name)


def unsupported(param: str, way_out: str = "Leave it out.") -> InvalidInput:
    message = f"'{param}' is not supported by this server. {way_out}"
    return InvalidInput(message, param, "unsupported_parameter")
