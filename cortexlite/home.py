"""Where state lives, and how a file there is replaced without ever being half-written."""

import errno
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec
from platformdirs import user_data_path

from cortexlite.ipc.errors import InvalidInput, NoSpace, Unavailable

_T = TypeVar("_T")
_LOCK_SECONDS = 30
_IN_USE_SECONDS = 2
_MAX_PATH = 260  # with the NUL that ends it
_RESERVED = re.compile(
    r'(CON|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *(\..*)?|.*[<>:"|?*\x00-\x1f].*|.*[. ]', re.IGNORECASE
)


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
        raise _failure(error, path) from None


def commit(draft: Path, path: Path) -> None:
    """Put a finished file in its place, in one step that survives a power cut."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    when_free(partial(draft.replace, path))


def delete_file(path: Path) -> None:
    """Delete a file if it is there, and name the cause if that fails."""
    try:
        when_free(partial(path.unlink, missing_ok=True))
    except OSError as error:
        raise _failure(error, path) from None


def when_free(call: Callable[[], _T]) -> _T:
    """Make a call on a file, and on Windows wait a moment if another process has the file.

    There an open file cannot be replaced or deleted, nor read while it is being replaced. Our own
    readers, a worker that is exiting, and a virus scanner all hold a file briefly.
    """
    deadline = time.monotonic() + _IN_USE_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return call()
        time.sleep(0.02)
    return call()


def _failure(error: OSError, path: Path) -> InvalidInput:
    file = error.filename2 or error.filename or path
    message = f"{file}: {str(error.strerror).rstrip('.')}."
    if sys.platform == "win32" and isinstance(error, PermissionError):
        message += " If a server has it loaded, or a program has it open, stop that and try again."
    return InvalidInput(message)


def is_reserved(name: str) -> bool:
    """Whether this system gives no file this name. On Windows, aux.json is a device."""
    return sys.platform == "win32" and bool(_RESERVED.fullmatch(name))


def check_length(path: Path, variable: str) -> None:
    """Refuse a path that Windows could not open. `variable` is the one that moves its folder."""
    if len(str(path)) >= _MAX_PATH and not _allows_long_paths():
        raise InvalidInput(
            f"{path} would have {len(str(path))} characters, and Windows allows {_MAX_PATH - 1}. "
            f"Set {variable} to a shorter folder, or turn on Windows's LongPathsEnabled."
        )


def _allows_long_paths() -> bool:
    if sys.platform != "win32":
        return True
    import winreg

    settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
        return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
    return False


def remove_empty_folders(folder: Path) -> None:
    """Remove a folder under the home if it is empty, and so on upwards."""
    with suppress(OSError):
        while home() in folder.parents:
            folder.rmdir()
            folder = folder.parent


def set_aside(path: Path) -> Path:
    """Keep a damaged file under a name that nothing opens."""
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    return when_free(partial(path.rename, next(name for name in names if not name.exists())))


def read_json(path: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(when_free(path.read_bytes), type=kind)
    except (UnicodeDecodeError, RecursionError) as error:
        raise msgspec.DecodeError(str(error)) from None
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None


def home_digest() -> str:
    return hashlib.sha256(os.fsencode(home().resolve())).hexdigest()[:16]
