"""What is costly to compute from one image, kept under a hash of everything that it depends on.

A cache is a folder: the values end to end in one file, and an index in SQLite, which would take
several times as long to store the values itself.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from meshrun.errors import MeshrunError

_BATCH_BYTES, _BATCH_SECONDS = 2**23, 5  # the most that waits to be written


class Cache:
    """For one thread at a time. Processes may share it: each locks it only to write."""

    def __init__(self, index: sqlite3.Connection, values: IO[bytes]) -> None:
        self._index, self._values = index, values
        self._waiting: dict[str, bytes] = {}
        self._bytes, self._written = 0, time.monotonic()

    def get(self, key: str) -> bytes | None:
        if key in self._waiting:
            return self._waiting[key]
        query = "SELECT start, size FROM places WHERE key = ?"
        for start, size in self._index.execute(query, (key,)).fetchall():
            if len(value := os.pread(self._values.fileno(), size, start)) != size:
                raise sqlite3.DataError("its values are truncated")
            return value
        return None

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
            with self._index:
                self._index.execute("BEGIN IMMEDIATE")  # its lock covers the values too
                start, places = self._values.seek(0, os.SEEK_END), []
                for key, value in self._waiting.items():
                    places.append((key, start, len(value)))
                    start += len(value)
                self._values.write(b"".join(self._waiting.values()))
                self._values.flush()
                os.fsync(self._values)  # so that the index never points at what a crash has lost
                self._index.executemany("INSERT OR REPLACE INTO places VALUES (?, ?, ?)", places)
        self._waiting, self._bytes, self._written = {}, 0, time.monotonic()


@contextmanager
def open_cache(folder: Path) -> Iterator[Cache]:
    """What was put in is kept even if the block fails, so interrupted work is not done again."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        index = sqlite3.connect(folder / "index.sqlite", timeout=600, check_same_thread=False)
        with closing(index), (folder / "values").open("a+b") as values:
            index.execute("CREATE TABLE IF NOT EXISTS places (key TEXT PRIMARY KEY, start, size)")
            cache = Cache(index, values)
            try:
                yield cache
            finally:
                cache.flush()
    except sqlite3.Error as error:
        raise MeshrunError(
            f"cannot use the cache {folder}: {error}. Deleting it loses nothing."
        ) from None
