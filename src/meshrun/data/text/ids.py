"""Token ids in a user's file: .npy, or bare numbers as nanoGPT writes them."""

import os
from dataclasses import dataclass
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from meshrun.data.text.decoding import starts_with
from meshrun.errors import InputError

LARGEST_ID = 2**31 - 1
_IDS_AT_A_TIME = 2**18


@dataclass(frozen=True)
class Ids:
    name: str
    stream: IO[bytes]
    dtype: np.dtype[Any]
    offset: int  # of the first id
    count: int

    @classmethod
    def of(cls, name: str, stream: IO[bytes], dtype: str | None) -> Self:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        if starts_with(stream, np.lib.format.MAGIC_PREFIX):
            kind, count = _header(name, stream)
            if size < stream.tell() + count * kind.itemsize:
                raise InputError(f"{name} is truncated: its {count:,} ids end at byte {size}.")
        elif size and (not dtype or name.lower().endswith((".npy", ".npz", ".gz"))):
            raise InputError(
                f"{name} is no .npy file. Unpack it if it is packed. If it holds bare ids, as "
                "nanoGPT's .bin files do, give their `dtype`, such as uint16."
            )
        else:
            kind = np.dtype(dtype or "uint8").newbyteorder("<")
            count, rest = divmod(size, kind.itemsize)
            if rest:
                raise InputError(
                    f"{name} ends in the middle of an id, at byte {size}. It is truncated, or its "
                    f"dtype is not {dtype}."
                )
        if not count:
            raise InputError(f"{name} is empty: it has no ids.")
        return cls(name, stream, kind, stream.tell(), count)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        self.stream.seek(self.offset + start * self.dtype.itemsize)
        return np.frombuffer(self.stream.read((stop - start) * self.dtype.itemsize), self.dtype)

    def largest(self, start: int, stop: int) -> int:
        """It refuses any number that is no id."""
        largest = 0
        for first in range(start, stop, _IDS_AT_A_TIME):
            ids = self.read(first, min(first + _IDS_AT_A_TIME, stop))
            if ids.dtype.kind == "f":
                ids = ids.astype(np.float64)
                wrong = (ids != np.floor(ids)) | (ids < 0) | (ids > LARGEST_ID)
            else:
                wrong = (ids < 0) | (ids > LARGEST_ID)
            if wrong.any():
                at = int(wrong.argmax())
                raise InputError(
                    f"{self.name}, position {first + at}: {ids[at]} is no token id. "
                    f"Ids are whole numbers from 0 to {LARGEST_ID:,}."
                )
            largest = max(largest, int(ids.max()))
        return largest


def _header(name: str, stream: IO[bytes]) -> tuple[np.dtype[Any], int]:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(
            stream
        )
    except ValueError as error:
        raise InputError(f"{name} is truncated or damaged: {error!s:.300}") from None
    if len(shape) != 1 or dtype.kind not in "iuf":
        raise InputError(
            f"{name} holds {dtype} in the shape {shape}, and ids should be integers in one "
            "dimension. Join the documents into one array, with an end token between them."
        )
    return dtype, shape[0]
