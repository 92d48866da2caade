"""A small JSON file with a version. A spare copy takes over if it is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from cortexlite.home import commit, delete_file, home, read_json, set_aside, writing
from cortexlite.ipc.errors import REPAIR, InvalidInput


class Versioned(msgspec.Struct):
    version: int


_T = TypeVar("_T", bound=Versioned)


class Record(Generic[_T]):
    def __init__(self, name: str, kind: type[_T], version: int) -> None:
        self._name = name
        self._kind = kind
        self._version = version

    @property
    def path(self) -> Path:
        return home() / self._name

    def read(self) -> _T:
        damaged = self.damaged()
        whole = [copy for copy in self._copies() if copy.exists() and copy not in damaged]
        if damaged and not whole:
            raise InvalidInput(f"{self.path} is damaged. {REPAIR}")
        found = read_json(whole[0], self._kind) if whole else self._kind(self._version)
        if found.version != self._version:
            raise InvalidInput(f"{self.path} was written by a newer cortexlite.")
        return found

    @contextmanager
    def editing(self) -> Iterator[_T]:
        with writing(self.path):
            yield (found := self.read())
            self._write(found)

    def damaged(self) -> list[Path]:
        found = []
        for copy in filter(Path.exists, self._copies()):
            try:
                read_json(copy, self._kind)
            except msgspec.DecodeError:
                found.append(copy)
        return found

    def repair(self) -> bool:
        """False if no copy was whole, so that it starts empty."""
        with writing(self.path):
            for copy in self.damaged():
                set_aside(copy)
            survived = any(map(Path.exists, self._copies()))
            self._write(self.read())
        return survived

    def _copies(self) -> tuple[Path, Path]:
        return self.path, self.path.with_name(f"{self._name}.spare")

    def _write(self, value: _T) -> None:
        for copy in self.damaged():
            set_aside(copy)
        if value == self._kind(self._version):  # an empty record needs no file
            for copy in reversed(self._copies()):
                delete_file(copy)
            return
        for copy in self._copies():
            draft = self.path.with_suffix(".part")
            draft.write_bytes(msgspec.json.encode(value))
            commit(draft, copy)
