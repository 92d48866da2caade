"""Stored Responses, in SQLite.

A conversation is a chain of items, each known by the hash of itself and all before it. So turns
share what they have in common, and an item stays for as long as any response leads to it.
"""

import hashlib
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cortexlite.home import commit, set_aside, writing
from cortexlite.ipc import limits
from cortexlite.ipc.errors import REPAIR, CortexliteError, NoSpace, NotFound, Unavailable

VERSION = 2

_SCHEMA = (
    "CREATE TABLE replies "
    "(id TEXT NOT NULL UNIQUE, expires REAL NOT NULL, last BLOB, sum, body BLOB)",
    "CREATE INDEX replies_by_end ON replies (expires)",
    "CREATE INDEX replies_by_item ON replies (last)",
    "CREATE TABLE items (hash BLOB NOT NULL UNIQUE, parent BLOB, item BLOB)",
    "CREATE INDEX items_by_parent ON items (parent)",
)
_DAY = 86400
_MIN_MIGRATED_DAYS = 30
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_EXPIRED_AT_ONCE = 1000


class Stored(NamedTuple):
    body: bytes  # the response, as JSON
    input: Sequence[bytes]  # each item that came before its output, as JSON


class DamagedStore(Unavailable):
    pass


class ResponseStore:
    def __init__(self, path: Path, keep_days: float) -> None:
        self.path = path
        self._keep_days = keep_days

    def check(self, response_id: str) -> None:
        """Fail now if storing would, and not after a reply has been written."""
        try:
            with self._open() as db:
                _insert(db, response_id, Stored(b"", [response_id.encode()]), self._expiry())
                db.rollback()
        except CortexliteError as error:
            kind = NoSpace if isinstance(error, NoSpace) else Unavailable
            raise kind(
                f"Responses cannot be stored. {error.message} Or send 'store': false, or serve "
                "with --no-store or another CORTEXLITE_HOME.",
                "store",
            ) from None

    def put(self, response_id: str, stored: Stored) -> None:
        with self._open() as db:
            room = max(limits.STORED_BYTES, _used_bytes(db))  # a migrated store may be larger
            row = _insert(db, response_id, stored, self._expiry())
            _delete(db, "rowid <= ?", row - limits.STORED_RESPONSES)
            while _used_bytes(db) > room:
                if not _delete(db, "rowid = (SELECT min(rowid) FROM replies) AND rowid < ?", row):
                    break

    def get(
        self, response_id: str, param: str | None = None, *, with_input: bool = False
    ) -> Stored:
        with self._open() as db:
            query = "SELECT last, sum, body FROM replies WHERE id = ? AND expires > ?"
            row = db.execute(query, (response_id, time.time())).fetchone()
            stored = row and _verified(db, *row, with_input=with_input)
        if not row:
            raise no_such_response(response_id, param)
        if not stored:
            raise DamagedStore(
                f"The stored response {response_id} in {self.path} is damaged. {REPAIR}", param
            )
        return Stored(*stored)

    def delete(self, response_id: str) -> None:
        with self._open() as db:
            if _delete(db, "id = ?", response_id):
                return
        raise no_such_response(response_id)

    def damage(self) -> str | None:
        """Read all of it, and say what is wrong."""
        try:
            with self._open(changing=False) as db:
                (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
                if verdict != "ok":
                    return f"{self.path} is damaged."
                bad, (version,) = 0, db.execute("PRAGMA user_version").fetchone()
                if version == 1:
                    rows = db.execute("SELECT * FROM responses")
                    bad = sum(not _from_version_1(*row[2:]) for row in rows)
                elif version == VERSION:
                    bodies = db.execute("SELECT last, sum, body FROM replies")
                    bad = sum(not _verified(db, *row, with_input=False) for row in bodies)
                    bad += sum(not _hash_matches(*row) for row in db.execute("SELECT * FROM items"))
                return f"{self.path} has {bad} damaged row{'s' * (bad > 1)}." if bad else None
        except DamagedStore:
            return f"{self.path} is damaged."

    def repair(self) -> tuple[Path, int]:
        """Start again with each response that is whole. Give the old file, and their count."""
        draft, count = self.path.with_suffix(".part"), 0
        with writing(self.path):
            draft.unlink(missing_ok=True)
            draft.touch(mode=0o600)
            with closing(_connect(draft)) as new, closing(_connect(self.path)) as old, new:
                with suppress(sqlite3.Error):  # or a file that is cut short gives nothing
                    old.execute("PRAGMA writable_schema = ON")
                new.execute("BEGIN")
                _create(new)
                for response_id, stored, expires in self._intact_responses(old):
                    with suppress(sqlite3.IntegrityError):
                        count += bool(_insert(new, response_id, stored, expires))
            kept = set_aside(self.path)
            commit(draft, self.path)
        return kept, count

    def _intact_responses(self, db: sqlite3.Connection) -> Iterator[tuple[str, Stored, float]]:
        for row in _readable_rows(db, "replies"):
            with suppress(sqlite3.Error):
                if stored := _verified(db, *row[2:], with_input=True):
                    yield row[0], stored, row[1]
        for response_id, _, body, items in _readable_rows(db, "responses"):
            if stored := _from_version_1(body, items):
                yield response_id, stored, self._expiry(_MIN_MIGRATED_DAYS)

    def _expiry(self, min_days: float = 0) -> float:
        return time.time() + max(self._keep_days, min_days) * _DAY

    @contextmanager
    def _open(self, *, changing: bool = True) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        try:
            with writing(self.path):
                draft = self.path.with_suffix(".part")
                if draft.exists() and not self.path.exists():
                    commit(draft, self.path)  # a repair was killed at its last step
                self.path.touch(mode=0o600)
                with closing(_connect(self.path)) as db, db:
                    if changing:
                        self._prepare(db)
                        db.execute("BEGIN IMMEDIATE")
                        _delete(db, f"expires <= ? LIMIT {_EXPIRED_AT_ONCE}", time.time())
                    yield db
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in _DAMAGED:
                raise DamagedStore(
                    f"The response store {self.path} is damaged ({error}). {REPAIR}"
                ) from None
            full = code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
            raise (NoSpace if full else Unavailable)(
                f"The response store {self.path} failed: {error}."
            ) from None

    def _prepare(self, db: sqlite3.Connection) -> None:
        """Create or migrate it, in one transaction, which a kill leaves undone."""
        db.execute("PRAGMA secure_delete = ON")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version == VERSION:
            return
        if version not in (0, 1):
            raise Unavailable(f"{self.path} was written by a newer cortexlite (format {version}).")
        db.execute("BEGIN IMMEDIATE")
        _create(db)
        if version == 1:
            # It recorded no lifetimes, so each starts now.
            expires = self._expiry(_MIN_MIGRATED_DAYS)
            for response_id, _, body, items in db.execute("SELECT * FROM responses ORDER BY rowid"):
                stored = _from_version_1(body, items)
                row = _insert(db, response_id, stored or Stored(b"%a" % [body, items], []), expires)
                if not stored:
                    db.execute("UPDATE replies SET sum = NULL WHERE rowid = ?", (row,))
            db.execute("PRAGMA secure_delete = FAST")  # or the journal would hold all of it again
            db.execute("DROP TABLE responses")
            db.execute("PRAGMA secure_delete = ON")
        db.commit()
        if version == 1:
            with suppress(sqlite3.OperationalError):  # with no room for it, the pages are reused
                db.execute("VACUUM")


def no_such_response(response_id: str, param: str | None = None) -> NotFound:
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return NotFound(f"There is no stored response {response_id[:100]!r}.", param, code)


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=30, isolation_level=None)


def _create(db: sqlite3.Connection) -> None:
    for statement in (*_SCHEMA, f"PRAGMA user_version = {VERSION}"):
        db.execute(statement)


def _from_version_1(body: bytes, items: bytes) -> Stored | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError):
        msgspec.json.decode(body)
        return Stored(body, list(map(bytes, msgspec.json.decode(items, type=list[msgspec.Raw]))))
    return None


def _hash(parent: bytes, item: bytes) -> bytes:
    return hashlib.sha256(parent + item).digest()


def _hash_matches(own: object, parent: object, item: object) -> bool:
    return isinstance(parent, bytes) and isinstance(item, bytes) and own == _hash(parent, item)


def _insert(db: sqlite3.Connection, response_id: str, stored: Stored, expires: float) -> int:
    hashes = list(accumulate(stored.input, _hash, initial=b""))
    for index in reversed(range(len(stored.input))):
        link = hashes[index + 1], hashes[index], stored.input[index]
        if not db.execute("INSERT OR IGNORE INTO items VALUES (?, ?, ?)", link).rowcount:
            break
    row = response_id, expires, hashes[-1], zlib.crc32(stored.body), stored.body
    return db.execute("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", row).lastrowid or 0


def _verified(
    db: sqlite3.Connection, last: bytes, checksum: int, body: bytes, *, with_input: bool
) -> Stored | None:
    if not isinstance(body, bytes) or zlib.crc32(body) != checksum:
        return None
    items = []
    while with_input and last != b"":
        link = db.execute("SELECT * FROM items WHERE hash = ?", (last,)).fetchone()
        if not link or not _hash_matches(*link):
            return None
        _, last, item = link
        items.append(item)
    return Stored(body, items[::-1])


def _delete(db: sqlite3.Connection, condition: str, value: object) -> int:
    """Delete these responses, and the items that only they led to."""
    rows = db.execute(f"SELECT rowid, last FROM replies WHERE {condition}", (value,)).fetchall()
    unused = (
        "SELECT parent FROM items WHERE hash = :hash"
        " AND NOT EXISTS (SELECT 1 FROM replies WHERE last = :hash)"
        " AND NOT EXISTS (SELECT 1 FROM items WHERE parent = :hash)"
    )
    for row, last in rows:
        db.execute("DELETE FROM replies WHERE rowid = ?", (row,))
        while link := db.execute(unused, {"hash": last}).fetchone():
            db.execute("DELETE FROM items WHERE hash = ?", (last,))
            (last,) = link
    return len(rows)


def _used_bytes(db: sqlite3.Connection) -> int:
    (size,) = db.execute(
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()
    return int(size)


def _readable_rows(db: sqlite3.Connection, table: str) -> Iterator[Any]:
    """One at a time, so that a damaged page costs only its own."""
    first = last = 0
    with suppress(sqlite3.Error):
        first = db.execute(f"SELECT min(rowid) FROM {table}").fetchone()[0] or 0
    try:
        last = db.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] or 0
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT:  # and else there is no such table
            last = first + limits.STORED_RESPONSES
    for number in range(max(first, last - limits.STORED_RESPONSES), last + 1):
        with suppress(sqlite3.Error):
            yield from db.execute(f"SELECT * FROM {table} WHERE rowid = ?", (number,)).fetchall()
