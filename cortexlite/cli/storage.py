"""Everything that cortexlite keeps in the home, and `cortexlite clean`, which frees it.

Code that writes a new kind of file there adds it to `stored`, so that `doctor` shows it.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from cortexlite.cli.options import AsJson, Catalogs
from cortexlite.cli.output import print_result, say
from cortexlite.home import home, remove_empty_folders, writing
from cortexlite.ipc.errors import CortexliteError, InvalidInput, did_you_mean, format_size
from cortexlite.models import added, creation, ledger
from cortexlite.models.catalog import Catalog
from cortexlite.models.inventory import locations
from cortexlite.models.library import Library
from cortexlite.models.upkeep import cleanup, conversions
from cortexlite.models.weight_types import WEIGHT_TYPES

_KINDS = (
    "leftovers",
    "conversions",
    "unnamed",
    "responses",
    "chats",
    "history",
    "prices",
    "races",
    "damaged",
    "fetched",
)
_RESPONSES = "responses.sqlite3"
# A file is written as NAME.part, under the lock NAME.SUFFIX.lock.
_AT_THE_TOP = (
    "models.toml",
    "added.json",
    "fetched.json",
    "prices.json",
    "races.json",
    _RESPONSES,
    "repair",
)
_SET_ASIDE = re.compile(r"(.*?)(?:\.spare)?\.damaged-\d+")


class Stored(NamedTuple):
    name: str  # KIND or KIND/WHICH, as `clean` takes it
    holds: str
    files: list[Path]
    delete: Callable[[], object] | None = None  # None if only `rm` frees it
    removed_as: tuple[str, ...] = ()  # the arguments of that `rm`

    @property
    def size(self) -> int:
        return cleanup.size_of(self.files)

    @property
    def freed_by(self) -> list[str]:
        return ["rm", *self.removed_as] if self.removed_as else ["clean", self.name]


def clean(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"One of {', '.join(_KINDS)}, or a name that 'doctor' shows, such as chats/NAME. "
            "Default: leftovers.",
            metavar="WHAT",
            show_default=False,
        ),
    ] = None,
    catalog: Catalogs = None,
    as_json: AsJson = False,
) -> None:
    """Free unfinished files and outdated conversions, or whatever else is named."""
    items = [item for item in stored(Library(catalog).catalog) if item.delete]
    chosen: dict[str, Stored] = {}
    for name in names or ["leftovers"]:
        found = [item for item in items if name in (item.name, item.name.partition("/")[0])]
        if not found and name not in _KINDS:
            near = did_you_mean(name, [*_KINDS, *(item.name for item in items)])
            raise InvalidInput(
                f"Nothing is stored as '{name}'.{near} 'cortexlite doctor' shows what is, and "
                "'cortexlite rm' deletes a model."
            )
        chosen |= {item.name: item for item in found}
    freed = {}
    for name, item in chosen.items():
        size = item.size
        assert item.delete
        try:
            item.delete()
        except CortexliteError as error:
            say(f"Kept {name}. {error.message}")
        else:
            freed[name] = size - item.size
    rows = [(f"Freed {format_size(size)}", chosen[name].holds) for name, size in freed.items()]
    print_result({"freed": freed}, rows or "There is nothing to free.", as_json=as_json)


def stored(catalog: Catalog) -> list[Stored]:
    items = [
        *_models(),
        *_created(catalog),
        *_conversions(catalog),
        *_records(),
        *_users_data(),
        *_leftovers(),
    ]
    return [item for item in items if item.files]


def not_ours(items: list[Stored]) -> list[Path]:
    """The home's other files, such as models.toml. No command deletes them."""
    ours = {file for item in items for file in item.files}
    found = (Path(folder, name) for folder, _, names in os.walk(home()) for name in names)
    return sorted(file for file in found if file not in ours)


def _models() -> Iterator[Stored]:
    for folder in sorted((home() / "converted").glob("*/*/")):
        repo = f"{folder.parent.name}/{folder.name}"
        files = sorted(filter(cleanup.converted, folder.glob("*.gguf")))
        names = [f"{repo}:{file.stem}" for file in files if file.stem in WEIGHT_TYPES]
        yield Stored(f"models/{repo}", f"{repo}, converted", files, None, tuple(names or [repo]))


def _created(catalog: Catalog) -> Iterator[Stored]:
    for folder in sorted(locations.created_folder().glob("*/")):
        files = creation.files_in(folder)
        names = tuple(name for name, entry in catalog.items() if folder.name in entry.origin)
        if names or creation.is_used(folder):
            holds = f"The weights of {', '.join(names) or 'an entry that has a mistake'}"
            yield Stored(f"created/{folder.name}", holds, files, None, names or ("NAME",))
        else:
            holds = "Weights that 'create' made, and that no entry names"
            delete = partial(creation.delete_folder, folder)
            yield Stored(f"unnamed/{folder.name}", holds, files, delete)


def _conversions(catalog: Catalog) -> Iterator[Stored]:
    for copy in conversions.everything():
        kind, holds = "conversions", f"The conversion of {copy.source}"
        if [file.name for file in copy.files] == [conversions.ORIGIN]:
            kind, holds = "leftovers", f"{holds}, unfinished"
        elif copy.source is None:
            holds = "A conversion whose folder was not recorded"
        elif copy.outdated:
            holds += ", which has changed since" if copy.source.exists() else ", which is gone"
            if not copy.named_in(catalog):
                kind = "leftovers"
        yield Stored(f"{kind}/{copy.folder.name}", holds, copy.files, copy.delete)


def _records() -> Iterator[Stored]:
    with suppress(CortexliteError):  # `doctor` reports a damaged record as a problem
        names = tuple(added.read())
        files = _present("added.json", "added.json.spare")
        if names:
            yield Stored("added", "The names that 'add' gave", files, None, names)
        else:
            yield Stored("leftovers/added", "An empty list of added files", files, _tidy_added)
    files = _present("fetched.json", "fetched.json.spare")
    holds = "The record of what was downloaded, for 'rm'"
    yield Stored("fetched", holds, files, ledger.forget_deleted)


def _tidy_added() -> None:
    with added.RECORD.editing():  # which deletes the files of an empty record
        pass


def _users_data() -> Iterator[Stored]:
    from cortexlite.cli.chat import saved_chats

    def item(name: str, holds: str, files: list[Path]) -> Stored:
        return Stored(name, holds, files, partial(_delete, files))

    for file in saved_chats.files():
        yield item(f"chats/{file.stem}", f"The saved chat {file.stem}", [file])
    yield item("history", "Lines typed in the terminal chat", _present("history"))
    yield item("prices", "The timed steps of models on GPUs", _present("prices.json"))
    yield item("races", "The timed CPU kernels", _present("races.json"))
    # If a repair is killed, its draft may be the store. So that is no leftover.
    files = _present(
        _RESPONSES, f"{_RESPONSES}-journal", "responses.part", "responses.part-journal"
    )
    delete = partial(_delete, files, home() / _RESPONSES)
    yield Stored("responses", "Stored Responses", files, delete)
    for file in set_aside_files():
        yield item(f"damaged/{_digest(file)}", f"{file}, set aside", [file])


def set_aside_files() -> list[Path]:
    def was_ours(file: Path) -> bool:
        if not (found := _SET_ASIDE.fullmatch(file.name)):
            return False
        return _is_written_here(file.with_name(found[1]))

    caches = map(locations.cache_folder, locations.cached_repos())
    in_caches = [file for folder in caches for file in folder.rglob("*.damaged-*")]
    return sorted([*filter(was_ours, _in_our_folders("*.damaged-*")), *in_caches])


def _leftovers() -> Iterator[Stored]:
    drafts = {}  # from each to the file that it was to become
    for draft in _in_our_folders("*.part"):
        targets = filter(_is_written_here, map(draft.with_suffix, (".json", ".gguf")))
        if target := next(targets, None):
            drafts[draft] = target
    for repo in locations.cached_repos():
        partials = locations.cache_folder(repo).glob(f"blobs/*{locations.PARTIAL_SUFFIX}")
        drafts |= {file: file for file in partials}
    for draft, target in drafts.items():
        delete = partial(_delete, [draft], target, wait=False)
        yield Stored(f"leftovers/{_digest(draft)}", f"{draft}, unfinished", [draft], delete)
    locks = [lock for lock in _in_our_folders("*.lock") if _is_written_here(lock.with_suffix(""))]
    locks += (home() / "locks").glob("batch-*.lock")
    yield Stored("leftovers/locks", "Lock files", locks, partial(_delete_idle, locks))
    copies = [f for f in home().glob("history-*.tmp") if re.fullmatch(r"history-\d+", f.stem)]
    yield Stored("leftovers/history", "Drafts of the history", copies, partial(_delete, copies))


def _in_our_folders(pattern: str) -> list[Path]:
    folders = ("", "chats/", "converted/*/*/", "converted-local/*/")
    return sorted(file for folder in folders for file in home().glob(folder + pattern))


def _is_written_here(path: Path) -> bool:
    if path.parent == home():
        return path.name in _AT_THE_TOP
    if path.parent == home() / "chats":
        return path.suffix == ".json"
    return path.name == conversions.ORIGIN or (path.suffix == ".gguf" and cleanup.converted(path))


def _digest(file: Path) -> str:
    """A short name for a file, which stays the same when others are freed."""
    return hashlib.sha256(os.fsencode(file)).hexdigest()[:8]


def _present(*names: str) -> list[Path]:
    return [home() / name for name in names if (home() / name).is_file()]


def _delete(files: list[Path], lock: Path | None = None, *, wait: bool = True) -> None:
    """Delete each under its own lock, or else under that of `lock`."""
    if lock is None:
        for file in files:
            _delete([file], file)
        return
    with writing(lock, None if wait else partial(_in_use, lock)):
        for file in files:
            file.unlink(missing_ok=True)
    remove_empty_folders(lock.parent)


def _delete_idle(locks: list[Path]) -> None:
    for lock in locks:
        with suppress(CortexliteError):  # taking a lock and leaving it deletes its file
            _delete([], lock.with_suffix(""), wait=False)


def _in_use(path: Path) -> None:
    raise InvalidInput(f"Another process is writing {path}.")
