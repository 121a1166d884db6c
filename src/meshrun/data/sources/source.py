"""What a source provides. Its fields are its keys in params.yaml."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from meshrun import randomness
from meshrun.config.section import Number, Section


@dataclass(frozen=True)
class Outline:
    """What is known of a data set before any of it is downloaded."""

    image_shape: tuple[int, int, int]
    classes: list[str]  # sorted; a label is an index into this
    train: int  # before validation is cut from it
    test: int


@dataclass(frozen=True)
class Examples:
    """Labels in memory, and images on demand."""

    labels: NDArray[np.integer]
    images: Callable[[NDArray[np.intp]], NDArray[np.uint8]]

    def cut(self, count: int, purpose: str) -> tuple["Examples", "Examples"]:
        """All but `count` examples, and those: the same on every run, each class in proportion."""
        rank = np.empty(len(self.labels))
        shuffled = randomness.permutation(randomness.key(purpose), len(self.labels))
        for label in np.unique(self.labels):
            members = shuffled[self.labels[shuffled] == label]
            rank[members] = (np.arange(len(members)) + 0.5) / len(members)
        order = np.argsort(rank, kind="stable")
        return self._select(np.sort(order[count:])), self._select(np.sort(order[:count]))

    def _select(self, chosen: NDArray[np.intp]) -> "Examples":
        return Examples(self.labels[chosen], lambda rows: self.images(chosen[rows]))


class Source(Section):
    source: str
    validation: Annotated[Number, Field(gt=0, lt=1)] = 0.1

    @abstractmethod
    def outline(self) -> Outline: ...

    def download(self, cache: Path) -> None:
        """Bring into `cache` whatever `read` needs from elsewhere."""

    @abstractmethod
    def read(self, cache: Path) -> tuple[Examples, Examples]:
        """The training and the test examples."""

    def split_sizes(self) -> dict[str, int]:
        outline = self.outline()
        held_out = round(outline.train * self.validation)
        return {"train": outline.train - held_out, "validation": held_out, "test": outline.test}

    def splits(self, cache: Path) -> dict[str, Examples]:
        train, test = self.read(cache)
        train, validation = train.cut(self.split_sizes()["validation"], "validation")
        return {"train": train, "validation": validation, "test": test}

    @model_validator(mode="after")
    def _no_empty_split(self) -> Self:
        for split, count in self.split_sizes().items():
            if count == 0:
                raise ValueError(
                    f"validation: {self.validation} of {self.outline().train} examples leaves "
                    f"the {split} split empty; choose a share nearer to 0.1"
                )
        return self
