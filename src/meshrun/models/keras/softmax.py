"""A model that ends in a softmax trains on what goes into it, as Keras's own loss does."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import layers
from keras.src import backend

from meshrun.models.interface import Tensor
from meshrun.models.keras import trial
from meshrun.models.keras.interception import replaced


class Softmaxes:
    """Those over the classes in one call of a model, wherever and however it calls them."""

    def __init__(self) -> None:
        self.seen: list[tuple[Tensor, Tensor]] = []

    def watched(self) -> AbstractContextManager[None]:
        return replaced({(backend.ops.nn, "softmax"): self._softmax})

    def _softmax(self, softmax: Callable[..., Tensor], x: Tensor, axis: Any = -1) -> Tensor:
        probabilities = softmax(x, axis=axis)
        if len(x.shape) == 2 and axis in (1, -1):
            self.seen.append((x, probabilities))
        return probabilities

    def gave(self, output: Tensor) -> bool:
        return any(probabilities is output for _, probabilities in self.seen)

    def logits_of(self, output: Tensor) -> Tensor:
        """With bfloat16, a cast may follow the softmax. In training, a model may leave it out."""
        same = [x for x, probabilities in self.seen if probabilities is output]
        alike = [x for x, _ in self.seen if tuple(x.shape) == tuple(output.shape)]
        return (same or alike or [output])[-1]


def ends_in_softmax(model: keras.Model, image_shape: Sequence[int]) -> bool:
    """`model` computes in float32."""
    last = last_layer(model)
    if type(last) is layers.Dense and getattr(last.activation, "__module__", "").startswith(
        "keras."
    ):
        return last.activation in (keras.activations.softmax, keras.ops.softmax)
    softmaxes, answers = Softmaxes(), []
    with softmaxes.watched():
        trial.call(model, image_shape, False, lambda output: answers.append(softmaxes.gave(output)))
    return answers[-1]


def last_layer(model: keras.Model) -> Any:
    last = model.outputs[0]._keras_history.operation
    has_graph = isinstance(last, keras.Function | keras.Sequential)
    return last_layer(last) if has_graph else last
