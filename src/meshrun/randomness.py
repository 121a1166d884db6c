"""Random numbers as pure functions of a key and a position.

Nothing here has state, so a value never depends on the device, the engine, or what was drawn
before it. The hash is SplitMix64, spelled out because NumPy does not promise that its
distributions stay the same between releases.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def key(*parts: int | str) -> int:
    """A 64-bit key for a purpose, such as `key(seed, "order", epoch)`."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def bits(key: int, positions: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each position."""
    x = (np.asarray(positions).astype(np.uint64) + np.uint64(1)) * _GOLDEN_RATIO + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(key: int, positions: ArrayLike) -> NDArray[np.float64]:
    """A number strictly between 0 and 1 for each position."""
    return ((bits(key, positions) >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52


def permutation(key: int, count: int) -> NDArray[np.intp]:
    return np.argsort(bits(key, np.arange(count)), kind="stable")
