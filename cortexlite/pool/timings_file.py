"""A file of timings. It is a cache: if it cannot be read or written, they are timed again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import msgspec

from cortexlite.home import commit, home, read_json, writing
from cortexlite.ipc.errors import CortexliteError


class _Versioned(Protocol):
    version: int


T = TypeVar("T", bound=_Versioned)


@dataclass(frozen=True)
class TimingsFile(Generic[T]):
    name: str
    kind: type[T]  # a struct whose defaults are its version, and no entries

    @property
    def path(self) -> Path:
        return home() / self.name

    def read(self) -> T:
        empty = self.kind()
        with suppress(CortexliteError, msgspec.DecodeError):
            if (found := read_json(self.path, self.kind)).version == empty.version:
                return found
        return empty

    def update(self, change: Callable[[T], T]) -> None:
        with suppress(CortexliteError), writing(self.path):
            draft = self.path.with_suffix(".part")
            draft.write_bytes(msgspec.json.encode(change(self.read())))
            commit(draft, self.path)
