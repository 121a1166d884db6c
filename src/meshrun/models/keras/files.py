"""Write and read a .keras file a variable at a time. Keras itself would hold it whole, twice."""

import io
import math
import mmap
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
from keras.src.backend.common.variables import Variable
from keras.src.saving import saving_lib
from numpy.typing import NDArray

from meshrun.models.keras.interception import replaced
from meshrun.models.keras.scopes import OnDemand

_MOST_IN_MEMORY = 1 << 23  # values of a model


def write(model: keras.Model, weights: Mapping[str, NDArray[Any]], path: Path) -> None:
    is_small = sum(math.prod(variable.shape) for variable in model.weights) <= _MOST_IN_MEMORY
    with (
        # Keras puts the weights of a large model beside the file, and then into it.
        tempfile.TemporaryDirectory(f"-{path.name}", ".draft-", path.parent) as scratch,
        replaced({(saving_lib, "is_memory_sufficient"): lambda *_: is_small}),
        OnDemand(lambda variable: weights.get(variable.path)),
    ):
        model.save(draft := Path(scratch, path.name))
        draft.replace(path)


@contextmanager
def mapped(path: Path) -> Iterator[dict[int, NDArray[Any]]]:
    """Loading `path` in this block leaves the matrices in the file, by their variables' ids."""
    found: dict[int, NDArray[Any]] = {}
    if not (member := _weights_in(path)):
        yield found
        return

    def read_in_place(*_: Any) -> bool:
        raise MemoryError  # after which Keras reads from the archive, through `_get_h5_file`

    def value(original: Callable[..., Any], store: Any, key: str) -> Any:
        stored = saving_lib.safe_get_h5_dataset(store._h5_entry_group, key)
        if stored.ndim < 2 or stored.dtype != np.float32 or stored.id.get_offset() is None:
            return original(store, key)
        return np.ndarray(stored.shape, stored.dtype, member, stored.id.get_offset()).view(_Mapped)

    def assign(original: Callable[..., Any], variable: Variable, given: Any) -> Any:
        found.pop(id(variable), None)
        is_as_stored = isinstance(given, _Mapped) and not given.flags.writeable
        if is_as_stored and (given.shape, given.dtype) == (variable.shape, variable.dtype):
            return found.setdefault(id(variable), np.asarray(given))
        return original(variable, np.array(given) if is_as_stored else given)

    with replaced(
        {
            (saving_lib, "is_memory_sufficient"): read_in_place,
            (saving_lib.H5IOStore, "_get_h5_file"): lambda *_: h5py.File(_Reader(member), "r"),
            (saving_lib.H5IOStore, "__getitem__"): value,
            (Variable, "assign"): assign,
        }
    ):
        yield found


class _Mapped(np.ndarray[Any, Any]):
    pass


def _weights_in(path: Path) -> memoryview | None:
    """None if another program has compressed them, or left them out."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as stream:
        entry = archive.NameToInfo.get("model.weights.h5")
        if not entry or entry.compress_type != zipfile.ZIP_STORED:
            return None
        whole = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    # A member's header has 30 bytes, which end in the lengths of the two fields that follow.
    start = (
        entry.header_offset + 30 + sum(struct.unpack_from("<HH", whole, entry.header_offset + 26))
    )
    return whole[start : start + entry.file_size]


class _Reader(io.RawIOBase):
    """As BytesIO, which would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._at : self._at + len(buffer)]
        memoryview(buffer)[: len(part)] = part
        self._at += len(part)
        return len(part)
