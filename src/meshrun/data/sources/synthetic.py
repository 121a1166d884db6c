"""Made-up images of any size: a coarse pattern for each class, under noise. It can be learnt."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from meshrun import randomness
from meshrun.config.section import Count, Integer
from meshrun.data.sources.built_in import BuiltIn, Outline
from meshrun.data.sources.source import Examples

_GRID = 4  # a class's pattern is this many blocks a side


class Synthetic(BuiltIn):
    image_size: Annotated[Count, Field(le=1024)] = 28
    channels: Literal[1, 3] = 1
    classes: Annotated[Integer, Field(ge=2, le=10_000)] = 10
    examples: Annotated[Count, Field(le=10_000_000)] = 2_000
    test_examples: Annotated[Count, Field(le=10_000_000)] = 500
    seed: Annotated[Integer, Field(ge=0)] = 0

    def outline(self) -> Outline:
        width = len(str(self.classes - 1))  # padded, so that they sort as numbers
        return Outline(
            (self.image_size, self.image_size, self.channels),
            [str(label).zfill(width) for label in range(self.classes)],
            train=self.examples,
            test=self.test_examples,
        )

    def read(self, cache: Path) -> tuple[Examples, Examples]:
        return self._examples("train", self.examples), self._examples("test", self.test_examples)

    def _examples(self, split: str, count: int) -> Examples:
        labels = np.arange(count) % self.classes
        block = np.arange(self.image_size) * _GRID // self.image_size

        def images(rows: NDArray[np.intp]) -> NDArray[np.uint8]:
            pattern = self._half_bytes("pattern", labels[rows], _GRID)
            noise = self._half_bytes(split, rows, self.image_size)
            return pattern[:, block][:, :, block] + noise

        return Examples(labels, images)

    def _half_bytes(self, purpose: str, rows: NDArray[np.intp], side: int) -> NDArray[np.uint8]:
        """A square of values from 0 to 127 for each row."""
        values = side * side * self.channels
        positions = rows[:, None] * values + np.arange(values)
        bits = randomness.bits(randomness.key(self.seed, "synthetic", purpose), positions)
        return (bits >> np.uint64(57)).astype(np.uint8).reshape(-1, side, side, self.channels)
