"""What is costly to compute from one image, kept under a hash of everything that it depends on."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from meshrun.errors import MeshrunError

_BATCH_BYTES, _BATCH_SECONDS = 2**23, 5  # the most that waits to be written


class Cache:
    """For one thread at a time. Processes may share the file: each locks it only to write."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._waiting: dict[str, bytes] = {}
        self._bytes, self._written = 0, time.monotonic()

    def get(self, key: str) -> bytes | None:
        if key in self._waiting:
            return self._waiting[key]
        rows = self._database.execute("SELECT value FROM cache WHERE key = ?", (key,)).fetchall()
        return rows[0][0] if rows else None

    def __getitem__(self, key: str) -> bytes:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: bytes) -> None:
        self._waiting[key] = value
        self._bytes += len(value)
        if self._bytes > _BATCH_BYTES or time.monotonic() - self._written > _BATCH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            with self._database:
                insert = "INSERT OR REPLACE INTO cache VALUES (?, ?)"
                self._database.executemany(insert, self._waiting.items())
        self._waiting, self._bytes, self._written = {}, 0, time.monotonic()


@contextmanager
def open_cache(path: Path) -> Iterator[Cache]:
    """What was put in is kept even if the block fails, so interrupted work is not done again."""
    try:
        with closing(sqlite3.connect(path, timeout=600, check_same_thread=False)) as database:
            database.execute("PRAGMA page_size = 32768")
            database.execute("CREATE TABLE IF NOT EXISTS cache (key TEXT PRIMARY KEY, value BLOB)")
            cache = Cache(database)
            try:
                yield cache
            finally:
                cache.flush()
    except sqlite3.Error as error:
        raise MeshrunError(
            f"cannot use the cache {path}: {error}. Deleting it loses nothing."
        ) from None
