"""Stored zip archives, such as .npz and .keras files. Zip keeps a checksum of each member."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.errors import InputError


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing.") from None
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # by where the damage is, zipfile raises errors of many kinds
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from None


def checked_members(path: Path) -> list[str]:
    """The members' names, once their checksums have been found right."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        if name := archive.testzip():
            raise zipfile.BadZipFile(f"{name} has a wrong checksum")
        return archive.namelist()


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    with _reading(path), path.open("rb") as stream:
        return dict(np.lib.npyio.NpzFile(stream))


def write_npz(path: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Unlike `np.savez`, it holds one array at a time."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)


def is_whole(path: Path) -> bool:
    try:
        return bool(checked_members(path))
    except InputError:
        return False
