"""Where state lives, and how a file there is replaced without ever being half-written."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec
from platformdirs import user_data_path

from cortexlite.ipc.errors import InvalidInput, NoSpace, Unavailable

_T = TypeVar("_T")
_LOCK_SECONDS = 30


def home() -> Path:
    chosen = os.environ.get("CORTEXLITE_HOME")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return user_data_path("cortexlite", appauthor=False)


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


@contextmanager
def writing(path: Path, waiting: Callable[[], object] | None = None) -> Iterator[None]:
    """Hold the lock on `path` against other processes, and name the cause if writing fails.

    While another holds it, `waiting` is called, and may raise. Without that, the wait is limited.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(f"{path}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.25 if waiting else _LOCK_SECONDS, poll_interval=0.01)
            except Timeout:
                if not waiting:
                    raise Unavailable(
                        f"Another process has held {lock.lock_file} for {_LOCK_SECONDS} s."
                    ) from None
                waiting()
        try:
            yield
        finally:
            # filelock passes over a file that was deleted while it waited. Windows refuses this.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise NoSpace(f"The disk is full: {path} could not be written.") from None
        if error.errno is None:
            raise
        raise InvalidInput(f"{error.filename or path}: {error.strerror}.") from None


def commit(draft: Path, path: Path) -> None:
    """Put a finished file in its place, in one step that survives a power cut."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    draft.replace(path)


def remove_empty_folders(folder: Path) -> None:
    """Remove a folder under the home if it is empty, and so on upwards."""
    with suppress(OSError):
        while home() in folder.parents:
            folder.rmdir()
            folder = folder.parent


def set_aside(path: Path) -> Path:
    """Keep a damaged file under a name that nothing opens."""
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def read_json(path: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (UnicodeDecodeError, RecursionError) as error:
        raise msgspec.DecodeError(str(error)) from None
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None


def home_digest() -> str:
    return hashlib.sha256(os.fsencode(home().resolve())).hexdigest()[:16]
