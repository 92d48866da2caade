"""Writes a batch's results, and finds those that an earlier run already wrote.

Each result's id holds the input's digest and the request's number, so resuming needs no journal.
"""

import errno
import hashlib
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock, Timeout

from cortexlite.batch.input_file import InputFile, Request
from cortexlite.home import home
from cortexlite.ipc.errors import CortexliteError, InvalidInput, NoSpace


class _ResultResponse(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class _Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _ResultResponse | None
    error: dict[str, str | int] | None


class Results:
    """The output file. Entering locks it, and resumes from what it already holds."""

    def __init__(self, path: Path, source: InputFile) -> None:
        self.count = self.failures = 0
        self._size = 0  # in bytes, of the complete lines in the file
        self._path = path
        self._source = source
        self._id_prefix = f"batch_req_{source.digest}"

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            try:
                if self._path.exists() and not self._path.is_file():
                    raise InvalidInput(
                        f"{self._path} is not a file, and it has to be read to go on."
                    )
                self._file = stack.enter_context(self._path.open("ab", buffering=0))
                name = hashlib.sha256(os.fsencode(self._path.resolve())).hexdigest()[:16]
                stack.enter_context(FileLock(home() / "locks" / f"batch-{name}.lock", timeout=0))
                self._resume()
            except Timeout:
                raise InvalidInput(f"Another batch is writing {self._path}.") from None
            except OSError as error:
                raise self._file_error(error) from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            os.fsync(self._file.fileno())

    def write_response(self, request: Request, status: int, request_id: str, body: bytes) -> None:
        self._write(request, _ResultResponse(status, request_id, msgspec.Raw(body)), None)

    def write_invalid(self, request: Request) -> None:
        self._write(
            request,
            response=None,
            error={
                "code": "invalid_request",
                "message": request.problem or "",
                "line": request.line,
            },
        )

    def _write(
        self, request: Request, response: _ResultResponse | None, error: dict[str, str | int] | None
    ) -> None:
        result = _Result(f"{self._id_prefix}_{request.number}", request.custom_id, response, error)
        line = memoryview(msgspec.json.encode(result) + b"\n")
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as problem:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise self._file_error(problem) from None
        self._size = self._file.tell()
        self._count(result)

    def _count(self, result: _Result) -> None:
        self.count += 1
        if result.response is None or result.response.status_code != 200:
            self.failures += 1

    def _resume(self) -> None:
        """Mark as done each request that the file already has a result for."""
        mismatch = InvalidInput(
            f"{self._path} is not the output of {self._source.path} as that now is. "
            "Choose another output."
        )
        opening = f'{{"id":"{self._id_prefix}'.encode()
        with self._path.open("rb") as lines:
            for line in lines:
                # A kill may have cut the last write short, and a power cut may have left zeros.
                if not line.endswith(b"\n") and opening.startswith(
                    line[: len(opening)].rstrip(b"\0")
                ):
                    self._file.truncate(self._size)
                    break
                if line.strip():
                    try:
                        result = msgspec.json.decode(line, type=_Result)
                    except ValueError:
                        raise mismatch from None
                    found = re.fullmatch(rf"{self._id_prefix}_(\d{{1,15}})", result.id)
                    if not found or not self._source.mark_done(int(found[1])):
                        raise mismatch
                    self._count(result)
                self._size += len(line)

    def _file_error(self, error: OSError) -> CortexliteError:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return NoSpace(
                f"The disk is full: {self._path} could not be written. "
                "Make room, and run the same command."
            )
        return InvalidInput(f"{error.filename or self._path}: {error.strerror}.")
