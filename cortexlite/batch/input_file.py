"""Checks a batch file's requests, indexes them on disk, and orders them for prefix caching."""

import codecs
import hashlib
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput, NoSpace
from cortexlite.protocols.decoding import replace_lone_surrogates

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
_PROMPT_FIELDS = ("tools", "instructions", "messages", "input", "prompt")
_MIN_BLOCK_BYTES = 128  # the size of a prompt's first blocks, in `_sort_key`
_MAX_MODELS = 1000


class Request(NamedTuple):
    number: int  # among the lines that are not blank
    custom_id: str | None
    line: int
    url: str = ""
    body: bytes = b""
    problem: str | None = None  # why the line cannot be run. It then has no url or body.


class _LineId(msgspec.Struct):
    custom_id: str


class _Line(_LineId):
    url: str
    body: msgspec.Raw
    method: str = "POST"


class InputFile:
    """The file of requests. Entering indexes it in SQLite, so that it need not fit in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            try:
                if self.path.exists() and not self.path.is_file():
                    raise InvalidInput(f"{self.path} is not a file, and it has to be read twice.")
                self._file = stack.enter_context(self.path.open("rb"))
                self._db = stack.enter_context(closing(sqlite3.connect("")))  # a temporary file
                self._index()
            except OSError as error:
                raise InvalidInput(f"{self.path} cannot be read: {error.strerror}.") from None
            except sqlite3.OperationalError as error:
                raise NoSpace(f"The temporary index of {self.path} failed: {error}.") from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def models(self) -> list[str]:
        """The models that the remaining valid requests name."""
        query = "SELECT DISTINCT model FROM lines WHERE NOT done AND NOT bad LIMIT ?"
        return [model for (model,) in self._db.execute(query, (_MAX_MODELS,))]

    def mark_done(self, number: int) -> bool:
        """Returns False if there is no such request, or if it was done already."""
        query = "UPDATE lines SET done = 1 WHERE number = ? AND NOT done"
        return bool(self._db.execute(query, (number,)).rowcount)

    def remaining(self) -> Iterator[Request]:
        """The requests that are not done, grouped by model and then by prompt prefix."""
        query = (
            "SELECT number, line, start, size, sum FROM lines WHERE NOT done "
            "ORDER BY model, prefix, number"
        )
        for number, line, start, size, checksum in self._db.execute(query):
            self._file.seek(start)
            if zlib.crc32(text := self._file.read(size)) != checksum:
                raise InvalidInput(f"{self.path} was changed while it was being run.")
            yield _parse(number, line, text)[0]

    def _index(self) -> None:
        digest = hashlib.sha256()
        self._db.execute(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, line, id UNIQUE, start, size, sum, "
            "bad, model, prefix, done DEFAULT 0)"
        )
        for line, start, text in self._lines():
            self.count += 1
            digest.update(text + b"\n")
            request, body = _parse(self.count, line, text)
            prompt = msgspec.json.encode([request.url, *map(body.get, _PROMPT_FIELDS)])
            custom_id = request.custom_id
            id_hash = (
                None if custom_id is None else hashlib.sha256(custom_id.encode()).digest()[:16]
            )
            row = (
                self.count,
                line,
                id_hash,
                start,
                len(text),
                zlib.crc32(text),
                bool(request.problem),
                str(body.get("model"))[:200],
                _sort_key(prompt),
            )
            try:
                self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0)", row)
            except sqlite3.IntegrityError:
                (first,) = self._db.execute(
                    "SELECT line FROM lines WHERE id = ?", (id_hash,)
                ).fetchone()
                raise InvalidInput(
                    f"{self.path}: lines {first} and {line} both have the custom_id "
                    f"{str(custom_id)[:100]!r}."
                ) from None
        if not self.count:
            raise InvalidInput(f"{self.path} has no requests.")
        # Line endings, blank lines and byte-order marks do not change the digest.
        self.digest = digest.hexdigest()[:24]

    def _lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Each line that is not blank: its number, where its text starts, and that text."""
        file = self._file
        opening = file.read(3)
        if opening[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise InvalidInput(f"{self.path} is UTF-16 text. Save it as UTF-8.")
        if opening.removeprefix(codecs.BOM_UTF8).startswith(b"["):
            raise InvalidInput(f"{self.path} is a JSON array. Put one request on each line.")
        file.seek(0)
        for line in count(1):
            start = file.tell()
            if not (text := file.readline(limits.MEDIA_BODY_BYTES + 1)):
                return
            rest = text
            while rest and not rest.endswith(b"\n"):  # skip the rest of an overlong line
                rest = file.readline(2**20)
            if b"}\r{" in text:
                raise InvalidInput(
                    f"{self.path} ends its lines with CR alone. Save it with LF or CRLF."
                )
            # Concatenated files may leave a byte-order mark at the start of any line.
            if bare := text.removeprefix(codecs.BOM_UTF8).lstrip():
                yield line, start + len(text) - len(bare), bare.rstrip()


def _parse(number: int, line: int, text: bytes) -> tuple[Request, dict[str, Any]]:
    custom_id = None
    try:
        if len(text) > limits.MEDIA_BODY_BYTES:
            raise ValueError(f"it is longer than {limits.MEDIA_BODY_BYTES} bytes")
        text = replace_lone_surrogates(text)
        custom_id = msgspec.json.decode(text, type=_LineId).custom_id
        given = msgspec.json.decode(text, type=_Line)
        body = msgspec.json.decode(given.body, type=dict[str, Any])
        if given.method.upper() != "POST" or given.url not in ROUTES:
            raise ValueError(f"it is not a POST to one of {', '.join(ROUTES)}")
        if body.get("stream"):
            raise ValueError("'stream' is true, and a result is one line")
    except (ValueError, RecursionError) as error:
        reason = "it is not UTF-8 text" if isinstance(error, UnicodeDecodeError) else error
        problem = f"Line {line} cannot be run: {reason}."
        return Request(number, custom_id, line, problem=problem), {}
    return Request(number, custom_id, line, given.url, bytes(given.body)), body


def _sort_key(prompt: bytes) -> bytes:
    """A key that sorts prompts with a common prefix together: a short hash of each block.

    Blocks grow along the prompt, so that a long prompt still has a short key.
    """
    key = b""
    start = 0
    while start < len(prompt):
        size = max(_MIN_BLOCK_BYTES, start // 8)
        key += zlib.crc32(prompt[start : start + size]).to_bytes(4)[:2]
        start += size
    return key
