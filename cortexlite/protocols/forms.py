"""Decodes a multipart form into its Struct, as the `openai` client sends a file."""

import io
from typing import Any, TypeVar

import msgspec

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.protocols.decoding import invalid_field

_T = TypeVar("_T")


def decode_form(body: bytes, content_type: str, kind: type[_T]) -> _T:
    """A part with a file name gives bytes. Parts whose name ends in [] give a list."""
    import multipart  # type: ignore[import-untyped]

    media_type, options = multipart.parse_options_header(content_type)
    if media_type != "multipart/form-data" or not options.get("boundary"):
        raise InvalidInput("The body must be multipart/form-data, as curl sends it with -F.")
    fields: dict[str, Any] = {}
    try:
        parts = multipart.MultipartParser(
            io.BytesIO(body),
            options["boundary"],
            part_limit=limits.FORM_FIELDS,
            spool_limit=len(body),  # so that nothing is written to disk
            memory_limit=len(body) * limits.FORM_FIELDS,
        )
        for part in parts:
            value = part.value if part.filename is None else part.raw
            if part.name.endswith("[]"):
                fields.setdefault(part.name, []).append(value)
            else:
                fields[part.name] = value
    except (multipart.MultipartError, UnicodeDecodeError) as error:
        raise InvalidInput(f"The body is not a valid form: {str(error)[:200]}") from None
    if isinstance(fields.get("file"), str):
        raise InvalidInput("'file' is text. Upload a file in it, as with -F file=@a.wav.", "file")
    given = {name.removesuffix("[]"): value for name, value in fields.items() if value != ""}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
