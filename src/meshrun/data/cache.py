"""What is costly to compute from one image, kept under a hash of everything that it depends on.

A cache is a folder: the values end to end in one file, and an index in SQLite, which would take
several times as long to store the values itself. Each value has a checksum. Whatever is damaged
counts as absent, so any `get` may miss, even of what was put in a moment ago.
"""

import fcntl
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from meshrun.errors import MeshrunError
from meshrun.progress import log

T = TypeVar("T")
_INDEX = "index.sqlite"
_BATCH_BYTES, _BATCH_SECONDS = 2**23, 5  # the most that waits to be written
_FAILURES = (sqlite3.DatabaseError, UnicodeDecodeError)  # SQLite's messages quote damaged text
_NOT_DAMAGE = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL)


class Cache:
    """Threads and processes may share it. They take turns, for one read or one batch of writes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._values: BinaryIO | None = None
        self._index: sqlite3.Connection | None = None
        self._waiting: dict[str, bytes] = {}
        self._bytes, self._written, self._warned = 0, time.monotonic(), False

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._waiting:
                return self._waiting[key]
            return self._mending(partial(self._read, key))

    def __setitem__(self, key: str, value: bytes) -> None:
        with self._lock:
            self._waiting[key] = value
            self._bytes += len(value)
            if self._bytes > _BATCH_BYTES or time.monotonic() - self._written > _BATCH_SECONDS:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._waiting:
                self._mending(self._write)
            self._waiting, self._bytes, self._written = {}, 0, time.monotonic()

    def close(self) -> None:
        for file in (self._index, self._values):
            if file:
                file.close()
        self._index = self._values = None

    def _read(self, key: str, index: sqlite3.Connection, values: BinaryIO) -> bytes | None:
        query = "SELECT start, size, checksum FROM entries WHERE key = ?"
        for start, size, checksum in index.execute(query, (key,)).fetchall():
            end = os.fstat(values.fileno()).st_size
            if type(start) is type(size) is int and 0 <= start <= start + size <= end:
                value = os.pread(values.fileno(), size, start)
                if _checksum(key, value) == checksum:
                    return value
            self._warn()
        return None

    def _write(self, index: sqlite3.Connection, values: BinaryIO) -> None:
        with index:
            index.execute("BEGIN IMMEDIATE")
            start, entries = values.seek(0, os.SEEK_END), []
            for key, value in self._waiting.items():
                entries.append((key, start, len(value), _checksum(key, value)))
                start += len(value)
            values.write(b"".join(self._waiting.values()))
            values.flush()
            index.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", entries)

    def _mending(self, action: Callable[[sqlite3.Connection, BinaryIO], T]) -> T:
        """Where the index is damaged, or another process has replaced it, start with a new one."""
        try:
            with self._locked() as values, _suppress_damage():
                return action(self._index or self._connect(values), values)
            self.close()
            # One turn, so that a process never deletes the index that another has just made.
            with self._locked() as values:
                with _suppress_damage():
                    return action(self._connect(values), values)
                self._warn()
                (self._folder / _INDEX).unlink(missing_ok=True)
                return action(self._connect(values), values)
        except _FAILURES as error:
            raise MeshrunError(
                f"cannot use the cache {self._folder}: {error}. Deleting it loses nothing."
            ) from None

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """The lock is on the values: SQLite's own does not cover replacing its file."""
        if not self._values:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._values = (self._folder / "values").open("a+b")
        fcntl.flock(self._values, fcntl.LOCK_EX)
        try:
            yield self._values
        finally:
            fcntl.flock(self._values, fcntl.LOCK_UN)

    def _connect(self, values: BinaryIO) -> sqlite3.Connection:
        if self._index:
            self._index.close()
        path = self._folder / _INDEX
        self._index = index = sqlite3.connect(path, timeout=600, check_same_thread=False)
        if not index.execute("SELECT 1 FROM sqlite_master WHERE name = 'entries'").fetchall():
            with index:
                index.execute("BEGIN IMMEDIATE")
                # Values without an index, or with the first release's, cannot be checked.
                values.truncate(0)
                index.execute("DROP TABLE IF EXISTS places")
                index.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, start, size, checksum)")
        return index

    def _warn(self) -> None:
        if not self._warned:
            log.warning("The cache %s is damaged. What is lost is computed again.", self._folder)
        self._warned = True


@contextmanager
def _suppress_damage() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
            raise


def _checksum(key: str, value: bytes) -> int:
    """It covers the key too, so that a damaged index cannot lead to another key's value."""
    return zlib.crc32(value, zlib.crc32(key.encode()))


@contextmanager
def open_cache(folder: Path) -> Iterator[Cache]:
    """What was put in is kept even if the block fails, so interrupted work is not done again."""
    with closing(Cache(folder)) as cache:
        try:
            yield cache
        finally:
            cache.flush()
