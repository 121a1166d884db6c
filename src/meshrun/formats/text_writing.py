"""Write a split's stream of text in pieces, most of which stay the same when the text changes."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshrun import randomness
from meshrun.files import link_or_copy
from meshrun.formats.array_writing import Checksums
from meshrun.formats.prepared import PreparedData, checksums
from meshrun.formats.texts import END, text_piece_name
from meshrun.threads import prefetched

_LEAST_BYTES, _MOST_BYTES = 2**14, 2**22  # the bounds on a piece's limit
_WORD = 8  # bytes on each side of a place, which give its hash


class Written(NamedTuple):
    files: dict[str, Checksums]
    pieces: dict[str, list[int]]  # the bytes of each, and the documents that end in it
    sha256: str  # of the whole stream


def write_text(
    blocks: Iterable[bytes], total: int, folder: Path, split: str, earlier: PreparedData | None
) -> Written:
    """`total` is the stream's length. An equal piece of `earlier` is linked, to share its room."""
    known = {}
    if earlier:
        listed = earlier.manifest["files"].items()
        known = {sums["sha256"]: earlier.folder / name for name, sums in listed}

    def store(numbered: tuple[int, bytes]) -> tuple[str, Checksums, bytes]:
        name, piece = text_piece_name(split, numbered[0]), numbered[1]
        sums = checksums([piece])
        _link_or_write(piece, folder / name, known.get(sums["sha256"]))
        return name, sums, piece

    (folder / text_piece_name(split, 0)).parent.mkdir()
    files, sizes, ends, whole = {}, [], [], hashlib.sha256()
    pieces = enumerate(_cut(blocks, _piece_limit(total)))
    for name, sums, piece in prefetched(store, pieces, ahead=1, threads=2):
        files[name] = sums
        sizes.append(len(piece))
        ends.append(piece.count(END))
        whole.update(piece)
    return Written(files, {"bytes": sizes, "ends": ends}, whole.hexdigest())


def _link_or_write(piece: bytes, path: Path, twin: Path | None) -> None:
    with suppress(OSError):
        if twin and twin.read_bytes() == piece:
            link_or_copy(twin.resolve(), path)  # DVC may have made it a symbolic link
            return
    path.write_bytes(piece)


def _piece_limit(total: int) -> int:
    """With the square root, neither the pieces nor their list grow as fast as the data.

    It is a power of four, so that it seldom changes: when it does, so does every piece.
    """
    return min(max(1 << 2 * (math.isqrt(total).bit_length() // 2 + 2), _LEAST_BYTES), _MOST_BYTES)


def _cut(blocks: Iterable[bytes], limit: int) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > limit:
            length = _piece_length(rest[start : start + limit])
            yield rest[start : start + length]
            start += length
        rest = rest[start:]
    if rest:
        yield rest


def _piece_length(window: bytes) -> int:
    """To the end of the line or document whose surroundings have the smallest hash.

    That place stays the same when text before it comes or goes. DVC's hashes depend on this rule.
    """
    first = len(window) // 4
    content = np.frombuffer(window, np.uint8)[first:-_WORD]
    places = np.flatnonzero((content == END[0]) | (content == ord("\n")))
    places = first + (places if len(places) else np.flatnonzero(content == ord(" ")))
    if not len(places):
        return len(window)
    words = np.ndarray((len(window) - _WORD + 1,), "<u8", window, strides=(1,))
    hashes = randomness.bits(0, randomness.bits(0, words[places - _WORD]) ^ words[places + 1])
    return int(places[hashes.argmin()]) + 1
