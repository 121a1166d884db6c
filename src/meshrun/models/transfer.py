"""Which of a trained model's variables a new model can start from."""

import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshrun.models.freezing import is_adapter

Shapes = Mapping[str, Sequence[int]]  # by path, in the model's order
_BY_TOKEN = re.compile("embed|wte|head|decoder|vocab|logits|predictions")


def layer_of(path: str) -> str:
    """Keras parts a path with slashes, and PyTorch with dots."""
    return re.sub(r"[/.][^/.]*$", "", path)


def head_of(shapes: Shapes, outputs: int, output_axis: int) -> set[str]:
    """The last layer with that many outputs, twins just before it, and what follows in that width.

    An earlier matrix may have its shape by chance, as BERT's two token types and two classes do.
    """
    matrices = [path for path in reversed(list(shapes)) if len(shapes[path]) > 1]
    matrices = [path for path in matrices if not is_adapter(path)]
    if not (matrices := list(dropwhile(lambda p: shapes[p][output_axis] != outputs, matrices))):
        return set()
    following = dropwhile(lambda path: path != matrices[0], shapes)
    layers = set(map(layer_of, takewhile(lambda p: shapes[p] == shapes[matrices[0]], matrices)))
    layers |= {layer_of(path) for path in following if list(shapes[path]) == [outputs]}
    return {path for path in shapes if layer_of(path) in layers}


def taken(ours: Shapes, theirs: Shapes) -> list[str]:
    """Those of the same path and shape, unless their layer has one of another shape.

    There are none if they would be vectors alone: unrelated models may share a bias's name.
    """
    shared = [path for path in ours if path in theirs]
    misfits = {layer_of(path) for path in shared if list(ours[path]) != list(theirs[path])}
    paths = [path for path in shared if layer_of(path) not in misfits]
    return paths if any(len(ours[path]) > 1 for path in paths) else []


class Vocabularies:
    """Carries embeddings from one tokenizer's ids to another's. Both are lists of tokens, by id."""

    def __init__(self, ours: Sequence[str], theirs: Sequence[str]) -> None:
        known = {token: at for at, token in enumerate(theirs) if token}
        self._sizes = len(ours), len(theirs)
        self._rows = np.array([known.get(token, len(theirs)) for token in ours])
        self.shared = int((self._rows < len(theirs)).sum())

    def axis(self, path: str, ours: Sequence[int], theirs: Sequence[int]) -> int | None:
        """The one along which a variable has an entry for each token, if it has."""
        pairs = list(zip(ours, theirs, strict=False))
        if self._sizes not in pairs or len(ours) != len(theirs):
            return None
        axis = pairs.index(self._sizes)
        # Vocabularies of one size may also have the size of a layer.
        is_by_token = self._sizes[0] != self._sizes[1] or _BY_TOKEN.search(path)
        fits = all(a == b for at, (a, b) in enumerate(pairs) if at != axis)
        return axis if is_by_token and fits else None

    def carried(self, path: str, shape: Sequence[int], value: NDArray[Any]) -> NDArray[Any]:
        """A new token starts from the mean of the known ones, so that its logit is ordinary."""
        if (axis := self.axis(path, shape, value.shape)) is None:
            return value
        return np.concatenate([value, value.mean(axis, keepdims=True)], axis).take(self._rows, axis)
