"""A split's documents: one stream of UTF-8, stored as several files.

The byte END, which UTF-8 never has, follows each document. A piece may end anywhere in one.
"""

import codecs
import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from meshrun.errors import InputError

END = b"\xff"
# A space is tried first, since some tokenizers join a line break to the punctuation before it.
_BEFORE_A_GAP = [re.compile(rf".*\S(?={gap}\S)", re.DOTALL) for gap in " \n"]
_LONGEST_CHARACTER = 4  # bytes


def hasher(start: bytes = b"") -> "hashlib.blake2b":
    """A document's split depends on this hash, so it must never change."""
    return hashlib.blake2b(start, digest_size=8)


def digests_of(documents: Iterable[bytes]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join([hasher(each).digest() for each in documents]), "<u8")


def text_piece_name(split: str, number: int) -> str:
    return f"{split}-text/{number:05}.bin"


class Texts:
    """It holds one piece in memory at a time, so reading in order is quickest."""

    def __init__(self, paths: Sequence[Path], sizes: Sequence[int], ends: Sequence[int]) -> None:
        """`ends` counts the documents that end in each piece."""
        self._paths, self._sizes = paths, sizes
        self._firsts = list(accumulate(ends, initial=0))
        self._last: tuple[int, list[bytes]] = (-1, [])
        self.nbytes = sum(sizes) - len(self)  # of the documents, in UTF-8

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int | np.integer) -> str:
        number = range(len(self))[index]
        piece = bisect_right(self._firsts, number) - 1
        parts = [self._parts(piece)[number - self._firsts[piece]]]
        while piece and self._firsts[piece] == number:  # it may have begun in the piece before
            piece -= 1
            parts.append(self._parts(piece)[-1])
        return b"".join(reversed(parts)).decode()

    def __iter__(self) -> Iterator[str]:
        begun: list[bytes] = []
        for first, *others in map(self._parts, range(len(self._paths))):
            begun.append(first)
            if others:
                yield from map(bytes.decode, [b"".join(begun), *others[:-1]])
                begun = others[-1:]

    def chunks(self, size: int) -> Iterator[tuple[str, bool]]:
        """Texts of at most `size` bytes, and whether each ends a document."""
        size, rest = max(size, _LONGEST_CHARACTER), b""
        for parts in map(self._parts, range(len(self._paths))):
            for number, part in enumerate(parts, 1):
                rest, start = rest + part, 0
                while len(rest) - start > size:
                    text = _to_a_gap(rest[start : start + size])
                    start += len(text.encode())
                    yield text, False
                rest = rest[start:]
                if number < len(parts):
                    yield rest.decode(), True
                    rest = b""

    def digests(self) -> NDArray[np.uint64]:
        """A hash of each document. Equal texts have equal ones, in any data set."""
        found, begun = np.empty(len(self), np.uint64), hasher()
        for piece, at in enumerate(self._firsts[:-1]):
            first, *others = self._parts(piece)
            begun.update(first)
            if others:
                found[at] = int.from_bytes(begun.digest(), "little")
                found[at + 1 : at + len(others)] = digests_of(others[:-1])
                begun = hasher(others[-1])
        return found

    def _parts(self, piece: int) -> list[bytes]:
        """What lies between the piece's ENDs. The last part goes on in the next piece."""
        if (last := self._last)[0] != piece:
            path = self._paths[piece]
            try:
                content = path.read_bytes()
            except FileNotFoundError:
                raise InputError(f"{path} is missing.") from None
            if len(content) != self._sizes[piece]:
                raise InputError(f"{path} is truncated or altered: its size is wrong.")
            self._last = last = (piece, content.split(END))
        return last[1]


def _to_a_gap(content: bytes) -> str:
    """The longest start that ends a word, or else the whole characters."""
    text = codecs.getincrementaldecoder("utf-8")().decode(content)
    found = (match[0] for pattern in _BEFORE_A_GAP if (match := pattern.match(text)))
    return next(chain(found, [text]))
