"""What a source provides. Its fields are its keys in params.yaml."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from meshrun.config.section import Number, Section
from meshrun.config.workspace import Workspace
from meshrun.formats.prepared import PreparedData
from meshrun.privacy import redact

Share = Annotated[Number, Field(gt=0, lt=1)]


class Profile(NamedTuple):
    """What planning needs to know of a data set."""

    input_shape: tuple[int, ...]
    classes: int  # the model's outputs
    examples: int | None  # in the training split, where that is known
    text: PreparedData | None = None  # whose other figures depend on an experiment's tokenizer

    @classmethod
    def of(cls, data: PreparedData) -> "Profile":
        if data.kind != "images":
            return cls((), len(data.classes), None, data)
        return cls(tuple(data.image_shape), len(data.classes), data.manifest["splits"]["train"])


@dataclass(frozen=True)
class Examples:
    """Labels in memory, and images on demand."""

    labels: NDArray[np.integer]
    images: Callable[[NDArray[np.intp]], NDArray[np.uint8]]


@dataclass(frozen=True)
class Contents:
    image_shape: tuple[int, int, int]
    classes: list[str]  # sorted; a label is an index into this
    splits: dict[str, Examples]
    origin: dict[str, Any] | None = None  # for origin.json
    decoded: int = 0


class Source(Section):
    source: str

    @property
    def may_change(self) -> bool:
        """Whether its examples can change while its keys stay the same."""
        return False

    @property
    def is_text(self) -> bool:
        """Whether it gives text or tokens. `source: dvc` cannot know before it is fetched."""
        return False

    def recipe(self) -> dict[str, Any]:
        """Its keys, as they are stored and logged."""
        return {k: redact(v) if isinstance(v, str) else v for k, v in self.model_dump().items()}

    def has_made(self, data: PreparedData) -> bool:
        """Whether `data` has this recipe. `signature` tells whether the files have changed."""
        return bool(data.manifest.get("recipe") == self.recipe())

    def signature(self, workspace: Workspace) -> str | None:
        """A hash of what its files hold now; None unless they `may_change`."""
        return None

    def download(self, workspace: Workspace) -> None:
        """Bring here whatever `contents` needs from elsewhere."""

    @abstractmethod
    def profile(self, workspace: Workspace) -> Profile:
        """From a quick scan, which downloads and decodes no image."""

    @abstractmethod
    def contents(self, workspace: Workspace, fresh: bool) -> AbstractContextManager[Contents]:
        """`fresh` trusts no cache."""
