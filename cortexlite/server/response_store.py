"""The responses that the Responses API stores, in SQLite.

A response's input is a linked list of items. Each item's key is the hash of the item and of its
parent's key. So the turns of a conversation share their common prefix, and an item is deleted
with the last response that uses it.

Every operation opens the file afresh under a lock file. SQLite's own locks would not do, because
`repair` replaces the file while servers are running.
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

# replies: `last` is the hash of the input's last item, and `sum` is the CRC-32 of `body`.
# items: a first item's `parent` is empty, as is `last` for a response without input.
# The script leaves its transaction open, so that the caller can fill the tables in it.
_BEGIN_AND_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE replies (id TEXT NOT NULL UNIQUE, expires REAL NOT NULL, last BLOB, sum, body BLOB);
CREATE INDEX replies_by_end ON replies (expires);
CREATE INDEX replies_by_item ON replies (last);
CREATE TABLE items (hash BLOB NOT NULL UNIQUE, parent BLOB, item BLOB);
CREATE INDEX items_by_parent ON items (parent);
PRAGMA user_version = {VERSION};
"""
_DAY = 86400
_MIN_MIGRATED_DAYS = 30  # version 1 recorded no lifetimes, so its responses get at least this
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_EXPIRED_AT_ONCE = 1000  # so that no request waits for a whole store to be deleted


class Stored(NamedTuple):
    body: bytes  # the response, as JSON
    input: Sequence[bytes]  # each item that came before its output, as JSON


class DamagedStore(Unavailable):
    """The file, or one response in it, needs `doctor --repair`."""


class ResponseStore:
    def __init__(self, path: Path, keep_days: float) -> None:
        self.path = path
        self._keep_days = keep_days

    def check(self, response_id: str) -> None:
        """Write a trial row and take it back, so that no reply is generated in vain."""
        try:
            with self._transaction() as db:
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
        """Store a response, and delete the oldest ones that are then past the limits."""
        with self._transaction() as db:
            # A migrated store may be past the limit. It must not lose its responses all at once.
            max_bytes = max(limits.STORED_BYTES, _used_bytes(db))
            row = _insert(db, response_id, stored, self._expiry())
            _delete(db, "rowid <= ?", row - limits.STORED_RESPONSES)
            while _used_bytes(db) > max_bytes:
                if not _delete(db, "rowid = (SELECT min(rowid) FROM replies) AND rowid < ?", row):
                    break  # only the new response is left

    def get(
        self, response_id: str, param: str | None = None, *, with_input: bool = False
    ) -> Stored:
        """`param` is the request field that named the response, for an error to point at."""
        with self._transaction() as db:
            query = "SELECT last, sum, body FROM replies WHERE id = ? AND expires > ?"
            row = db.execute(query, (response_id, time.time())).fetchone()
            stored = _verified(db, *row, with_input=with_input) if row else None
        if not row:
            raise no_such_response(response_id, param)
        if not stored:
            raise DamagedStore(
                f"The stored response {response_id} in {self.path} is damaged. {REPAIR}", param
            )
        return stored

    def delete(self, response_id: str) -> None:
        with self._transaction() as db:
            deleted = _delete(db, "id = ?", response_id)
        if not deleted:
            raise no_such_response(response_id)

    def damage(self) -> str | None:
        """Read the whole store without migrating it, and say what is wrong, if anything."""
        with suppress(DamagedStore), self._locked() as db:
            if db.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",):
                count = _count_damaged_rows(db)
                rows = "row" if count == 1 else "rows"
                return f"{self.path} has {count} damaged {rows}." if count else None
        return f"{self.path} is damaged."

    def repair(self) -> tuple[Path, int]:
        """Replace the store with one of its intact responses.

        Returns where the old file is kept, and how many responses were saved.
        """
        draft = self.path.with_suffix(".part")
        with writing(self.path):
            draft.unlink(missing_ok=True)
            draft.touch(mode=0o600)
            with closing(_connect(draft)) as new, closing(_connect(self.path)) as old, new:
                with suppress(sqlite3.Error):
                    # Without this, SQLite reads nothing from a truncated file.
                    old.execute("PRAGMA writable_schema = ON")
                new.executescript(_BEGIN_AND_CREATE)
                for response_id, stored, expires in self._intact_responses(old):
                    with suppress(sqlite3.IntegrityError):  # damage can repeat or blank an id
                        _insert(new, response_id, stored, expires)
                (count,) = new.execute("SELECT count(*) FROM replies").fetchone()
            kept = set_aside(self.path)
            commit(draft, self.path)
        return kept, count

    def _intact_responses(self, db: sqlite3.Connection) -> Iterator[tuple[str, Stored, float]]:
        """Try the tables of both versions, since the file's version number may be damaged too."""
        for response_id, expires, *row in _readable_rows(db, "replies"):
            with suppress(sqlite3.Error):
                if stored := _verified(db, *row, with_input=True):
                    yield response_id, stored, expires
        for response_id, _, body, items in _readable_rows(db, "responses"):
            if stored := _from_version_1(body, items):
                yield response_id, stored, self._expiry(_MIN_MIGRATED_DAYS)

    def _expiry(self, min_days: float = 0) -> float:
        return time.time() + max(self._keep_days, min_days) * _DAY

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Create or migrate the store if need be, and run one transaction on it."""
        with self._locked() as db, db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version == 0:  # SQLite's number for a new file
                db.executescript(_BEGIN_AND_CREATE + "COMMIT;")
            elif version == 1:
                _migrate_version_1(db, self._expiry(_MIN_MIGRATED_DAYS))
            elif version != VERSION:
                raise Unavailable(
                    f"{self.path} was written by a newer cortexlite (format {version})."
                )
            db.execute("PRAGMA secure_delete = ON")  # a deleted prompt must leave the file
            db.execute("BEGIN IMMEDIATE")
            _delete(db, f"expires <= ? LIMIT {_EXPIRED_AT_ONCE}", time.time())
            yield db

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        """Open the file as it is, under the lock, and turn SQLite's errors into ours."""
        try:
            with writing(self.path):
                draft = self.path.with_suffix(".part")
                if draft.exists() and not self.path.exists():
                    commit(draft, self.path)  # a repair was killed between its two renames
                self.path.touch(mode=0o600)
                with closing(_connect(self.path)) as db:
                    yield db
        except sqlite3.Error as error:
            # Python's own errors, such as for text that is not UTF-8, have no code.
            # The low byte of an extended code is its primary code.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in _DAMAGE_CODES:
                raise DamagedStore(
                    f"The response store {self.path} is damaged ({error}). {REPAIR}"
                ) from None
            kind = NoSpace if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) else Unavailable
            raise kind(f"The response store {self.path} failed: {error}.") from None


def no_such_response(response_id: str, param: str | None = None) -> NotFound:
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return NotFound(f"There is no stored response {response_id[:100]!r}.", param, code)


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=30, isolation_level=None)


def _migrate_version_1(db: sqlite3.Connection, expires: float) -> None:
    """Migrate in one transaction, so that a kill leaves the old version whole."""
    # With ON, dropping the old table would copy all of it into the journal.
    db.execute("PRAGMA secure_delete = FAST")
    db.executescript(_BEGIN_AND_CREATE)
    for response_id, _, body, items in db.execute("SELECT * FROM responses ORDER BY rowid"):
        if stored := _from_version_1(body, items):
            _insert(db, response_id, stored, expires)
        else:
            # Keep a damaged row's bytes. With no checksum, it still counts as damaged.
            row = response_id, expires, b"%a" % [body, items]
            db.execute("INSERT INTO replies VALUES (?, ?, x'', NULL, ?)", row)
    db.execute("DROP TABLE responses")
    db.commit()
    with suppress(sqlite3.OperationalError):  # on a full disk, the freed pages are reused instead
        db.execute("VACUUM")


def _from_version_1(body: bytes, items: bytes) -> Stored | None:
    """None if the row is damaged. Version 1 had no checksums, so valid JSON is the only test."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError):
        msgspec.json.decode(body)
        return Stored(body, list(map(bytes, msgspec.json.decode(items, type=list[msgspec.Raw]))))
    return None


def _hash(parent: bytes, item: bytes) -> bytes:
    return hashlib.sha256(parent + item).digest()


def _hash_matches(own: object, parent: object, item: object) -> bool:
    return isinstance(parent, bytes) and isinstance(item, bytes) and own == _hash(parent, item)


def _insert(db: sqlite3.Connection, response_id: str, stored: Stored, expires: float) -> int:
    """Insert a response and those of its items that are new. Returns its row number."""
    hashes = list(accumulate(stored.input, _hash, initial=b""))
    for index in reversed(range(len(stored.input))):
        link = hashes[index + 1], hashes[index], stored.input[index]
        if not db.execute("INSERT OR IGNORE INTO items VALUES (?, ?, ?)", link).rowcount:
            break  # this item is stored already, and so are all before it
    row = response_id, expires, hashes[-1], zlib.crc32(stored.body), stored.body
    return db.execute("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", row).lastrowid or 0


def _verified(
    db: sqlite3.Connection, last: bytes, checksum: int, body: bytes, *, with_input: bool
) -> Stored | None:
    """The response in a row of `replies`, or None if a checksum or a hash does not match."""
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
    """Delete the matching responses, and the items that no other uses. Returns how many matched."""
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


def _count_damaged_rows(db: sqlite3.Connection) -> int:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version == 1:
        rows = db.execute("SELECT body, input FROM responses")
        return sum(1 for row in rows if not _from_version_1(*row))
    if version != VERSION:
        return 0
    replies = db.execute("SELECT last, sum, body FROM replies")
    count = sum(1 for row in replies if not _verified(db, *row, with_input=False))
    return count + sum(1 for row in db.execute("SELECT * FROM items") if not _hash_matches(*row))


def _readable_rows(db: sqlite3.Connection, table: str) -> Iterator[Any]:
    """Fetch each row by its number, because a scan would stop at the first damaged page."""
    first = last = 0
    with suppress(sqlite3.Error):
        first = db.execute(f"SELECT min(rowid) FROM {table}").fetchone()[0] or 0
    try:
        last = db.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] or 0
    except sqlite3.Error as error:
        # The last page is damaged, so try as many rows as a store can hold. Any other error
        # means that there is no such table.
        if error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT:
            last = first + limits.STORED_RESPONSES
    for number in range(max(first, last - limits.STORED_RESPONSES), last + 1):
        with suppress(sqlite3.Error):
            yield from db.execute(f"SELECT * FROM {table} WHERE rowid = ?", (number,)).fetchall()
