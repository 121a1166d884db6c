"""Recognise text by its content, wherever it stands: a sample of the hashes of its passages.

A passage is any LENGTH bytes in a row, or as many ids. Its hash alone decides whether it is in the
sample, so two texts that share a stretch have the same sample of it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.formats.prepared import PreparedData
from meshrun.formats.texts import END

Hashes = NDArray[np.uint64]
# Stored indexes depend on these three, so they must never change.
LENGTH, _BASE, _MIXER = 64, 0x9E3779B97F4A7C15, np.uint64(0xBF58476D1CE4E5B9)
_DENSEST, _MOST_HASHES = 16, 2**21
_AT_ONCE = 2**15  # their hashes stay in the processor's cache


def spacing_for(size: int) -> int:
    """One passage in this many is sampled, so that the sample of any text has a bounded size."""
    return max(_DENSEST, -(-size // _MOST_HASHES))


def thinned(hashes: Hashes, spacing: int) -> Hashes:
    """What a wider spacing would have sampled."""
    return hashes[hashes < np.uint64(2**64 // spacing)]


def of_content(content: bytes | NDArray[Any], spacing: int) -> Hashes:
    """Of UTF-8, in which no passage reaches across an END, or of ids."""
    symbols = np.frombuffer(content, np.uint8) if isinstance(content, bytes) else content
    if len(symbols) < LENGTH:
        return np.empty(0, np.uint64)
    hashes, length = symbols.astype(np.uint64) + np.uint64(1), 1
    while length < LENGTH:  # a polynomial hash, of passages twice as long each time
        doubled = hashes[:-length] * np.uint64(pow(_BASE, length, 2**64))
        doubled += hashes[length:]
        hashes, length = doubled, 2 * length
    hashes *= _MIXER
    starts = np.flatnonzero(hashes < np.uint64(2**64 // spacing))
    if isinstance(content, bytes):
        ends = np.flatnonzero(symbols == END[0])
        starts = starts[ends.searchsorted(starts) == ends.searchsorted(starts + LENGTH)]
    return hashes[starts]


def of_split(data: PreparedData, split: str, spacing: int) -> Hashes:
    """Sorted, and each once."""
    found = (distinct(of_content(part, spacing)) for part in _overlapping_parts(data, split))
    return distinct(np.concatenate(list(found)))


def _overlapping_parts(data: PreparedData, split: str) -> Iterator[bytes | NDArray[Any]]:
    if data.kind == "tokens":
        ids = data.ids(split)
        yield from (ids[at : at + _AT_ONCE + LENGTH - 1] for at in range(0, len(ids), _AT_ONCE))
        return
    pending = bytearray()
    for text, ends in data.texts(split).chunks(_AT_ONCE):
        pending += text.encode() + END * ends
        if len(pending) >= _AT_ONCE:
            yield bytes(pending)
            del pending[: 1 - LENGTH]
    yield bytes(pending)


def distinct(hashes: Hashes) -> Hashes:
    """`np.unique` fills a hash table, which for millions takes many times as long as sorting."""
    ordered = np.sort(hashes)
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


def among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """As `np.isin`, without sorting `ordered` again."""
    return ordered.searchsorted(hashes, "right") > ordered.searchsorted(hashes)
