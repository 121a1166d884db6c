"""A language model's logits, computed for a few places at a time. Whole, they are gigabytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshrun.formats.text_task import PADDING
from meshrun.models.interface import Compiler, Tensor

_MOST_PARTS = 64  # some engines compile each


def count_parts(logits: int, at_once: int, places: int) -> int:
    return min(math.ceil(logits / at_once), places, _MOST_PARTS)


@dataclass(frozen=True)
class Logits:
    """A model's `head`, which treats each place alone, and what goes into it."""

    engine: Compiler
    head: Callable[[list[Tensor], Tensor], Tensor]
    weights: list[Tensor]
    features: Tensor  # by example and place
    vocabulary: int

    def summed(self, function: Callable[..., Tensor], fields: Sequence[Tensor]) -> Tensor:
        """`function` of the logits and the fields. It must be a sum over the places, to which
        those where the fields have PADDING add nothing."""
        from keras import ops

        def of_part(weights: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
            return [function(self.head(weights, inputs[0]), *inputs[1:])]

        inputs, (rows, places) = [self.features, *fields], self.features.shape[:2]
        count = count_parts(rows * places * self.vocabulary, self.engine.logits_at_once, places)
        if count == 1:
            return self.engine.block(of_part, self.weights, inputs, False)[0]
        each = math.ceil(places / count)
        if spare := -places % each:
            inputs = [
                ops.pad(x, [(0, 0), (0, spare), (0, 0)][: len(x.shape)], constant_values=fill)
                for x, fill in zip(inputs, [0, *[PADDING] * len(fields)], strict=True)
            ]
        parts = [ops.reshape(x, (rows, -1, each, *x.shape[2:])) for x in inputs]
        return self.engine.summed(of_part, self.weights, parts)


def summed(logits: Logits | Tensor, function: Callable[..., Tensor], *fields: Tensor) -> Tensor:
    """As `Logits.summed`, also for a model whose head could not be found."""
    if isinstance(logits, Logits):
        return logits.summed(function, fields)
    return function(logits, *fields)


def at_one_place(logits: Logits | Tensor, is_chosen: Tensor) -> Tensor:
    """`is_chosen` has a 1 at one place of each row, and 0 at the others."""
    from keras import ops

    if not isinstance(logits, Logits):
        return ops.einsum("bt,btv->bv", is_chosen, logits)
    features = ops.sum(logits.features * is_chosen[..., None], axis=1, keepdims=True)
    return logits.head(logits.weights, features)[:, 0]
