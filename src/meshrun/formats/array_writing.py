"""Write an array a few rows at a time: whole, or in pieces of which the unchanged are reused."""

import hashlib
import io
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun.files import link_or_copy
from meshrun.formats.pieces import first_row_at, piece_names
from meshrun.formats.prepared import DIGESTS, PreparedData, checksums, digest_of
from meshrun.threads import prefetched

_CHUNK_BYTES = 2**20  # small enough to stay in the processor's cache
_MOST_HEADER_BYTES = 2**10

Checksums = dict[str, str]


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()


@dataclass(frozen=True)
class Rows:
    """An array whose rows are read on demand, by one thread at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[NDArray[np.intp]], NDArray[Any]]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def header(self, count: int) -> bytes:
        return npy_header(self.dtype, (count, *self.shape[1:]))

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        """A .npy file of these rows. The first chunk has the header and some rows."""
        step = max(1, _CHUNK_BYTES // self.row_bytes)
        header = self.header(stop - start)
        for first in range(start, stop, step):
            yield header + self.read(np.arange(first, min(first + step, stop))).tobytes()
            header = b""
        yield header


class _Piece(NamedTuple):
    path: Path
    checksums: Checksums | None = None


def write_whole(rows: Rows, path: Path) -> Checksums:
    with path.open("wb") as stream:
        stream.writelines(rows.chunks(0, rows.shape[0]))
    with ThreadPoolExecutor() as pool:
        return dict(zip(DIGESTS, pool.map(partial(digest_of, path), DIGESTS), strict=True))


def write_pieces(
    rows: Rows, counts: Sequence[int], folder: Path, array: str, earlier: PreparedData | None
) -> tuple[dict[str, Checksums], Checksums]:
    """Returns the checksums of each piece, and those that the array would have as one file.

    A piece of `earlier` is linked only after all its bytes were compared, so what was there before
    has no effect on the result, even if it is damaged.
    """
    (folder / array).mkdir()
    names, known = piece_names(array, len(counts)), _pieces_of(earlier, array)
    spans = dict(zip(names, pairwise(accumulate(counts, initial=0)), strict=True))
    reusable = _Reusable(known, rows.row_bytes)
    stored: Iterable[_Piece] = prefetched(
        lambda name: _store(partial(rows.chunks, *spans[name]), folder / name, reusable), names
    )
    if earlier and earlier.manifest.get("pieces", {}).get(array) == counts:
        stored = list(stored)
        if [piece.checksums for piece in stored] == [piece.checksums for piece in known]:
            files = earlier.manifest["files"]
            return {name: files[name] for name in names}, earlier.manifest["arrays"][f"{array}.npy"]

    # The fingerprint needs both digests of every row. Each has a thread, so MD5 sets the pace.
    header = rows.header(rows.shape[0])
    whole = {kind: hashlib.new(kind, header, usedforsecurity=False) for kind in DIGESTS}
    for digest in whole.values():
        stored = prefetched(partial(_feed, digest.update), stored)
    files = dict(zip(names, prefetched(_checksums_of, stored, threads=2), strict=True))
    return files, {kind: digest.hexdigest() for kind, digest in whole.items()}


def _pieces_of(data: PreparedData | None, array: str) -> list[_Piece]:
    if data is None:
        return []
    names = piece_names(array, len(data.manifest.get("pieces", {}).get(array, [])))
    return [_Piece(data.folder / name, data.manifest["files"][name]) for name in names]


class _Reusable:
    """Earlier pieces, by their length and their first row."""

    def __init__(self, pieces: Iterable[_Piece], row_bytes: int) -> None:
        self._row_bytes = row_bytes
        self._pieces: dict[int, _Piece] = {}
        for piece in pieces:
            with suppress(OSError), piece.path.open("rb") as stream:
                self._pieces[self._key(stream.read(_MOST_HEADER_BYTES + row_bytes))] = piece

    def _key(self, start: bytes) -> int:
        return zlib.crc32(start[: first_row_at(start) + self._row_bytes])

    def find(self, start: bytes) -> _Piece | None:
        return self._pieces.get(self._key(start))


def _store(content: Callable[[], Iterator[bytes]], path: Path, reusable: _Reusable) -> _Piece:
    chunks = content()
    chunks = chain([first := next(chunks)], chunks)
    if piece := reusable.find(first):
        with piece.path.open("rb") as stream:
            if all(stream.read(len(chunk)) == chunk for chunk in chunks) and not stream.read(1):
                link_or_copy(piece.path.resolve(), path)  # DVC may have made it a symbolic link
                return _Piece(path, piece.checksums)
        chunks = content()
    with path.open("wb") as stream:
        stream.writelines(chunks)
    return _Piece(path)


def _read(path: Path, *, header: bool) -> Iterator[bytes]:
    with path.open("rb") as stream:
        stream.seek(0 if header else first_row_at(stream.read(10)))
        yield from iter(partial(stream.read, _CHUNK_BYTES), b"")


def _feed(update: Callable[[bytes], None], piece: _Piece) -> _Piece:
    for chunk in _read(piece.path, header=False):
        update(chunk)
    return piece


def _checksums_of(piece: _Piece) -> Checksums:
    return piece.checksums or checksums(_read(piece.path, header=True))
