"""A lazy array, so that each host materialises only the shards that its devices hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

Part = tuple[slice, ...]


def bounded(part: Part, shape: Sequence[int]) -> Part:
    """`part`, with an explicit start and a stop for every dimension."""
    cuts = [cut or slice(None) for cut, _ in zip_longest(part, shape)]
    return tuple(slice(*cut.indices(n)[:2]) for cut, n in zip(cuts, shape, strict=True))


def shape_of(part: Part) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in part)


@dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    read: Callable[[Part], NDArray[Any]]

    def __getitem__(self, part: Part) -> NDArray[Any]:
        return self.read(bounded(part, self.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[()], dtype)


Value = NDArray[Any] | Lazy


class LazyArrays(Mapping[str, NDArray[Any]]):
    """Each is read whenever it is asked for, and not kept."""

    def __init__(self, names: Iterable[str], read: Callable[[str], NDArray[Any]]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
