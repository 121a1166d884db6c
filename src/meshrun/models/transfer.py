"""Which of a trained model's variables a new model can start from."""

import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile

from meshrun.models.freezing import is_adapter

Shapes = Mapping[str, Sequence[int]]  # by path, in the model's order


def layer_of(path: str) -> str:
    """Keras parts a path with slashes, and PyTorch with dots."""
    return re.sub(r"[/.][^/.]*$", "", path)


def head_of(shapes: Shapes, outputs: int, output_axis: int) -> set[str]:
    """The last layer with that many outputs, any twin of it, and what follows it in that width."""
    matrices = [p for p, x in shapes.items() if len(x) > 1 and x[output_axis] == outputs]
    if not (matrices := [path for path in matrices if not is_adapter(path)]):
        return set()
    following = dropwhile(lambda path: path != matrices[-1], shapes)
    layers = {layer_of(path) for path in matrices if shapes[path] == shapes[matrices[-1]]}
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
